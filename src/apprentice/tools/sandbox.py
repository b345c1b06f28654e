"""Running Python that a model wrote, in an interpreter that bubblewrap leaves with only itself."""

import errno
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from apprentice.agents.deadlines import in_turn
from apprentice.agents.tool import read_only
from apprentice.errors import InfrastructureError, UserError
from apprentice.tools.compat import interpreter

_INSTALL = "Install bubblewrap 0.8 or later, on Linux: `apt install bubblewrap`."
_SCRATCH_BYTES = 16 * 2**20

_SYSTEM_CALLS = {
    # The architecture's id. Then the calls that start a process, a thread or a namespace, or that
    # hold memory beyond the address space: memfd_create, shmget, msgget, semget, io_uring_setup.
    # Last, those that reach other processes or the keyring: ptrace, process_vm_*, *_key, keyctl.
    "x86_64": (
        0xC000003E,
        (56, 57, 58, 435, 272, 319, 29, 68, 64, 425, 101, 310, 311, 248, 249, 250),
    ),
    "aarch64": (0xC00000B7, (220, 435, 97, 279, 194, 186, 190, 425, 117, 270, 271, 217, 218, 219)),
}
_OTHER_ABI = 0x40000000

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
            raise UserError(f"{error} {_INSTALL} It needs user namespaces.") from None

    @read_only
    def python(self, code: str) -> str:
        """Run Python and show what it prints."""
        ran = self.run(code)
        parts = [ran.output.lstrip("\n").rstrip(), ran.stderr, ran.error]
        return "\n".join(filter(None, parts)) or "It printed nothing."

    def run(self, code: str, more_output: int = 0) -> Ran:
        """As at a prompt, the value of a last expression is printed, unless it prints itself."""
        limits = map(str, (self.memory_mb * 2**20, _SCRATCH_BYTES, 64, 0))
        program = [interpreter(), "-I", "-S", "-B", "-u", "-X", "utf8", "-c", _RUNNER, *limits]
        with ExitStack() as stack, in_turn(_cores):
            files = (stack.enter_context(TemporaryFile()) for _ in range(4))
            stdout, stderr, rules, started = files
            rules.write(_system_call_filter())
            rules.seek(0)
            command = [*_confined(), "--seccomp", str(rules.fileno()), *program]
            with subprocess.Popen(
                [*command, str(started.fileno())],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[rules.fileno(), started.fileno()],
                env={},
            ) as process:
                status = _status(process, code.encode(errors="replace"), self.seconds)
            if status is None:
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


def _status(process: subprocess.Popen[bytes], code: bytes, seconds: float) -> int | None:
    """None if it is late. `subprocess`'s own time-out polls, which doubles a short run's time."""
    waiter = threading.Thread(target=process.communicate, args=[code], daemon=True)
    deadline = time.monotonic() + seconds
    try:
        waiter.start()
        while waiter.is_alive() and (left := deadline - time.monotonic()) > 0:
            waiter.join(min(left, 0.05))  # an abandoned call can be ended only between these
        return process.returncode
    finally:
        process.kill()
        waiter.join()


@cache
def _confined() -> list[str]:
    """The bubblewrap command, up to, but without, the filter and the program."""
    if not (bwrap := shutil.which("bwrap")) or platform.machine() not in _SYSTEM_CALLS:
        raise UserError(f"Code that a model wrote runs only in a sandbox. {_INSTALL}")
    library = Path(sysconfig.get_path("stdlib")).resolve()
    programs = [interpreter(), *map(str, library.glob("lib-dynload/*.so"))]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    files = {interpreter(), str(library), *re.findall(r"(/\S+) \(0x", linked)}
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv"]
    command += ["--cap-drop", "ALL", "--hostname", "sandbox"]
    command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for file in sorted(files):
        command += ["--ro-bind", file, file]
    if (packages := library / "site-packages").is_dir():
        command += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    folders = ":".join(sorted({str(Path(file).parent) for file in files if ".so" in file}))
    return [*command, "--setenv", "LD_LIBRARY_PATH", folders, "--remount-ro", "/"]


def _system_call_filter() -> bytes:
    """A seccomp program. A limit on processes would not hold for root, and this does."""
    architecture, refused = _SYSTEM_CALLS[platform.machine()]
    load, equals, at_least, result = 0x20, 0x15, 0x35, 0x06
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EPERM
    program = [(load, 0, 0, 4), (equals, 1, 0, architecture), (result, 0, 0, refuse)]
    program += [(load, 0, 0, 0), (at_least, 0, 1, _OTHER_ABI), (result, 0, 0, refuse)]
    for number in refused:
        program += [(equals, 0, 1, number), (result, 0, 0, refuse)]
    return b"".join(struct.pack("HBBI", *line) for line in [*program, (result, 0, 0, allow)])
