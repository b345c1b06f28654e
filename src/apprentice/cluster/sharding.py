"""A model whose weights are spread over the ranks by FSDP2.

The rest of the engine sees a rank's shards as plain tensors, so the optimiser, the critic and the
reference are the same code as in one process.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from apprentice.engine.model import Model
from apprentice.engine.team import Team


class Ranks(Team):
    def __init__(self, sharded: Mapping[str, Any]):
        """`sharded` has the DTensor of each trainable weight."""
        self.rank, self.size, self._sharded = dist.get_rank(), dist.get_world_size(), sharded

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def add_up(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def whole(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = {}
        for name, tensor in self._distributed(parts).items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if not self.rank:
                result[name] = whole.cpu()
        return result

    def write(self, file: Path, parts: Mapping[str, Tensor]) -> None:
        """Each rank writes its shards, which are then joined. The default writer would pickle."""
        if not parts:  # an optimiser that has made no step
            return None if self.rank else super().write(file, parts)
        folder = file.with_suffix("")
        writer = dcp.HuggingFaceStorageWriter(
            str(folder), save_distributed=True, enable_consolidation=True
        )
        # Joining leaves a tensor with no dimension at zero, without a word.
        parts = {name: torch.atleast_1d(part) for name, part in parts.items()}
        try:
            dcp.save(self._distributed(parts), storage_writer=writer)
        except dcp.CheckpointException as error:
            raise OSError(str(next(iter(error.failures.values()))[0])) from None
        if not self.rank:
            (joined,) = folder.glob("*.safetensors")
            joined.replace(file)
            shutil.rmtree(folder)

    def read(self, file: Path) -> dict[str, Tensor]:
        parts = {}
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                parts[name] = whole = stored.get_tensor(name)
                if self._like(name) is not None:
                    rows = -(-len(whole) // self.size)
                    parts[name] = whole[self.rank * rows : (self.rank + 1) * rows].clone()
        return parts

    def _like(self, name: str) -> Any:
        """The weight that a tensor is sharded like. Step counts and the value head are not."""
        return None if name.endswith("/step") else self._sharded.get(name.partition("/")[0])

    def _distributed(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = dict(parts)
        for name, part in parts.items():
            if (like := self._like(name)) is not None:
                layout = {"shape": like.shape, "stride": like.stride()}
                result[name] = DTensor.from_local(part, like.device_mesh, like.placements, **layout)
        return result


class ShardedModel(Model):
    """The embeddings and the head are whole for a tree's passes, and each layer only as it runs."""

    _is_whole = False

    def __init__(self, device: torch.device, *arguments: Any, **options: Any):
        super().__init__(*arguments, **options, device=device)

    def _place(self) -> None:
        network, decoder = self.network, self.decoder
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        for layer in self.layers():
            fully_shard(layer, mesh=mesh)
        fully_shard(network, mesh=mesh, reshard_after_forward=False)
        network.decode = lambda **inputs: decoder(**inputs)
        register_fsdp_forward_method(network, "decode")
        self.decoder = network.decode

    def _abandon_pass(self) -> None:
        self.network.reset_iter_state()  # FSDP2 was stopped in mid-pass

    def _trainable(self) -> dict[str, nn.Parameter]:
        self._reshard()
        self._sharded = cast(dict[str, Any], super()._trainable())
        self.team = Ranks(self._sharded)
        # They share the shards' memory.
        return {name: nn.Parameter(p.detach().to_local()) for name, p in self._sharded.items()}

    def finish_passes(self) -> None:
        self._reshard()
        for name, sharded in self._sharded.items():
            if sharded.grad is not None:
                own = self.trainable[name]
                # FSDP2 takes the mean over ranks. Our weights are already shares of the batch.
                total = sharded.grad.to_local().mul_(self.team.size)
                own.grad, sharded.grad = total if own.grad is None else own.grad + total, None

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """FSDP2 owns the parameters, so it is their values that change places."""
        self._exchange(weights)
        try:
            yield
        finally:
            self._exchange(weights)

    @torch.no_grad()
    def _exchange(self, weights: Mapping[str, Tensor]) -> None:
        for name, other in weights.items():
            own = self.trainable[name]
            value = own.clone()
            own.copy_(other)
            other.copy_(value)
            own.grad, other.grad = other.grad, own.grad

    def _reshard(self) -> None:
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
