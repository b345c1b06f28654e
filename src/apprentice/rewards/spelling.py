"""One spelling for answers that mean the same. A mark is dropped only where it says nothing."""

import unicodedata
from decimal import Decimal

import regex

from apprentice.core.text import UNSPACED

_UNSPACED = rf"[\p{{L}}&&[{UNSPACED}\u3006\u3031-\u3035\u303c]]"
"""Their letters, with the Japanese marks that stand for one."""
_LETTER = rf"[[\p{{L}}\p{{M}}]--{_UNSPACED}]"
"""Of a script that puts spaces between its words."""


def _pattern(*alternatives: str) -> regex.Pattern[str]:
    return regex.compile("|".join(alternatives).replace("<L>", _LETTER), regex.V1)


# Before NFKC, which alone would turn 2² into 22, 5½ into 51/2, and a thin space into any space.
_BEFORE_NFKC = [
    (_pattern(r"\p{Cf}", r"\p{Variation_Selector}"), ""),
    (_pattern(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+"), r"^\g<0>"),
    (_pattern(r"(?<=\d)[₀-₉]+"), r"_\g<0>"),
    (_pattern(r"(?<=\d)\p{Decomposition_Type=Fraction}"), r" \g<0>"),
    (_pattern(r"(?<=\d)[_\u00a0\u2009\u202f\u066c](?=\d{3}(?!\d))"), ","),
    (_pattern(r"[\u2018-\u201b\u02bc\u00b4\u2032]"), "'"),
    (_pattern(r"[\u201c-\u201f\u2033]"), '"'),
    (_pattern(r"[\p{Pd}\u2212]"), "-"),
]
_AFTER_NFKC = str.maketrans(
    {"\u2044": "/", "\u2212": "-", "\u066b": ".", "\u00d7": "*", "≤": "<=", "≥": ">=", "≠": "!="}
)
_WRAPPED = _pattern(r"""(?<![<L>\d_*])(\*{1,3}|[_$"'])(?! )((?:(?!\1).)+)(?<! )\1(?![<L>\d_*])""")
"""In quotes, in Markdown's emphasis, or in LaTeX's dollars."""

_EXPONENT = r"(?:e[+\-]?\d{1,3}(?![<L>\d]))?"
_NUMERALS = _pattern(
    rf"(?:(?<![<L>\d.])\.|(?<![<L>\d]|\d[.,]))\d+{_EXPONENT}(?:[.,]\d+{_EXPONENT})*"
)
"""A whole run of digits, points and commas, unless it ends a name such as v1.10."""
_GROUPED = _pattern(rf"[1-9](?:\d{{0,2}}(?:,\d{{3}})+|\d?(?:,\d\d)+,\d{{3}})(?:\.\d+)?{_EXPONENT}")
_DECIMAL = _pattern(rf"(?!0\d+$)(?:\d+|\d*\.\d+){_EXPONENT}")
"""Not 007 or 02134, which are codes."""
_DECIMAL_COMMA = _pattern(r"\d{1,3}(?:\.\d{3})+,\d+")
_IDLE_SIGN = _pattern(r"(?<=^|= ?)(?:\+(?=\d)|-(?=0(?![.,:/]?\d| \d)))")

_LABELLED = (
    "vitamin|hepatitis|influenza|type|plan|option|choice|answer|class|grade|group|series|serie|"
    "section|part|model|category|level|block|gate|row|column|appendix|figure|table|phase|team|zone"
)
_NO_NOUNS = "and|or|nor|to|is|was|vs|major|minor|sharp|flat|positive|negative|plus|minus"
_ARTICLE = _pattern(
    r"""(?<![^ ("'])(?:the|an) (?=["'(\p{Sc}]?\w)""",
    # Otherwise the letter A, as in "A or C", "A minor" and "vitamin A deficiency".
    rf"""(?<![^ ("']|\b(?:{_LABELLED}) )a (?!(?:{_NO_NOUNS})\b)"""
    r"""(?=["'(\p{Sc}]?(?:\p{L}[\p{L}\-]|\d[\d.]*+[ \-]?\p{L}))""",
)
_JOINTS = {
    "'": _pattern(r"(?<=\w)'(?=<L>)"),
    ".": _pattern(r"(?<=<L>)\.(?=<L>)"),
    # As in well-known, COVID-19, T-shirt, 5-star and F-16, but not x-y, x-1, 3-4 or UTC-5.
    "-": _pattern(
        r"(?<=<L>{2})(?<!\butc|\bgmt)-(?=<L>|\d)",
        r"(?<!<L>{2})(?<=<L>)-(?=<L>{2}|\d\d)",
        r"(?<=\d)-(?=<L>{3})",
    ),
}
_DASH = _pattern(r"(?<=^|<L>{2} )--?(?= <L>{2})")
_OPERATOR = _pattern(r"[\p{Sm}^*/\\]")
_IS_FORMULA = _pattern(_OPERATOR.pattern, "-", r"^[^\p{L}\d]*+[\d.]++[^\p{L}\d]++\d\P{L}*+$")
_MEANINGFUL = (
    r"[#%&*/@\\_‰\-]"
    r"|(?<=\d)[.·](?=\d)|(?<=\d ?):(?= ?\d)"  # 1.5 and 3:30
    r"""|(?<=\d|\b[a-z])['"!]+"""  # 5', f' and n!
    r"|(?<!\S)[.!](?=<L>)"  # .NET and !x
)
_MARK_IN_PROSE = _pattern(rf"({_MEANINGFUL})", r"[\p{P}`]")
_IN_FORMULA = rf"{_MEANINGFUL}|[()\[\]{{}}]|(?<=\))!|!(?==)"
_MARK_IN_FORMULA = _pattern(f"({_IN_FORMULA})", r"[\p{P}`]")
_MARK_IN_LIST = _pattern(rf"({_IN_FORMULA}|[,;:])", r"[\p{P}`]")
_BRACKET = _pattern(r"[\[{]", r"(?:^|= ?)\(")
_SPACED_NUMBERS = _pattern(r"\d[,;] -?\p{Sc}?\d{1,3},\d{3}", r"\d,\d{3}[,;] -?\p{Sc}?\d")
"""As in [1,000, 2,000], where a comma without a space separates thousands."""

_IDLE_SPACE = _pattern(
    r"(?<![<L>\d]) ",
    r" (?![<L>\d]|-\d)",  # in "1 -2" it tells two numbers from a difference
    r"(?<!\d) (?=-\d)",
)
_BEFORE_UNIT = _pattern(r"(?<=(?<![<L>\d])\d++)(?=<L>)")
_WORD = _pattern(rf"{_UNSPACED}\p{{M}}*", rf"[\S--{_UNSPACED}]+")


def normalize(text: str) -> str:
    """The text without what leaves its meaning alone.

    That is case, spacing, quotes, a sentence's punctuation, articles before a noun, and how a
    number is written. Signs, operators, decimal points and symbols stay.
    """
    return closed_up(spelt(plain(text)))


def plain(text: str) -> str:
    """In lower case, with single spaces, one form of each character, and nothing around words."""
    for pattern, replacement in _BEFORE_NFKC:
        text = pattern.sub(replacement, text)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_AFTER_NFKC).split())
    for _ in range(3):  # they nest
        text = _WRAPPED.sub(r"\2", text)
    return text


