"""Words in any script: to count, to match titles by, and to search for."""

import unicodedata
from collections.abc import Container, Iterator
from functools import lru_cache
from itertools import pairwise

import regex

from apprentice.core.text import UNSPACED

SEARCH_TERMS_VERSION = 1
"""Part of an index's name in the cache. Raise it whenever `search_terms` changes."""

# Korean has spaces, but joins its particles to the word before.
_JOINED = rf"{UNSPACED}\p{{Hangul}}"
_LONGEST_NAME = 12

_HAS_UNSPACED = regex.compile(rf"[{UNSPACED}]")
_COUNTED = regex.compile(rf"[{UNSPACED}][\p{{M}}\p{{P}}]*|[^{UNSPACED}]+")
_WORD = regex.compile(
    rf"(?P<joined>[{_JOINED}]+)|(?<=\w)['\u2019][sStT]\b"
    rf"|(?P<word>[A-Za-z](?:\+\+|\#)|[^\W{_JOINED}]+)"
)
_CHARACTER = regex.compile(r".\p{M}*")
_STANDS_ALONE = regex.compile(r"[\p{Han}\p{Hangul}]")
_SYMBOL = regex.compile(r"[\p{So}\p{Sk}]")
# In other scripts a mark is a vowel, or makes another letter.
_OPTIONAL = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+|\p{DI}")
_ARTICLES = ("a", "an", "the")


def cut(text: str, words: int) -> Iterator[str]:
    """Consecutive parts of `words` words, with single spaces.

    Where a script has no spaces, each character counts as a word, except in a short name.
    """
    counted: list[str] = []
    for run in text.split():
        is_unspaced = len(run) > _LONGEST_NAME and _HAS_UNSPACED.search(run)
        first, *rest = _COUNTED.findall(run) if is_unspaced else (run,)
        counted += (f" {first}", *rest)
    for start in range(0, len(counted), words):
        yield "".join(counted[start : start + words]).lstrip()


@lru_cache(maxsize=256)  # one text is searched for many titles
def phrase(text: str) -> str:
    """Its words between spaces, so that one phrase is `in` another only as whole words."""
    words: list[str] = []
    for joined, word in _WORD.findall(_without_accents(text).casefold()):
        words += _CHARACTER.findall(joined) if joined else filter(None, [word])
    return f" {' '.join([word for word in words if word not in _ARTICLES] or words)} "


def search_terms(text: str, stop_words: Container[str]) -> list[str]:
    """Its words without case or accents. A script without spaces gives pairs of characters."""
    terms: list[str] = []
    previous = ""
    for joined, written in _WORD.findall(_without_accents(text)):
        if joined:
            characters = _CHARACTER.findall(joined)
            terms += (c for c in characters if c == joined or _STANDS_ALONE.match(c))
            terms += map("".join, pairwise(characters))
        word = written.casefold()
        is_term = word not in stop_words or (len(word) > 1 and written.isupper())  # IT, not it
        if word and is_term:
            terms.append(word)
        if len(word) == 1 and previous:  # "gate 7" or "plan A" says more than its parts
            terms.append(f"{previous} {word}")
        previous = word if is_term else ""
    return terms


def _without_accents(text: str) -> str:
    if text.isascii():
        return text
    # Symbols go first, or the letters of a trade mark sign would join the word before it.
    apart = unicodedata.normalize("NFKD", _SYMBOL.sub(" ", text))
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", apart))
