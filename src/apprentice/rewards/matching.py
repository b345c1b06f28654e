"""Whether an answer says what its reference says. Never by substring, which pays for guesses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import regex

from apprentice.rewards.references import Reference, references
from apprentice.rewards.spelling import closed_up, plain, spelt, split

_CURRENCY = regex.compile(r"(?<!\d)\p{Sc}(?= ?[-+]?\.?\d)|(?<=\d ?)\p{Sc}(?!\d)")
_VERDICTS = (["yes"], ["no"], ["noanswer"])


class Answer:
    """A text, read once for any number of comparisons."""

    def __init__(self, text: str):
        text = plain(text)
        self._currencies = set(_CURRENCY.findall(text))
        if len(self._currencies) == 1:
            text = _CURRENCY.sub("", text).strip()
        # A point or a hyphen may join or part: J.K. is JK or J K, and e-mail is email or e mail.
        spellings = [spelt(text, joining) for joining in ".-"]
        self._words, self._readings = split(spellings[0]), [*map(closed_up, spellings)]

    def matches(self, other: Answer) -> bool:
        """$5 is 5, but is not €5."""
        pairs = zip(self._readings, other._readings, strict=True)
        return any(a and a == b for a, b in pairs) and self._agrees_in_currency(other)

    def overlap(self, other: Answer) -> float:
        if self.matches(other):
            return 1.0
        return word_f1(self._words, other._words) * self._agrees_in_currency(other)

    def _agrees_in_currency(self, other: Answer) -> bool:
        return not (self._currencies and other._currencies) or self._currencies == other._currencies


def exact_match(answer: str, reference: Reference) -> float:
    """1 if the answer differs from a reference only in its spelling, and otherwise 0."""
    given = Answer(answer)
    return float(any(given.matches(Answer(wanted)) for wanted in references(reference, answer)))


def f1(answer: str, reference: Reference) -> float:
    """The overlap in words with the closest reference. Yes and no get no partial credit."""
    given = Answer(answer)
    return max(given.overlap(Answer(wanted)) for wanted in references(reference, answer))


def word_f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    if given != wanted and (given in _VERDICTS or wanted in _VERDICTS):
        return 0.0
    common = (Counter(given) & Counter(wanted)).total()
    return 2 * common / (len(given) + len(wanted)) if common else 0.0