def spelt(text: str, joining: str = ".") -> str:
    """A `plain` text's words. Within a word `joining` closes up, and a point or hyphen parts."""
    is_bracketed = _BRACKET.search(text)
    if is_bracketed and not _SPACED_NUMBERS.search(text):  # [100,200] is two numbers
        text = text.replace(",", ", ")
    words = _ARTICLE.sub("", _IDLE_SIGN.sub("", _NUMERALS.sub(_numbers, text)))
    for mark, joint in _JOINTS.items():
        if mark != "-" or not _OPERATOR.search(words):
            words = joint.sub("" if mark in ("'", joining) else " ", words)
    words = _DASH.sub("", words)
    marks = _MARK_IN_FORMULA if _IS_FORMULA.search(words) else _MARK_IN_PROSE
    if "," in words and (is_bracketed or ";" in words):  # they say which items belong together
        marks = _MARK_IN_LIST
    # An answer that would vanish, such as "?", is kept.
    return " ".join(marks.sub(lambda mark: mark[1] or " ", words).split()) or text


def closed_up(words: str) -> str:
    """With spaces only between two words or numbers, and always before a unit."""
    return str(_BEFORE_UNIT.sub(" ", _IDLE_SPACE.sub("", words)))


def split(words: str) -> list[str]:
    """In a script without spaces, each character counts as a word."""
    return list(_WORD.findall(words))


def _numbers(numerals: regex.Match[str]) -> str:
    run: str = numerals[0]
    if _DECIMAL_COMMA.fullmatch(run):
        return run
    parts = [run.replace(",", "")] if _GROUPED.fullmatch(run) else run.split(",")
    return ",".join(_number(part) if _DECIMAL.fullmatch(part) else part for part in parts)


def _number(numeral: str) -> str:
    digits = f"{Decimal(numeral):f}"  # exact, however long
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
