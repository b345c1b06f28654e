"""SQuAD's and HotpotQA's rule, for figures that are compared with those benchmarks' papers.

It drops all ASCII punctuation, so that 1/2 is 12. It departs from theirs only in that a blank
answer never scores.
"""

import re
import string

from apprentice.rewards.matching import word_f1
from apprentice.rewards.references import Reference, references

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def squad_exact_match(answer: str, reference: Reference) -> float:
    """1 if the answer is a reference but for case, punctuation and articles, and otherwise 0."""
    wanted = [_words(text) for text in references(reference, answer)]
    return float(bool(answer.strip()) and _words(answer) in wanted)


def squad_f1(answer: str, reference: Reference) -> float:
    """The overlap in words with the closest reference. Yes and no get no partial credit."""
    given = _words(answer)
    return max(word_f1(given, _words(text)) for text in references(reference, answer))


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()
