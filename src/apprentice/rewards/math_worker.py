"""The process in which math-verify compares answers, one line of JSON at a time.

math-verify reads LaTeX between delimiters, and outside them only a plain number or sum, which may
be a fragment: 2 of 2√3. So formulas are rewritten as LaTeX, and given delimiters.
"""

import json
import re
import signal
import sys
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Float, Integer, UnevaluatedExpr

_ORPHAN_SECONDS = 60


def _decomposed(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/").replace("\u2212", "-")


_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_FUNCTION = "sqrt|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp"
_SHORT_UNIT = "st|nd|rd|th|[ap]m|[kcm][mg]|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|min|sec|[mk]ph|deg"
_AS_LATEX: list[tuple[str, Any]] = [
    ("\u2212", "-"),
    (r"[⁰¹²³⁴-⁹⁺⁻]+", lambda match: f"^{{{_decomposed(match)}}}"),
    (r"[¼-¾⅐-⅞]", lambda match: f" {_decomposed(match)}"),
    (r"(?<=[\w)])(?:\*\*| \*\* )(?=[\w(-])", "^"),
    (r"\*\*", ""),  # bold
    (r"\^(-[\d.]*\w)", r"^{\1}"),
    (r"(?<![\d.])\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3})+(?![\d/])", lambda m: "".join(m[0].split())),
    (r"(?<![\d.,(\[{])\d{1,3}(?:,\d{3})+(?![\d)\]])", lambda match: match[0].replace(",", "")),
    *(  # after a number, or after the hundred that was just rewritten
        (
            rf"(?i)(?:(?<=\d)|(?<=\{{2\}})) ?(?:{word}\b|\\text\{{ ?{word}\}})",
            rf"\\times10^{{{power}}}",
        )
        for word, power in _SCALES.items()
    ),
    (r"(?<=[\w)}]) ?[·⋅∙] ?(?=[\w(\\√-])", r"*"),
    (r"(?<![\w./^])(\d+) +(\d+)/(\d+)(?![./]?\d)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d)e(?=[+-]?\d)", "E"),
    (r"√ ?(?:\(([^()]*)\)|([\d.]*\w))", r"\\sqrt{\1\2}"),
    (rf"(?<![\\a-zA-Z])({_FUNCTION})(?: ?(\d+(?:\.\d+)?[a-z]?)| ([b-z]|θ))\b", r"\1(\2\3)"),
    (rf"(?<![\\a-zA-Z])(pi\b|(?:{_FUNCTION})(?=[(^]))", r"\\\1"),
    (r"\\sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    # Letters that touch a number are factors, which math-verify would drop as a unit or a word.
    (
        rf"(?<=\d)(?!(?:{_SHORT_UNIT})\b|[a-z]/[hs]\b)[a-z]{{1,3}}\b(?!\()",
        lambda match: "".join(f"{{{letter}}}" for letter in match[0]),
    ),
    ("∞", r"\\infty"),
    ("°", r"^{\\circ}"),
]
_DELIMITED = r"\$\$.+?\$\$|(?<![\\\d])\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]|\\boxed\{.+\}"
_COMMAND = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = r"[^\W\d_π]{3}|\b(?:a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|my|o[fknr]|u[ps])\b"
_UNIT = r"(?![inxyz]\b)[a-z]{1,2}(?:/[a-z]{1,2})?(?:\^\{?[23]\}?)?(?![^\s.,])"
_PROSE = re.compile(
    # Also a label, and two numbers, which math-verify would add up.
    rf"{_WORD}|: |\d +\d|^[^a-z]*[\d}}](?: |(?=[a-z]{{2}}/)){_UNIT}\.?$",
    re.IGNORECASE,
)
_PIECE = rf"(?!{_WORD})(?:[(\[][^()\[\]\n]*[)\]]|\{{[^{{}}\n]*\}}|[^\s$])+"
_JOINT = r" [-+*/^=<>≤≥\u00d7÷·±] | (?=\\(?![(\[]|boxed)|π)|(?<=\\cdot) |(?<=\\times) "
_FORMULA = re.compile(
    rf"({_DELIMITED}|(?<=[\d}}] ){_UNIT}(?! [-+*/^=])|(?={_WORD})[^\s$]+)"
    rf"|{_PIECE}(?:(?:{_JOINT}){_PIECE})*",
    re.DOTALL | re.IGNORECASE,
)
"""Its group is what stays as it is."""
_READ_AS_IT_IS = re.compile(r"(?!.*\d, *-?[\d.]+[)\]]$)[\W\d]*+(?<!})")
"""Plain arithmetic, but not a pair or an interval."""


def as_latex(text: str) -> str:
    for pattern, replacement in _AS_LATEX:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def has_words(text: str) -> bool:
    return bool(_PROSE.search(_COMMAND.sub("#", text)))


def read_whole(formula: str) -> list[Any]:
    """Its value, if it has one, and its text."""
    formula = " ".join(formula.removesuffix(".").split())
    return list(parse(f"${formula}$", [LatexExtractionConfig()], parsing_timeout=None))


def read_answer(text: str) -> list[Any]:
    if not has_words(text) and not re.search(r"(?<!\\)\$|\\[(\[]|\n", text):
        whole = read_whole(text)
        if whole and not isinstance(whole[0], str):
            return whole
    return list(parse(_FORMULA.sub(_with_delimiters, text), parsing_timeout=None))


def _with_delimiters(match: re.Match[str]) -> str:
    formula = match[0].rstrip(".,;:?!")
    is_formula = re.search(r"[\d\\π]", formula) and not has_words(formula)
    if match[1] or not is_formula or _READ_AS_IT_IS.fullmatch(formula):
        return match[0]
    return rf"\({formula}\){match[0][len(formula) :]}"


def equal(answer: str, reference: str) -> bool:
    answer, reference = as_latex(answer), as_latex(reference)
    if answer.removesuffix(".") == reference:
        return True
    is_delimited = re.search(_DELIMITED, reference, re.DOTALL)
    wanted, given = (read_answer if is_delimited else read_whole)(reference), read_answer(answer)
    return bool(verify(wanted, given, timeout_seconds=None)) and not differ(wanted[0], given[0])


def differ(one: Any, other: Any) -> bool:
    """math-verify rounds to six places, so that 0.333333 is 1/3, but all small numbers are 0."""
    pair = one, other = [getattr(v, "rhs", v) for v in (one, other)]
    if not all(getattr(value, "is_number", False) for value in pair):
        return False
    if all(isinstance(value, Float | Integer) for value in pair):
        return Decimal(str(one)) != Decimal(str(other))
    is_rounded = any(v.has(Float) and not v.has(UnevaluatedExpr) for v in pair)
    return is_rounded and bool(abs((one - other).evalf()) > 1e-4 * abs(other.evalf()))


if __name__ == "__main__":
    print(equal("It is $1$.", "2/2"), flush=True)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)  # it ends a huge power even if the run has been killed
        is_equal = False
        with suppress(Exception):  # an answer that breaks SymPy is wrong, and no outage
            is_equal = equal(*json.loads(line))
        print(is_equal, flush=True)
        signal.alarm(0)
