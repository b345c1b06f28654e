"""Running Python that a model wrote."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

from apprentice.agents.deadlines import in_turn
from apprentice.agents.tool import idempotent
from apprentice.errors import InfrastructureError, UserError
from apprentice.tools.compat import interpreter
from apprentice.tools.confinement import INSTALL, SCRATCH_BYTES, confined, system_call_filter

_RUNNER = """
import ast, os, resource, site, sys, types
for limit, value in zip(("AS", "FSIZE", "NOFILE", "CORE"), map(int, sys.argv[1:])):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (value, value))
os.write(int(sys.argv[-1]), b"started")
os.close(int(sys.argv[-1]))
site.setquit(), site.sethelper()
script, code = "/tmp/main.py", sys.stdin.read()
with open(script, "w") as file:
    file.write(code)
main = sys.modules["__main__"] = types.ModuleType("__main__")
main.__file__, main.__builtins__ = script, __builtins__
sys.argv[:], sys.path[:0] = [script], ["/tmp"]
streams = os.dup(1), os.dup(2)
def written():
    return [os.fstat(stream).st_size for stream in streams]
try:
    tree, last = ast.parse(code, script), None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last = compile(ast.Expression(tree.body.pop().value), script, "eval")
    exec(compile(tree, script, "exec"), vars(main))
    before, value = written(), last and eval(last, vars(main))
    if written() == before:
        sys.displayhook(value)
except Exception as error:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != script:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    sys.exit(1)
"""
"""It runs the code as a real file and module, which doctest, dataclasses and tracebacks look up."""
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
_cores = threading.BoundedSemaphore(_CORES)
"""More programs at once would use up each other's time."""


@dataclass(frozen=True)
class Ran:
    output: str
    error: str | None
    """Why it did not end well, such as a traceback."""
    stderr: str = ""
    """What it wrote there, unless that is the `error`."""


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

    @idempotent
    def python(self, code: str) -> str:
        """Run Python and show what it prints."""
        ran = self.run(code)
        parts = [ran.output.lstrip("\n").rstrip(), ran.stderr, ran.error]
        return "\n".join(filter(None, parts)) or "It printed nothing."

    def run(self, code: str, more_output: int = 0) -> Ran:
        """As at a prompt, the value of a last expression is printed, unless it prints itself."""
        limits = map(str, (self.memory_mb * 2**20, SCRATCH_BYTES, 64, 0))
        program = [interpreter(), "-I", "-S", "-B", "-u", "-X", "utf8", "-c", _RUNNER, *limits]
        with ExitStack() as stack, in_turn(_cores):
            files = (stack.enter_context(TemporaryFile()) for _ in range(4))
            stdout, stderr, rules, started = files
            rules.write(system_call_filter())
            rules.seek(0)
            command = [*confined(), "--seccomp", str(rules.fileno()), *program]
            try:
                status = subprocess.run(
                    [*command, str(started.fileno())],
                    input=code.encode(errors="replace"),
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[rules.fileno(), started.fileno()],
                    timeout=self.seconds,
                    env={},
                ).returncode
            except subprocess.TimeoutExpired:
                late = f"It ran for over {self.seconds:g} seconds."
                return Ran(self._text(stdout, more_output), late, self._end(stderr))
            output, complaint = self._text(stdout, more_output), self._end(stderr)
            if not self._text(started):  # the code cannot forge this, to go unscored
                raise InfrastructureError(f"The sandbox cannot start: {complaint}.")
            if status:
                return Ran(output, complaint or f"It exited with {status}.")
            return Ran(output, None, complaint)

    def _end(self, file: IO[bytes]) -> str:
        """A traceback names its exception last."""
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - self.max_output))
        return "[shortened] ..." * bool(start) + file.read().decode(errors="replace").strip()

    def _text(self, file: IO[bytes], more: int = 0) -> str:
        file.seek(0)
        text = file.read(self.max_output + more).decode(errors="replace")
        return text + "... [shortened]" * bool(file.read(1))
