"""Guesses at a reply's next tokens, so that one forward pass can yield several.

Agents repeat themselves and copy from their prompts. A guess only says which nodes to compute
early: every token is still drawn from the model, with the random numbers that it would have had.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from apprentice.engine.sampling.request import Request

_LONGEST = 12
_HABIT = 4
"""How many of a reply's last tokens are looked up in earlier replies."""
_COPIES = (3, 2, 1)
"""How many of them are looked up in the prompt."""
_SEARCHED = 4096
"""How many of the prompt's last tokens."""
_PASS_COST = 24
"""What reading the weights costs a pass, in tokens. The more replies share it, the less is won."""
_MOST_HABITS = 200_000
"""A server samples for ever, so it forgets them now and then."""

Context = tuple[int, ...]


class Drafter:
    def __init__(self, stop_ids: Collection[int], earlier: Iterable[list[int]] = ()):
        self.stop_ids = stop_ids
        self._habits: defaultdict[Context, Counter[int]] = defaultdict(Counter)
        self._prompts: dict[Request, bytes] = {}
        self._copies: defaultdict[int, Counter[bool]] = defaultdict(Counter)
        for reply in earlier:
            self._learn_habits(reply)

    def draft(self, request: Request, rivals: int) -> list[int]:
        """As many tokens as are likely enough to pay, in a pass that serves `rivals` replies."""
        reply, chance = request.step.action_ids[-_HABIT:], 1.0
        guesses: list[int] = []
        worthwhile = max(0.3, 1 / (1.3 + _PASS_COST / rivals))
        while len(guesses) < min(_LONGEST, request.tokens_left - 1):
            likelihood, token = self._guess(request, (*reply, *guesses)[-_HABIT:])
            if (chance := chance * likelihood) < worthwhile or token in self.stop_ids:
                break
            guesses.append(token)
        return guesses

    def finish(self, request: Request) -> None:
        reply = request.step.action_ids
        self._learn_habits(reply)
        for place, token in enumerate(reply):
            if copy := self._copy(request, tuple(reply[max(0, place - _HABIT) : place])):
                self._copies[copy[0]][copy[1] == token] += 1
        self._prompts.pop(request, None)

    def _guess(self, request: Request, context: Context) -> tuple[float, int]:
        options = [(0.0, 0)]
        if seen := self._habits.get(context):
            token, count = seen.most_common(1)[0]
            options.append((count / (seen.total() + 1), token))
        if copy := self._copy(request, context):
            hits = self._copies[copy[0]]
            options.append((hits[True] / (hits.total() + 1), copy[1]))
        return max(options)

    def _learn_habits(self, reply: list[int]) -> None:
        if len(self._habits) > _MOST_HABITS:
            self._habits.clear()
        for place, token in enumerate(reply):
            self._habits[tuple(reply[max(0, place - _HABIT) : place])][token] += 1

    def _copy(self, request: Request, context: Context) -> tuple[int, int] | None:
        """How much of the context's end is in the prompt, and the token that last followed it."""
        ids = request.step.prompt_ids
        if request not in self._prompts:  # bytes are searched at C speed, with no index to build
            self._prompts[request] = array("i", ids[-_SEARCHED - 1 : -1]).tobytes()
        prompt = self._prompts[request]
        for length in (n for n in _COPIES if n <= len(context)):
            run = array("i", context[-length:])
            if (place := prompt.rfind(run)) >= 0 and not place % run.itemsize:
                return length, ids[(place - len(prompt)) // run.itemsize + length - 1]
        return None
