"""Who wrote each message of an episode's last conversation.

An agent may drop turns, hold other conversations and repeat itself, so a message is traced to the
steps that gave that very reply, and the shape of the episode decides among them.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from apprentice.episode import ASK_EXPERT, REFLECTION, Episode, Message, shared_length

_MARKS = ("tool_calls", "reasoning_content", "thinking")
"""What can tell apart two replies with equal text. Calls have ids."""


class Author(NamedTuple):
    step: int
    is_expert: bool = False
    """The message is the answer that the step asked for."""


class Authors:
    def __init__(self, episode: Episode, settings: Mapping[str, Any]):
        self._messages, self._steps = episode.messages, episode.steps
        self._actions = [n for n, step in enumerate(self._steps) if step.role != REFLECTION]
        last = episode.last_action.prompt_ids if episode.last_action else []
        self._shared = [shared_length(step.prompt_ids, last) for step in self._steps]
        self._summaries = self._find_summaries(settings)
        steps, replies = self._steps, (n for n in self._actions if n not in self._summaries)
        askings = (n for n in replies if ASK_EXPERT in steps[n].called or steps[n].is_replaced)
        consulted = zip(askings, episode.consultations, strict=False)
        self.answers = {n: asked.answer for n, asked in consulted if asked.answer is not None}
        """What the expert said, by the step that asked."""

    def by_place(self) -> dict[int, Author]:
        """Messages that no step accounts for, such as a prompt's examples, are left out."""
        found: dict[int, Author] = {}
        earlier = list(self._actions)
        later = earlier[-1] if earlier else 0
        opening = min((self._steps[n].place for n in earlier), default=0)
        for place in reversed(range(opening, len(self._messages))):
            if self._messages[place]["role"] != "assistant":
                continue
            if found.get(place + 2) == Author(later, True) and self._is_asking(place):
                found[place] = Author(later)
            elif candidates := [n for n in earlier if self._may_have_caused(n, place)]:
                later = self._likeliest(candidates, place, self._steps[later].role)
                found[place] = Author(later, self._is_answer(later, place))
                del earlier[earlier.index(later) :]
        return found

    def _may_have_caused(self, n: int, place: int) -> bool:
        step, message = self._steps[n], self._messages[place]
        if self._is_answer(n, place):
            return True
        if self._is_asking(place):  # it is kept without the reply's other calls
            return ASK_EXPERT in step.called and _content(message) == step.text.strip()
        if step.message:
            is_its_text = _content(message) in (_content(step.message), step.text.strip())
            return is_its_text and _functions(message) == _functions(step.message)
        # Format 1 keeps no reasoning, no arguments, and nothing of a malformed call.
        names = [function["name"] for function in _functions(message)]
        is_last = place == len(self._messages) - 1
        if not names and (is_last or self._messages[place + 1]["role"] == "tool"):
            return True
        spoken = _content(message).rpartition("</think>")[2].strip()
        is_its_reply = names == step.called and step.text.strip() in (_content(message), spoken)
        return is_its_reply or (not names and self._is_read_last(n))

    def _likeliest(self, candidates: list[int], place: int, later_role: str) -> int:
        """Of equals the latest, since it is old turns that leave a context."""
        message = self._messages[place]
        continued = [n for n in candidates if self._shared[n] == len(self._steps[n].prompt_ids)]
        furthest = max((self._shared[n] for n in continued), default=0)
        read_furthest = [n for n in continued if self._shared[n] == furthest]
        spoke_here = [n for n in candidates if self._steps[n].place == place] or read_furthest
        roles = {self._steps[n].role for n in spoke_here}

        def rank(n: int) -> tuple[int, ...]:
            step = self._steps[n]
            return (
                n not in self._summaries,
                self._shared[n] >= self._shared[0],  # its conversation has the same opening
                all(message.get(k) in (None, (step.message or message).get(k)) for k in _MARKS),
                step.role in roles,
                step.role == later_role,
                n,
            )

        return max(candidates, key=rank)

    def _is_answer(self, n: int, place: int) -> bool:
        message = self._messages[place]
        is_equal = n in self.answers and self.answers[n].strip() == _content(message)
        return is_equal and not _functions(message)

    def _is_asking(self, place: int) -> bool:
        return [function["name"] for function in _functions(self._messages[place])] == [ASK_EXPERT]

    def _is_read_last(self, n: int) -> bool:
        """Whether the last prompt begins with the step's prompt and reply."""
        ids = self._steps[n].prompt_ids + self._steps[n].action_ids
        return self._steps[self._actions[-1]].prompt_ids[: len(ids)] == ids

    def _find_summaries(self, settings: Mapping[str, Any]) -> set[int]:
        """After a summary the conversation does not grow. In format 1 they come at a fixed beat."""
        steps = self._steps
        if settings.get("context") != "summarize":
            return set()
        if all(step.message for step in steps):
            return {n for n, m in pairwise(self._actions) if steps[m].place <= steps[n].place}
        beat = settings["context_turns"] + 1
        return set(self._actions[beat:-1:beat])


def _content(message: Message) -> str:
    return str(message.get("content") or "").strip()


def _functions(message: Message) -> list[Message]:
    return [call["function"] for call in message.get("tool_calls") or []]
