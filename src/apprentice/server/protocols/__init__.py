"""HTTP protocols. Each translates to and from one neutral request."""

from apprentice.server.neutral import Protocol
from apprentice.server.protocols.chat_completions import ChatCompletions

PROTOCOLS: list[type[Protocol]] = [ChatCompletions]
