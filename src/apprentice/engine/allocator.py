"""Keep freed memory for the next tensor."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """By default glibc hands large blocks back, and the kernel then clears each page anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
