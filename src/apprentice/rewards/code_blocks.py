"""Finding the solution in a reply that may also hold drafts, examples and their output."""

import ast
import builtins
import re
import symtable
import textwrap

from markdown_it import MarkdownIt

_PYTHON = re.compile(r"py(?:thon)?[\d.]*", re.IGNORECASE)
_DEFINITION = re.compile(r"^(?:(?:async +)?def|class) +(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_SCAFFOLDING = re.compile(r"test|main$|demo|example|check$|run_", re.IGNORECASE)
_READS = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
_PRINTS = re.compile(r"\b(?:print|write)\(")
_STRAY_FENCE = re.compile(r"```(?:(py\w*) (?=\S)|(\w*)[ \t]*$)", re.MULTILINE)
_NOT_PYTHON = (SyntaxError, ValueError, MemoryError, RecursionError)


def code_in(reply: str) -> str:
    """The reply's final solution: its last block of code that does more than try an earlier one.

    The earlier blocks that it needs come with it. A fence may be missing. A reply without any is
    all code.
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
    except _NOT_PYTHON:
        return False
    return True


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Each with its language. Without the rule for indented code, a fence counts at any depth."""
    parser = MarkdownIt("zero").enable(["fence", "list", "blockquote"]).disable("inline")
    fences = (token for token in parser.parse(reply) if token.type == "fence")
    return [((f.info.split() or [""])[0], textwrap.dedent(f.content)) for f in fences]


def _solution(blocks: list[tuple[str, str]]) -> str | None:
    labelled = any(_PYTHON.fullmatch(language) for language, _ in blocks)
    python = [
        code
        for language, code in blocks
        if _PYTHON.fullmatch(language) or (not language and (_defined(code) or not labelled))
    ]
    codes = [code for code in python if code.strip() and not code.lstrip().startswith(">>>")]
    if not (codes := codes or [code for _, code in blocks]):
        return None
    *earlier, final = codes[: _final(codes) + 1]
    parts, (bound, used), own = [final], _globals(final), _defined(final)
    for code in reversed(earlier):
        binds, uses = _globals(code)
        is_needed = (binds & used) - bound or ("import *" in code and not binds)
        is_completed = uses & own and _offered(code) and not _defined(code) & bound
        if is_needed or is_completed:
            parts.append(code)
            bound |= binds
            used |= uses
    return "\n".join(reversed(parts))


def _final(codes: list[str]) -> int:
    """The place of the last block that is neither a trial of an earlier one, nor its output."""
    final, names = len(codes) - 1, set[str]()
    for place, code in enumerate(codes):
        own = _defined(code)
        if names.intersection(re.findall(r"\w+", code)) and not names & own:
            is_solution = _offered(code)
        else:
            is_solution = bool(own or _READS.search(code) or (not names and _PRINTS.search(code)))
        if is_solution:
            final = place
            names |= own
    return final


def _globals(code: str) -> tuple[set[str], set[str]]:
    """The names that it binds, and those that it needs from other blocks."""
    try:
        tables = [symtable.symtable(code, "reply", "exec")]
    except _NOT_PYTHON:
        return set(), set()
    bound = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
    for table in tables:
        tables.extend(table.get_children())
    used = {s.get_name() for table in tables for s in table.get_symbols() if s.is_global()}
    return bound, used - bound - vars(builtins).keys()


def _offered(code: str) -> bool:
    """Whether it defines more than tests and examples."""
    return not all(map(_SCAFFOLDING.match, _defined(code)))


def _defined(code: str) -> set[str]:
    return {function or assigned for function, assigned in _DEFINITION.findall(code)}
