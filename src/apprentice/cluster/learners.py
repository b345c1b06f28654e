"""Learners as Ray actors, that the loop calls as it would one `Student`."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayError

from apprentice.cluster.sharding import ShardedModel
from apprentice.cluster.shipping import DEATHS, Shipped, cause_of, share_cores
from apprentice.engine.weights.loading import choose_device
from apprentice.episode import Episode
from apprentice.errors import WorkerLost, first_line

_PATIENCE = timedelta(hours=1)
"""Of a rank for the others, which may be loading a large model or joining a checkpoint."""
_SECONDS_TO_HEAR_OF_A_DEATH = 3


class _Rank:
    def listen(self) -> tuple[str, int]:
        """On the node's address alone. Left to itself, the store would listen on all."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return host, self._listener.getsockname()[1]

    def start(self, shipped: Shipped, address: tuple[str, int], rank: int, size: int) -> None:
        share_cores(size)
        with shipped.opened() as player:
            device = choose_device(player.recipe.device)
            if size > 1:
                socket_given = None if rank else self._listener.detach()
                store = dist.TCPStore(
                    *address, size, not rank, _PATIENCE, master_listen_fd=socket_given
                )
                backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
                if device.type == "cuda":
                    torch.cuda.set_device(device := torch.device("cuda", 0))  # the one it can see
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE
                )
            sharded = partial(ShardedModel, device) if size > 1 else None
            self._student = shipped.build.student(player, sharded)

    def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._student, method)(*arguments)
        if self._student.model.team.rank:
            return None
        return (result, arguments[0]) if method == "update" else result


class Learners:
    def __init__(self, shipped: Shipped, places: Sequence[dict[str, Any]]):
        self._shipped, self._places = shipped, places
        self._start()

    def _start(self) -> None:
        rank_class: Any = ray.remote(_Rank)
        self._ranks = [rank_class.options(**place).remote() for place in self._places]
        self._failure: BaseException | None = None
        address = self._ranks[0].listen.remote()
        self._starting = [
            rank.start.remote(self._shipped, address, number, len(self._ranks))
            for number, rank in enumerate(self._ranks)
        ]

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def update(self, episodes: list[Episode], done: int) -> dict[str, Any]:
        metrics, credited = self._call("update", ray.put(episodes), done)
        for episode, other in zip(episodes, credited, strict=True):
            vars(episode).update(vars(other))
        return dict(metrics)

    def close(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._failure:  # ranks may be stuck, so not even a save is tried
            raise self._failure
        starting, self._starting = self._starting, []
        self._wait_for(starting)
        calls = [rank.call.remote(method, *arguments) for rank in self._ranks]
        self._wait_for(calls)
        return ray.get(calls[0])

    def _wait_for(self, calls: list[Any]) -> None:
        """The first failure ends the wait, since the other ranks may wait for that one for ever."""
        pending = calls
        try:
            while pending:
                done, pending = ray.wait(pending)
                ray.get(done)
        except RayError as error:
            # A survivor's broken connection may be heard of before the death that caused it.
            ended, _ = ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_HEAR_OF_A_DEATH)
            for call in ended:
                try:
                    ray.get(call)
                except DEATHS as death:
                    self.close()
                    self._start()
                    raise WorkerLost(f"A learner died: {first_line(death)}") from None
                except RayError:
                    continue
            self._failure = cause_of(error)
            raise self._failure from None
