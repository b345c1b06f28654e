"""Small forward passes as CUDA graphs. Run from Python, they would mostly wait for launches."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from apprentice.engine.attention.varlen import Sequences, keys_at_once, layout
from apprentice.engine.model import Model
from apprentice.engine.sampling.pools import Pools, new_slots
from apprentice.engine.tree import Branch, tokens_and_depths
from apprentice.errors import first_line

log = logging.getLogger(__name__)

_TOKENS = (16, 64, 128, 256, 512)


class _Shape(NamedTuple):
    tokens: int
    keys: int
    longest_query: int

    @property
    def sizes(self) -> list[int]:
        """Of the tokens, depths, slots, query starts, key starts and nodes."""
        return [self.tokens] * 3 + [self.tokens + 1] * 2 + [self.keys]


class GraphedPools(Pools):
    """A graph reads its inputs from fixed places, so passes are padded to a few shapes.

    Weights change in place, so the graphs serve a whole run.
    """

    def __init__(self, model: Model, size: int):
        super().__init__(model, size + 1)
        self._padding = Branch(np.array([size]), [0])  # its slot is nobody's
        self._graphs: dict[_Shape, tuple[Tensor, Callable[[], None]]] = {}
        self._memory: Any = None
        self._stream: Any = None
        self._keys = [keys_at_once(model.device) >> halvings for halvings in (5, 3, 2, 1, 0)]
        self.can_capture = not _may_wait_for_the_gpu(model.config)

    def compute(self, branches: Sequence[Branch]) -> None:
        count = sum(len(branch.tokens) for branch in branches)
        tokens = next((size for size in _TOKENS if size >= count), 0)
        padded = [*branches, *[self._padding] * (tokens - count)]
        needed = sum(len(branch.path) for branch in padded)
        keys = next((size for size in self._keys if size >= needed), 0)
        if not (tokens and keys and self.can_capture):
            return super().compute(branches)
        shape = _Shape(tokens, keys, 1 if count == len(branches) else tokens)
        arrays = [*tokens_and_depths(padded), new_slots(padded), *layout(padded)]
        # Repeating the last start adds empty sequences, and no sequence reaches a repeated node.
        parts = zip(arrays, shape.sizes, strict=True)
        filled = [np.pad(array, (0, size - len(array)), "edge") for array, size in parts]
        inputs = torch.from_numpy(np.concatenate(filled, dtype=np.int32))
        if shape in self._graphs:
            place, replay = self._graphs[shape]
            place.copy_(inputs)
            return replay()
        place = inputs.to(self.model.device)
        self._run(shape, place)  # capturing runs nothing, and must not be a kernel's first use
        try:
            self._graphs[shape] = place, self._capture(partial(self._run, shape, place))
        except RuntimeError as error:
            log.warning("Sampling without CUDA graphs, which is slower: %s", first_line(error))
            self.can_capture = False

    def _run(self, shape: _Shape, inputs: Tensor) -> None:
        tokens, depths, slots, query_starts, key_starts, nodes = inputs.split(shape.sizes)
        plan = Sequences(query_starts, key_starts, nodes, shape.longest_query, shape.keys)
        slots = slots.long()
        hidden = self.model.on_tree(tokens.long(), depths.long(), plan, partial(self._store, slots))
        self._write("hidden", slots, hidden)

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        device, graph = self.model.device, torch.cuda.CUDAGraph()
        # Results go to the pools, so graphs can share their working memory in any order.
        self._memory = self._memory or torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream(device)
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream(device)),  # restored if the capture fails
            # Tools may be using the GPU from other threads.
            torch.cuda.graph(graph, self._memory, self._stream, "thread_local"),
        ):
            run()
        return graph.replay


def _may_wait_for_the_gpu(config: Any) -> bool:
    """Such a model would fail in mid-capture, which older PyTorch does not fully clean up after."""
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    has_experts = any(getattr(config, name, None) for name in counts)
    return has_experts or "dynamic" in str(getattr(config, "rope_parameters", ""))
