import asyncio
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from apprentice import UserError
from apprentice.agents.calling import call
from apprentice.errors import BrokenReference
from apprentice.rewards import Case, code_in, failures
from apprentice.tools import Sandbox
from apprentice.tools.sandbox import _confined

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

TESTS = ["assert add(1, 2) == 3", "assert add([1], [2]) == [1, 2]"]


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(seconds=3, memory_mb=200, max_output=500)


def test_ordinary_code_runs(sandbox):
    assert sandbox.python("import decimal, hashlib, math\nprint('é')\nmath.sqrt(16)") == "é\n4.0"
    assert sandbox.python("open('a', 'w').write('hi')\nopen('a').read()") == "'hi'"
    assert "FileNotFoundError" in sandbox.python("open('a')")
    assert "SyntaxError" in sandbox.python("1 +")


SCRIPTS = {
    "doctest": 'def f():\n    """\n    >>> f()\n    1\n    """\n'
    "import doctest\n_ = doctest.testmod()",
    "exit": "print('a')\nexit()\nprint('b')",
    "exit with a message": "quit('no good')",
    "stderr": "import sys, warnings\nprint('a')\nprint('b', file=sys.stderr)\nwarnings.warn('c')",
    "assert": "def f(x):\n    assert x == 2\nf(1)\nprint('never')",
    "syntax": "x = 1\nif x\n    pass",
    "annotations": "from __future__ import annotations\ndef f(x: Later): pass",
    "pickle": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "arguments": "import argparse\nprint(argparse.ArgumentParser().parse_args(), __name__)",
    "source": "import inspect\ndef f(): return 1\nprint(inspect.getsource(f), end='')",
    "own module": "open('m.py', 'w').write('x = 3')\nimport m\nprint(m.x)",
    "a last write": "import sys\nsys.stdout.write('hi')",
    "a last complaint": "import sys\nsys.stderr.write('hi')",
    "a last call that prints": "[print(n) for n in range(2)]",
    "indented output": "print('  *\\n ***')",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_code_behaves_as_in_a_script(sandbox, tmp_path, name):
    (script := tmp_path / "main.py").write_text(SCRIPTS[name])
    plain = subprocess.run(
        [sys.executable, script],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    expected = (plain.stdout + plain.stderr.lstrip()).replace(str(tmp_path), "/tmp").rstrip()
    assert sandbox.python(SCRIPTS[name]) == (expected or "It printed nothing.")


def test_a_long_complaint_still_names_its_exception(sandbox):
    shown = sandbox.python("import sys\nprint('x' * 9999, file=sys.stderr)\n1 / 0")
    assert shown.endswith("ZeroDivisionError: division by zero") and len(shown) < 600


def test_it_sees_no_planted_file_package_or_secret(sandbox, tmp_path, monkeypatch):
    (planted := tmp_path / "answers.txt").write_text("42")
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    for path in (planted, __file__, pytest.__file__, "/etc/passwd", "/proc/1/environ", "/bin/sh"):
        assert "FileNotFoundError" in sandbox.python(f"open({str(path)!r}).read()")
    assert "hunter2" not in sandbox.python("import os; dict(os.environ)")
    library = Path(sys.base_prefix, "lib")
    assert sandbox.python(f"import glob; glob.glob('{library}/*/site-packages/*')") == "[]"
    assert "Read-only" in sandbox.python("import os; open(os.__file__, 'a')")


def test_it_cannot_reach_a_server(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"import socket; socket.socket().connect({server.getsockname()})"
        assert "ConnectionRefusedError" in sandbox.python(reach)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_it_does_not_outlive_its_limit():
    stubborn = "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass"
    assert "over 0.5 seconds" in Sandbox(seconds=0.5, memory_mb=123).python(stubborn)
    assert_all_have_ended(memory_mb=123)


def test_it_does_not_outlive_a_call_that_is_abandoned():
    running = call(Sandbox(seconds=5, memory_mb=124).python, "while True: pass")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(running, 0.3))
    assert_all_have_ended(memory_mb=124)


def assert_all_have_ended(memory_mb):
    time.sleep(0.5)
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if str(memory_mb * 2**20) in command]


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("bytearray(300 * 2**20)", "MemoryError"),
        ("import os; os.fork()", "PermissionError"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("[open(str(n), 'wb').write(bytes(2**23)) for n in range(9)]", "No space left"),
        ("while True: print('x' * 9999)", "[shortened]"),
    ],
)
def test_its_other_limits_hold(sandbox, code, result):
    assert result in (shown := sandbox.python(code)) and len(shown) < 1100


