"""Finding the solution in a reply that may also hold drafts, examples and their output."""

from __future__ import annotations

import ast
import re
import textwrap

from markdown_it import MarkdownIt

_PYTHON = re.compile(r"py(?:thon)?[\d.]*", re.IGNORECASE)
_DEFINITION = re.compile(r"^(?:(?:async +)?def|class) +(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_SCAFFOLDING = re.compile(r"test|main$|demo|example|check$|run_", re.IGNORECASE)
_STATEMENT = re.compile(r"^(?!def |async |class |import |from |[\s@#)])", re.MULTILINE)
_STRAY_FENCE = re.compile(r"```(?:(py\w*) (?=\S)|(\w*)[ \t]*$)", re.MULTILINE)


def code_in(reply: str) -> str:
    """The reply's final solution: its last block of code that does more than try an earlier one.

    A fence may be missing. A reply without any is all code.
    """
    # Small models write only the fence that closes, or put one in the middle of a line.
    before = reply.partition("```")[0]
    mended = _STRAY_FENCE.sub(lambda fence: f"\n```{fence[1] or fence[2]}\n", reply)
    blocks = [code for text in (reply, mended) if (code := _solution(_blocks(text)))]
    sound = (code for code in (*blocks, reply, before) if _defined(code) and _is_python(code))
    return next(sound, before if _defined(before) else [*blocks, reply][0])


def _is_python(code: str) -> bool:
    try:
        ast.parse(code)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return False
    return True


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Each with its language. Without the rule for indented code, a fence counts at any depth."""
    tokens = (
        MarkdownIt("zero").enable(["fence", "list", "blockquote"]).disable("inline").parse(reply)
    )
    fences = (token for token in tokens if token.type == "fence")
    return [((f.info.split() or [""])[0], textwrap.dedent(f.content)) for f in fences]


def _solution(blocks: list[tuple[str, str]]) -> str | None:
    labelled = any(_PYTHON.fullmatch(language) for language, _ in blocks)
    python = [
        code
        for language, code in blocks
        if _PYTHON.fullmatch(language) or (not language and (_defined(code) or not labelled))
    ]
    parts: list[str] = []
    names: set[str] = set()
    for code in python or [code for _, code in blocks]:
        own, words = _defined(code), set(re.findall(r"\w+", code))
        if parts and (not code.strip() or code.lstrip().startswith(">>>")):
            continue
        if names & words and not names & own:  # it builds on what stands before it
            if not all(map(_SCAFFOLDING.match, own)) and not _STATEMENT.search(code.strip()):
                parts.append(code)
                names |= own
        elif own or not names or words & {"input", "stdin"}:
            parts, names = [code], own
    return "\n".join(parts) if parts else None


def _defined(code: str) -> set[str]:
    return {function or assigned for function, assigned in _DEFINITION.findall(code)}
