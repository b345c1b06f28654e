"""The bubblewrap command that leaves a Python interpreter with nothing but itself."""

import errno
import platform
import re
import shutil
import struct
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

from apprentice.errors import UserError
from apprentice.tools.compat import interpreter

INSTALL = "Install bubblewrap 0.8 or later, on Linux: `apt install bubblewrap`."
SCRATCH_BYTES = 16 * 2**20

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


@cache
def confined() -> list[str]:
    """Up to, but without, the filter and the program."""
    if not (bwrap := shutil.which("bwrap")) or platform.machine() not in _SYSTEM_CALLS:
        raise UserError(f"Code that a model wrote runs only in a sandbox. {INSTALL}")
    library = Path(sysconfig.get_path("stdlib")).resolve()
    programs = [interpreter(), *map(str, library.glob("lib-dynload/*.so"))]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    files = {interpreter(), str(library), *re.findall(r"(/\S+) \(0x", linked)}
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv"]
    command += ["--cap-drop", "ALL", "--hostname", "sandbox"]
    command += ["--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for file in sorted(files):
        command += ["--ro-bind", file, file]
    if (packages := library / "site-packages").is_dir():
        command += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    folders = ":".join(sorted({str(Path(file).parent) for file in files if ".so" in file}))
    return [*command, "--setenv", "LD_LIBRARY_PATH", folders, "--remount-ro", "/"]


def system_call_filter() -> bytes:
    """A seccomp program. A limit on processes would not hold for root, and this does."""
    architecture, refused = _SYSTEM_CALLS[platform.machine()]
    load, equals, at_least, result = 0x20, 0x15, 0x35, 0x06
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EPERM
    program = [(load, 0, 0, 4), (equals, 1, 0, architecture), (result, 0, 0, refuse)]
    program += [(load, 0, 0, 0), (at_least, 0, 1, _OTHER_ABI), (result, 0, 0, refuse)]
    for number in refused:
        program += [(equals, 0, 1, number), (result, 0, 0, refuse)]
    return b"".join(struct.pack("HBBI", *line) for line in [*program, (result, 0, 0, allow)])
