"""Equality of mathematical answers, by math-verify.

Its time-outs work only on a main thread, and cannot stop a huge power. So it has a process.
"""

import atexit
import json
import select
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from apprentice.agents.deadlines import in_turn, waiting
from apprentice.errors import InfrastructureError, needs_extra
from apprentice.rewards.references import Reference, references

_SECONDS, _SECONDS_TO_START = 5, 50
_WORKER = Path(__file__).with_name("math_worker.py")


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def equal(self, answer: str, reference: str) -> bool:
        with in_turn(self._lock):
            if self._process and self._process.poll() is not None:
                self._stop()
            process = self._process or self._start()
            assert process.stdin is not None
            print(json.dumps([answer, reference]), file=process.stdin, flush=True)
            return self._verdict(process, _SECONDS)

    def _start(self) -> subprocess.Popen[str]:
        needs_extra("math_verify", "math", "math_match")
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the run, which may still need it
        )
        # The start is slow, and follows another episode's time-out as often as not.
        with waiting(), suppress(TimeoutError):
            if self._verdict(process, _SECONDS_TO_START):
                return process
        raise InfrastructureError("math-verify does not start")

    def _verdict(self, process: subprocess.Popen[str], seconds: float) -> bool:
        assert process.stdout is not None
        line = ""
        try:
            if not select.select([process.stdout], [], [], seconds)[0]:
                raise TimeoutError
            if not (line := process.stdout.readline()):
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
_equal = lru_cache(maxsize=4096)(_verifier.equal)
"""A time-out may be a busy machine's doing. It is an exception, and so is not cached."""


def math_match(answer: str, reference: Reference) -> float:
    """1 if the answer's final expression equals a reference. After 5 seconds it is 0."""
    for wanted in references(reference, answer):
        with suppress(TimeoutError):
            if _equal(answer, wanted):
                return 1.0
    return 0.0
