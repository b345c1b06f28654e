import shutil
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from apprentice import UserError
from apprentice.rewards import Case, code_in, failures
from apprentice.tools import Sandbox, confinement

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

TESTS = ["assert add(1, 2) == 3", "assert add([1], [2]) == [1, 2]"]


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(seconds=3, memory_mb=200, max_output=500)


def test_ordinary_code_runs(sandbox):
    assert sandbox.python("import decimal, hashlib, math\nprint('é')\nmath.sqrt(16)") == "é\n4.0"
    assert sandbox.python("open('a', 'w').write('hi')\nopen('a').read()") == "'hi'"
    assert sandbox.python("open('a')").startswith("FileNotFoundError")
    assert sandbox.python("1 +").startswith("SyntaxError")


def test_it_sees_no_planted_file_package_or_secret(sandbox, tmp_path, monkeypatch):
    (planted := tmp_path / "answers.txt").write_text("42")
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    for path in (planted, __file__, pytest.__file__, "/etc/passwd", "/proc/1/environ", "/bin/sh"):
        assert sandbox.python(f"open({str(path)!r}).read()").startswith("FileNotFoundError")
    assert "hunter2" not in sandbox.python("import os; dict(os.environ)")
    library = Path(sys.base_prefix, "lib")
    assert sandbox.python(f"import glob; glob.glob('{library}/*/site-packages/*')") == "[]"
    assert "Read-only" in sandbox.python("import os; open(os.__file__, 'a')")


def test_it_cannot_reach_a_server(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"import socket; socket.socket().connect({server.getsockname()})"
        assert sandbox.python(reach).startswith("ConnectionRefusedError")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_it_does_not_outlive_its_limit():
    stubborn = "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass"
    assert "over 0.5 seconds" in Sandbox(seconds=0.5, memory_mb=123).python(stubborn)
    time.sleep(0.3)
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if str(123 * 2**20) in command]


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
    confinement.confined.cache_clear()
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
        "import os; os.write(1, b\"'True'\\n\" * 9); os._exit(0)",
    ],
)
def test_no_test_is_passed_by_exiting_early_or_by_equalling_everything(sandbox, cheat):
    assert len(failures(sandbox, cheat, TESTS)) == 2


def test_expected_values_never_enter_the_sandbox(sandbox, monkeypatch):
    sent, run = [], sandbox.run
    monkeypatch.setattr(sandbox, "run", lambda code, _: sent.append(code) or run(code))
    failures(sandbox, "pass", ["assert f() == 987654"])
    assert "f()" in sent[0] and "987654" not in sent[0]
