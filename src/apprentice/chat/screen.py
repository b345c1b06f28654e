"""Keeping secrets out of what the model reads, and saying so."""

import logging
from collections.abc import Sequence
from typing import Any

from apprentice.chat.messages import Schemas, ToolSchema
from apprentice.chat.reuse import Mapped, same_start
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
        self._tools = Mapped()
        unsaid = [secret for secret in secrets if is_guessable(secret)]
        self._keys = [secret for secret in secrets if secret not in unsaid]
        self._last: tuple[list[Message], list[Message], list[list[str]]] = [], [], [unsaid]
        """Messages, each as it is shown, and the guessable secrets that none before it has said."""

    def without_secrets(
        self, messages: list[Message], tools: Schemas
    ) -> tuple[list[Message], list[ToolSchema]]:
        """What it is given must not be changed afterwards, since it is looked through once."""
        if not self.secrets:
            return messages, list(tools)
        known, shown, unsaid = self._last
        kept = same_start(known, messages)
        shown, unsaid = shown[:kept], unsaid[: kept + 1]
        for message in messages[kept:]:
            left, is_result = unsaid[-1], message["role"] == "tool"
            shown.append(self._hidden(message, [*self._keys, *left] if is_result else self._keys))
            may_say = left and not is_result
            said = str([message["content"], message.get("tool_calls")]) if may_say else ""
            self._found |= {(_KEPT, name_of(secret)): None for secret in left if secret in said}
            unsaid.append([secret for secret in left if secret not in said])
        self._last = messages, shown, unsaid
        self._tools = own = self._tools.updated(tools, lambda tool: self._hidden(tool, self._keys))
        return shown, [*own.results]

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
