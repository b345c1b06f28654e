"""Answer matching as in SQuAD and HotpotQA. Never by substring, which pays for listing guesses."""

from __future__ import annotations

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

Reference = str | float | Sequence[str | float] | Mapping[str, Any]
"""The right answer, or several that are each right. verl's files may put them under `target`."""

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = {"a", "an", "the"}
_NUMBER = re.compile(r"\W*?(-?)[$€£]?(\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(\.\d+)?\W*")
_VERDICTS = {"yes", "no", "noanswer"}


def normalize(text: str) -> str:
    """Lower case, without punctuation, articles or extra spaces.

    Two cases differ from SQuAD's rule, which would pay for wrong answers. A number keeps its sign
    and its point, so -1.5 is not 15. An answer that would vanish, such as "A" or "+", is kept.
    """
    bare = [_bare(word) for word in unicodedata.normalize("NFC", text).lower().split()]
    words = [word for word in bare if word not in _ARTICLES]
    return " ".join(filter(None, words)) or " ".join(filter(None, bare)) or " ".join(text.split())


def _bare(word: str) -> str:
    # The length limit keeps a long run of punctuation from making the pattern slow.
    if len(word) > 64 or not (number := _NUMBER.fullmatch(word)):
        return word.translate(_PUNCTUATION)
    sign, whole, fraction = number.groups("")
    return sign + (whole.replace(",", "") or "0") + (fraction if fraction.strip(".0") else "")


def exact_match(answer: str, reference: Reference) -> float:
    """1 if the answer equals a reference once both are normalized, and otherwise 0."""
    given = normalize(answer)
    return float(bool(given) and given in _references(reference))


def f1(answer: str, reference: Reference) -> float:
    """The overlap in words with the closest reference. Yes and no get no partial credit."""
    given = normalize(answer)
    return max((_overlap(given, wanted) for wanted in _references(reference)), default=0.0)


def _references(reference: Reference) -> list[str]:
    if isinstance(reference, Mapping):
        if "target" not in reference:
            raise ValueError(f"a reference is text, a number or a list, not {reference!r:.60}")
        return _references(reference["target"])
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
