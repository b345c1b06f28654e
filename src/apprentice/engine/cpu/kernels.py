"""Ways to multiply by a layer's weights, and which is fastest on this processor.

No rule predicts it. The same library is twice as fast as another on one processor and slower on
the next, and the order changes with the number of rows. So they are timed once, and that is cached.
"""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import TypeAdapter
from torch import Tensor

from apprentice.core.files import atomically
from apprentice.engine import compat

Product = Callable[[Tensor], Tensor]
"""Multiplies rows by the transpose of some weights."""

FEW_ROWS = {1: 1, 6: 4, 32: 16, 160: 64}
"""The most rows of each size of decoding pass, and how many it is timed with."""
_MANY_ROWS = 768
_SHAPES = ((1024, 640), (640, 640), (3072, 640), (640, 1536))
_COPIES = 16
"""Of those shapes, so that the weights come from memory and not from the processor's cache."""


def _plain(weight: Tensor) -> Product:
    return partial(F.linear, weight=weight)


def _weights_first(weight: Tensor) -> Product:
    return lambda rows: torch.mm(weight, rows.T).T.contiguous()


def for_each_thread(weight: Tensor) -> Tensor:
    """BLAS may leave a few rows to one thread, but spreads a batch of products over all."""
    return torch.unflatten(weight, 0, (math.gcd(len(weight), torch.get_num_threads()), -1))


def _by_thread(weight: Tensor) -> Product:
    parts, width = for_each_thread(weight), len(weight)
    count = len(parts)
    return lambda rows: parts.bmm(rows.T.expand(count, -1, -1)).view(width, -1).T.contiguous()


def _onednn(weight: Tensor) -> Product:
    return partial(compat.onednn_linear, weight=weight)


def _onednn_packed(weight: Tensor) -> Product:
    return _onednn(compat.packed_for_onednn(weight))


def _in_fp32(weight: Tensor) -> Product:
    """For bf16 on a processor that has no instructions for it."""

    def product(rows: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.linear(rows.float(), weight.float()).to(weight.dtype)

    return product


KERNELS: dict[str, Callable[[Tensor], Product]] = {
    "plain": _plain,
    "weights first": _weights_first,
    "by thread": _by_thread,
    "onednn": _onednn,
    "onednn packed": _onednn_packed,
    "in fp32": _in_fp32,
}
COPYING = "onednn packed"


@dataclass(frozen=True)
class Choice:
    """Names of kernels. They round differently, so a run must keep to its choice."""

    forward: str = "plain"
    backward: str = "plain"
    decoding: Sequence[Sequence[str]] = (("plain",),) * len(FEW_ROWS)
    """For each of `FEW_ROWS`, the fastest first."""

    def __post_init__(self) -> None:
        if unknown := {self.forward, self.backward}.union(*self.decoding) - KERNELS.keys():
            raise ValueError(f"no kernel is named {min(unknown)}")


_STORED = TypeAdapter(Choice)


def machine() -> str:
    """A digest of all that a choice depends on."""
    processor = sorted(torch.cpu.get_capabilities().items())
    facts = processor, torch.get_num_threads(), torch.__version__, list(KERNELS), _SHAPES
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@cache
def fastest(dtype: torch.dtype, machine: str) -> Choice:
    file = user_cache_path("apprentice") / "kernels" / f"{machine}-{dtype.itemsize * 8}.json"
    choice = None
    # Without a cache that can be written, each process measures for itself.
    with suppress(OSError), FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return _STORED.validate_json(file.read_bytes())
        choice = _measure(dtype)
        with atomically(file) as place:
            place.write_bytes(_STORED.dump_json(choice))
    return choice or _measure(dtype)


@torch.no_grad()
def _measure(dtype: torch.dtype) -> Choice:
    weights = [torch.full(shape, 0.01, dtype=dtype) for shape in _SHAPES * _COPIES]
    names = [name for name in KERNELS if is_usable(name, dtype)]
    prepared = {name: list(map(KERNELS[name], weights)) for name in names}

    def decode(name: str, rows: dict[int, Tensor]) -> None:
        for product, weight in zip(prepared[name], weights, strict=True):
            product(rows[weight.shape[1]])

    def learn(own: Sequence[Tensor], name: str, rows: dict[int, Tensor]) -> None:
        for weight in own:  # with many rows, preparing anew costs little and keeps no copy
            KERNELS[name](weight)(rows[weight.shape[1]])

    def ranked(run: Callable[[str, dict[int, Tensor]], None], count: int) -> list[str]:
        rows = {size: torch.ones(count, size, dtype=dtype) for shape in _SHAPES for size in shape}
        seconds = dict.fromkeys(names, math.inf)
        for attempt in range(4):  # in turns, so that a busy moment does not decide
            for name in names:
                if attempt < 2 or seconds[name] < 1.3 * min(seconds.values()):
                    started = time.perf_counter()
                    run(name, rows)
                    seconds[name] = min(seconds[name], time.perf_counter() - started)
        return sorted(names, key=seconds.__getitem__)

    layer = weights[: len(_SHAPES)]
    forward = ranked(partial(learn, layer), _MANY_ROWS)[0]
    backward = ranked(partial(learn, [weight.T for weight in layer]), _MANY_ROWS)[0]
    return Choice(forward, backward, [ranked(decode, count)[:2] for count in FEW_ROWS.values()])


def is_usable(name: str, dtype: torch.dtype) -> bool:
    if name == "in fp32":
        return dtype != torch.float32
    try:
        KERNELS[name](torch.ones(8, 8, dtype=dtype))(torch.ones(2, 8, dtype=dtype))
    except (AttributeError, RuntimeError):  # this build or this processor lacks it
        return False
    return True
