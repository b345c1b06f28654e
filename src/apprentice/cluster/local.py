"""A Ray cluster on this machine that nothing else can reach, and that contacts nothing."""

import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray

from apprentice.cluster.compat import keeping_to_this_machine
from apprentice.errors import UserError, first_line

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it once


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start one. One that the program has joined is kept."""
    if ray.is_initialized():
        yield
        return
    with patch.dict(os.environ, {"RAY_USAGE_STATS_ENABLED": "0"} | ({} if address else _private())):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            _join(address) if address else _start()
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without saving
            yield
        finally:
            ray.shutdown()


def _private() -> dict[str, str]:
    return {
        # Despite its name, this is the switch that keeps a node on loopback on any system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
    }


def _start() -> None:
    with keeping_to_this_machine():
        ray.init(
            address="local",
            include_dashboard=False,
            resources={"TPU": 0},  # finding one would ask Google's metadata service about it
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join Ray at {address}: {first_line(error)}") from None
