"""Answer matching as in SQuAD and HotpotQA. Never by substring, which pays for listing guesses."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

Reference = str | float | Sequence[str | float]
"""The right answer, or several that are each right."""

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+|(?=\.\d))(\.\d+)?")
_VERDICTS = {"yes", "no", "noanswer"}


def normalize(text: str) -> str:
    """Lower case, without punctuation, articles or extra spaces.

    Two cases differ from SQuAD's rule, which would pay for wrong answers. A number keeps its sign
    and its point, so -1.5 is not 15. An answer that would vanish, such as "A" or "+", is kept.
    """
    text = text.lower().strip()
    if number := _NUMBER.fullmatch(text.removesuffix(".")):
        digits = number[0].replace(",", "")
        return f"{Decimal(digits):f}".rstrip("0").rstrip(".") if "." in digits else digits
    bare = text.translate(_PUNCTUATION)
    return " ".join(_ARTICLES.sub(" ", bare).split() or bare.split() or text.split())


def exact_match(answer: str, reference: Reference) -> float:
    """1 if the answer equals a reference once both are normalized, and otherwise 0."""
    given = normalize(answer)
    return float(bool(given) and given in _references(reference))


def f1(answer: str, reference: Reference) -> float:
    """The overlap in words with the closest reference. Yes and no get no partial credit."""
    given = normalize(answer)
    return max((_overlap(given, wanted) for wanted in _references(reference)), default=0.0)


def _references(reference: Reference) -> list[str]:
    several = isinstance(reference, Sequence) and not isinstance(reference, str)
    options: Sequence[object] = reference if several else [reference]  # type: ignore[assignment]
    if None in options:
        raise ValueError("the reference answer is missing (None)")
    return [normalize(str(option)) for option in options]


def _overlap(given: str, wanted: str) -> float:
    if given != wanted and _VERDICTS & {given, wanted}:
        return 0.0
    given_words, wanted_words = given.split(), wanted.split()
    common = (Counter(given_words) & Counter(wanted_words)).total()
    return 2 * common / (len(given_words) + len(wanted_words)) if common else 0.0
