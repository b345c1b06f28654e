"""Running Python that a model wrote."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

from apprentice.errors import InfrastructureError, UserError
from apprentice.tools.confinement import (
    INSTALL,
    SCRATCH_BYTES,
    confined,
    interpreter,
    system_call_filter,
)

_RUNNER = """
import ast, os, resource, sys
for limit, value in zip(("AS", "FSIZE", "NOFILE", "CORE"), map(int, sys.argv[1:])):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (value, value))
os.write(int(sys.argv[-1]), b"started")
os.close(int(sys.argv[-1]))
try:
    *lines, last = ast.parse(sys.stdin.read(), "code").body or [ast.Pass(lineno=1, col_offset=0)]
    names = {"__name__": "__main__"}
    exec(compile(ast.Module(lines, []), "code", "exec"), names)
    kind = "single" if isinstance(last, ast.Expr) else "exec"
    tree = ast.Interactive([last]) if kind == "single" else ast.Module([last], [])
    exec(compile(tree, "code", kind), names)
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
_LONGEST_WAIT = 30
_cores = threading.BoundedSemaphore(_CORES)
"""More programs at once would use up each other's time."""


@dataclass(frozen=True)
class Ran:
    output: str
    error: str | None
    """Why it did not end well."""


class Sandbox:
    """Each run is a new process, with the standard library and 16 MB of scratch space.

    It has no network, no host files, no environment, and no further process or thread.
    """

    def __init__(self, seconds: float = 5.0, memory_mb: int = 512, max_output: int = 10_000):
        self.seconds, self.memory_mb, self.max_output = seconds, memory_mb, max_output
        try:
            self.run("")
        except InfrastructureError as error:
            raise UserError(f"{error} {INSTALL} It needs user namespaces.") from None

    def python(self, code: str) -> str:
        """Run Python and show what it prints."""
        ran = self.run(code)
        return "\n".join(filter(None, [ran.output.strip(), ran.error])) or "It printed nothing."

    def run(self, code: str, more_output: int = 0) -> Ran:
        """As at a prompt, the value of a last expression is printed."""
        limits = map(str, (self.memory_mb * 2**20, SCRATCH_BYTES, 64, 0))
        with ExitStack() as stack, _a_core():
            stdin, stdout, stderr, rules, started = (
                stack.enter_context(TemporaryFile()) for _ in range(5)
            )
            for file, data in (
                (stdin, code.encode(errors="replace")),
                (rules, system_call_filter()),
            ):
                file.write(data)
                file.seek(0)
            program = [interpreter(), "-I", "-S", "-B", "-u", "-X", "utf8", "-c", _RUNNER, *limits]
            try:
                status = subprocess.run(
                    [
                        *confined(),
                        "--seccomp",
                        str(rules.fileno()),
                        *program,
                        str(started.fileno()),
                    ],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[rules.fileno(), started.fileno()],
                    timeout=self.seconds,
                    env={},
                ).returncode
            except subprocess.TimeoutExpired:
                return Ran(
                    self._text(stdout, more_output), f"It ran for over {self.seconds:g} seconds."
                )
            complaint = self._text(stderr)
            if not self._text(started):  # the code cannot forge this, to go unscored
                raise InfrastructureError(f"The sandbox cannot start: {complaint.strip()}.")
            cause = complaint.strip() or f"It exited with {status}."
            return Ran(self._text(stdout, more_output), cause if status else None)

    def _text(self, file: IO[bytes], more: int = 0) -> str:
        file.seek(0)
        text = file.read(self.max_output + more).decode(errors="replace")
        return text + "... [shortened]" * bool(file.read(1))


@contextmanager
def _a_core() -> Iterator[None]:
    """A long queue is not the model's doing. Polling lets a waiter be interrupted safely."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while not _cores.acquire(timeout=0.05):
        if time.monotonic() > deadline:
            raise InfrastructureError("the sandbox is too busy: lower max_concurrent_episodes")
    try:
        yield
    finally:
        _cores.release()
