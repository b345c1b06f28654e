"""Keeping secrets out of what the model reads, and saying so."""

import logging
from collections.abc import Sequence
from typing import Any

from apprentice.chat.messages import Schemas, ToolSchema
from apprentice.core.redaction import MARK, is_guessable, name_of, without
from apprentice.episode import Message

log = logging.getLogger(__name__)

_HIDDEN = (
    "{where} holds the value of {name}, so the model reads " + MARK + " in its place. If that "
    "value is no secret, give it a name that does not sound like one."
)
_KEPT = (
    "{where} holds the value of {name}. Such a value turns up by chance, so the text is left as it "
    "is, also in the run folder."
)


class Screen:
    """A key is hidden wherever it stands.

    A guessable secret, such as the password 12345678, can be a task's own number. So it is hidden
    only in tool results, and only if no other message has said it before.
    """

    def __init__(self, secrets: Sequence[str] = ()):
        self.secrets = secrets
        self._found: dict[tuple[str, str], None] = {}

    def without_secrets(
        self, messages: list[Message], tools: Schemas
    ) -> tuple[list[Message], list[ToolSchema]]:
        if not self.secrets:
            return messages, list(tools)
        keys = [secret for secret in self.secrets if not is_guessable(secret)]
        unsaid = [secret for secret in self.secrets if is_guessable(secret)]
        shown = []
        for message in messages:
            if message["role"] == "tool":
                shown.append(self._hidden(message, [*keys, *unsaid]))
                continue
            shown.append(self._hidden(message, keys))
            said = str([message["content"], message.get("tool_calls")]) if unsaid else ""
            self._found |= {(_KEPT, name_of(secret)): None for secret in unsaid if secret in said}
            unsaid = [secret for secret in unsaid if secret not in said]
        return shown, self._hidden(list(tools), keys)

    def report(self, where: str, reported: set[tuple[str, str]]) -> None:
        """Warn of what was found, once for each secret among all that share `reported`."""
        for finding in [found for found in list(self._found) if found not in reported]:
            reported.add(finding)
            log.warning(finding[0].format(where=where, name=finding[1]))

    def _hidden(self, value: Any, secrets: list[str]) -> Any:
        if isinstance(value, str):
            for secret in (held := [secret for secret in secrets if secret in value]):
                self._found[_HIDDEN, name_of(secret)] = None
            return without(value, held) if held else value
        if isinstance(value, dict):
            return {key: self._hidden(item, secrets) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item, secrets) for item in value]
        return value
