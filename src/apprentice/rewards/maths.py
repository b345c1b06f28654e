"""Equality of mathematical answers, by math-verify.

Its time-outs work only on a main thread, and cannot stop a huge power. So it has a process.
"""

from __future__ import annotations

import atexit
import json
import select
import subprocess
import sys
import threading
from functools import lru_cache

from apprentice.errors import InfrastructureError, needs_extra

_SECONDS, _SECONDS_TO_START = 5, 50
_WORKER = """
import json, sys
from math_verify import parse, verify
print(verify(parse("$1$"), parse("1")), flush=True)
for line in sys.stdin:
    answer, reference = json.loads(line)
    print(verify(parse(f"${reference}$"), parse(answer)), flush=True)
"""


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def equal(self, answer: str, reference: str) -> bool:
        with self._lock:
            if self._process and self._process.poll() is not None:
                self._stop()
            process = self._process or self._start()
            assert process.stdin is not None
            print(json.dumps([answer, reference]), file=process.stdin, flush=True)
            return self._verdict(process, _SECONDS)

    def _start(self) -> subprocess.Popen[str]:
        needs_extra("math_verify", "math", "math_match")
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the run, which may still need it
        )
        if not self._verdict(process, _SECONDS_TO_START):
            raise InfrastructureError("math-verify does not start")
        return process

    def _verdict(self, process: subprocess.Popen[str], seconds: float) -> bool:
        assert process.stdout is not None
        line = ""
        try:
            if select.select([process.stdout], [], [], seconds)[0]:
                line = process.stdout.readline()
                if not line:
                    raise InfrastructureError("math-verify's process has died")
        finally:
            if not line:  # or its late verdict would be taken for the next answer's
                self._stop()
        return line == "True\n"

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_verifier = _Verifier()


@lru_cache(maxsize=4096)
def math_match(answer: str, reference: str | float) -> float:
    """1 if the answer's final expression equals the reference. After 5 seconds it is 0."""
    return float(_verifier.equal(answer, str(reference)))