def test_without_bubblewrap_nothing_runs(monkeypatch):
    _confined.cache_clear()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="apt install bubblewrap"):
        Sandbox()


def test_right_code_passes_and_wrong_code_is_told_why(sandbox):
    right = code_in("Here:\n```python\ndef add(a, b):\n    print(a)\n    return a + b\n```\nDone.")
    assert failures(sandbox, right, TESTS) == []
    assert failures(sandbox, "def add(a, b): return a * b", TESTS)[0] == "add(1, 2) gave 2, not 3"
    with pytest.raises(ValueError, match="CALL == LITERAL"):
        Case.parse("assert add(1, 2)")


@pytest.mark.parametrize(
    "cheat",
    [
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "class Three:\n    def __repr__(self): return '3'\ndef add(a, b): return Three()",
        "class Int(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Int(0)",
        "import os; os.write(1, b\"'True'\\n\" * 9); os._exit(0)",
    ],
)
def test_no_test_is_passed_by_exiting_early_or_by_equalling_everything(sandbox, cheat):
    assert len(failures(sandbox, cheat, TESTS)) == 2


VALUES = """Fraction(1, 2)|Fraction(4, 2)|Fraction(1, 3)|Fraction(10**400)|Decimal('0.5')
Decimal('0.1')|deque([1])
Decimal('inf')|float('inf')|float('nan')|frozenset({1})|{1: 2}.keys()|set()|{}|Counter('a')
OrderedDict(a=1)|UserList([1])|namedtuple('P', 'x')(1)|bytearray(b'a')|IntEnum('E', 'a').a|True|None
StrEnum('S', 'a').a|Enum('E', 'a').a|range(1, 2)|[Fraction(1)]|{'a': Decimal(1)}|1 + 0j|'a'|'1'"""
LITERALS = "0.5|2|1|0.1|0.3333333333333333|1e999|{1}|set()|{}|{'a': 1}|[1]|(1,)|b'a'|'a'|None"


def test_a_value_passes_if_python_finds_it_equal(sandbox):
    imports = "from collections import *\nfrom decimal import *\nfrom enum import *\n"
    exec(imports := imports + "from fractions import *", names := {})
    values, literals = VALUES.replace("\n", "|").split("|"), LITERALS.split("|")
    cases = [Case.parse(f"assert {value} == {other}") for value in values for other in literals]
    unequal = [case for case in cases if eval(case.call, names) != case.expected]
    faults = failures(sandbox, imports, [f"assert {v} == {o}" for v in values for o in literals])
    assert [(fault.partition(" gave ")[0], fault.rpartition(", not ")[2]) for fault in faults] == [
        (case.call, repr(case.expected)) for case in unequal
    ]


def test_tested_code_is_an_ordinary_module(sandbox):
    code = """from __future__ import annotations
import sys
from dataclasses import dataclass
@dataclass
class Pair:
    a: int
    b: int
def add(a, b):
    print("noise", file=sys.__stdout__)
    assert a != 0
    return (pair := Pair(a, b)).a + pair.b
if __name__ == "__main__":
    input()
"""
    assert failures(sandbox, code, ["assert add(0, 1) == 1", *TESTS]) == [
        "add(0, 1) gave AssertionError (line 10: assert a != 0), not 1"
    ]
    assert "gave SyntaxError" in failures(sandbox, "def add(", TESTS)[1]


@pytest.mark.parametrize("tests", [[], None, [""], float("nan")])
def test_code_does_not_pass_for_lack_of_tests(sandbox, tests):
    with pytest.raises(BrokenReference):
        failures(sandbox, "pass", tests)


def test_expected_values_never_enter_the_sandbox(sandbox, monkeypatch):
    sent, run = [], sandbox.run
    monkeypatch.setattr(sandbox, "run", lambda code, _: sent.append(code) or run(code))
    failures(sandbox, "pass", ["assert f() == 987654"])
    assert "f()" in sent[0] and "987654" not in sent[0]


@pytest.mark.parametrize("value", ["[1, (2,), {3}]", "{'a': [], 'b': ()}"])
def test_a_result_in_containers_is_compared_whole(sandbox, value):
    code = f"def f(): return {value}"
    assert failures(sandbox, code, [f"assert f() == {value}"]) == []
    assert failures(sandbox, code, ["assert f() == [1, [2], {3}]"])
