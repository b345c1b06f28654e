import textwrap

import pytest

from apprentice.rewards import code_in

SOLUTION = "def add(a, b):\n    return a + b"
DRAFT = "def add(a, b):\n    return a - b"


def fenced(code, language="python", fence="```"):
    return f"{fence}{language}\n{code}\n{fence}\n"


FINAL = fenced(SOLUTION)
REPLIES = {
    "bare": SOLUTION,
    "after an example": f"For example:\n{fenced('add(1, 2)')}Here it is:\n{FINAL}",
    "after a draft": f"{fenced(DRAFT)}No, that is wrong.\n{FINAL}",
    "after a draft of another name": fenced(DRAFT.replace("add", "plus")) + FINAL,
    "unlabelled, after a draft": fenced(DRAFT) + fenced(SOLUTION, ""),
    "before its use": f"{FINAL}Use it so:\n{fenced('print(add(1, 2))')}It prints\n{fenced(3, '')}",
    "before its tests": FINAL + fenced("def test_add():\n    assert add(1, 2) == 3"),
    "before a session": FINAL + fenced(">>> add(1, 2)\n3") + fenced("3"),
    "between commands": fenced("pip install x", "sh") + FINAL + fenced("python add.py", "bash"),
    "in a list": f"1. Think.\n2. Write:\n\n{textwrap.indent(FINAL, '   ')}3. Done.",
    "deep in a list": f"- Write:\n{textwrap.indent(FINAL, ' ' * 8)}",
    "in a quotation": textwrap.indent(FINAL, "> "),
    "in a tag": f"<answer>\n{FINAL}</answer>",
    "between tildes": fenced(SOLUTION, "Python3 title=add.py", "~~~"),
    "with Windows' line ends": FINAL.replace("\n", "\r\n"),
    "never closed": f"Here:\n```python\n{SOLUTION}",
    "never opened": f"{SOLUTION}\n```\nThat adds them.",
    "opened within a line": f"Here: {FINAL}That is all.",
    "closed within a line": f"```python\n{SOLUTION}```\nThat is all.",
    "on its fence's line": f"```python {SOLUTION}```",
}


@pytest.mark.parametrize("case", REPLIES)
def test_the_final_solution_is_found(case):
    assert code_in(REPLIES[case]).strip() == SOLUTION


def test_a_fence_within_the_code_is_code():
    code = 'def strip(text):\n    """Without ```\n    """\n    return text.strip("```")'
    assert code_in(fenced(code)).strip() == code_in(code) == code


def test_a_solution_keeps_the_helper_that_it_builds_on():
    names = {}
    exec(code_in(FINAL + fenced("def double(x):\n    return add(x, x)")), names)
    assert names["double"](4) == 8


def test_of_scripts_the_last_counts():
    script = "print(int(input()) * 2)"
    for draft in ("print(input() * 2)", DRAFT):
        assert code_in(fenced(draft) + fenced(script) + fenced("8", "")).strip() == script
    assert code_in(fenced("SELECT 1", "sql") + fenced("SELECT 2", "sql")) == "SELECT 2\n"


@pytest.mark.parametrize("language", ["", "python"])
@pytest.mark.parametrize("output", ["3", "[1, 2]", "Sum of the input: 3", "Point(x=1)", "x = 3"])
def test_a_scripts_output_is_not_the_solution(language, output):
    script = "print(sum(map(int,input().split())))"
    reply = f"{fenced(script, language)}Output:\n{fenced(output, language)}"
    assert code_in(reply).strip() == script


@pytest.mark.parametrize(
    "blocks",
    [
        [SOLUTION, "MOD = 7\ndef solve(x):\n    return add(x, x) % MOD"],
        [SOLUTION, "def solve(x):\n    return add(x, x)\nprint(solve(3))"],
        ["def a(x): return x", "def b(x): return x", "def solve(x): return a(x) + b(x)"],
        ["import math", "def solve(x): return math.factorial(x)"],
        ["from math import *", "def solve(x): return factorial(x)"],
        ["N = 2", "def a(x): return N * x", "def solve(x): return a(x)", "assert solve(1) == 9"],
        ["x = 3\nsolve(x)", "abs = solve(3)", "def solve(x): return abs(x * 2)"],
        ["def solve(x): return add(x, x)", SOLUTION],
        [DRAFT, "def solve(x): return add(x, x)", SOLUTION],
    ],
)
def test_a_solution_in_several_blocks_is_whole(blocks):
    names = {}
    exec(code_in("".join(map(fenced, blocks))), names)
    assert names["solve"](3) == 6
