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
