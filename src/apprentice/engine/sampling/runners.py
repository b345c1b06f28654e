"""The forward passes behind sampling: on the prefix tree, or as rows where a model needs that."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from apprentice.engine.model import Model
from apprentice.engine.sampling.cache import PrefixCache
from apprentice.engine.sampling.pools import Pools
from apprentice.engine.sampling.request import Request
from apprentice.engine.tree import Branch


class Runner(Protocol):
    tokens_computed: int

    def admit(self, request: Request) -> int | None:
        """Reserve room for a whole reply. Returns the tokens to prefill, or None if it is full."""

    def advance(self, requests: Sequence[Request]) -> tuple[Tensor, list[list[int]]]:
        """Hidden states, and each request's rows: for its next token, and after each guess."""

    def release(self, request: Request) -> None: ...


class TreeRunner:
    def __init__(self, pools: Pools, capacity: int, batch_tokens: int):
        self.pools, self.batch_tokens = pools, batch_tokens
        self.cache = PrefixCache(capacity)
        self.tokens_computed = 0
        self._paths: dict[Request, array[int]] = {}  # unlike a list, it copies in one move
        self._pending: list[Branch] = []

    def admit(self, request: Request) -> int | None:
        promised = sum(other.tokens_left + 1 for other in self._paths)
        prompt = self._marked(request, request.step.prompt_ids)
        room = self.cache.capacity - promised - request.params.max_tokens
        if not (held := self.cache.hold(prompt, room)):
            return None
        self._paths[request], new = held
        self._queue(request, prompt, new)
        return new

    def advance(self, requests: Sequence[Request]) -> tuple[Tensor, list[list[int]]]:
        for request in requests:
            path, step = self._paths[request], request.step
            if step.action_ids:  # wrong guesses go, and the token that was drawn instead comes
                kept = len(step.prompt_ids) + len(step.action_ids) - 1
                self.cache.release(path[kept:])
                del path[kept:]
            tokens = self._marked(request, step.action_ids[-1:] + request.draft)
            self._queue(request, tokens, self.cache.extend(path, tokens))
        for branches in self._passes():
            # Paths with a common start become neighbours, which attention then groups.
            self.pools.compute(sorted(branches, key=lambda branch: branch.path.tobytes()))
            self.tokens_computed += sum(len(branch.tokens) for branch in branches)
        self._pending = []
        tips = [self._paths[request][-1 - len(request.draft) :] for request in requests]
        slots = sorted({slot for tip in tips for slot in tip})
        rows = {slot: row for row, slot in enumerate(slots)}
        return self.pools.hidden(np.array(slots)), [[rows[slot] for slot in tip] for tip in tips]

    def release(self, request: Request) -> None:
        self.cache.release(self._paths.pop(request))

    def _passes(self) -> list[list[Branch]]:
        """The pending branches, ancestors first. Only a long prompt takes more than one pass."""
        passes: list[list[Branch]] = []
        room = 0
        for branch in (part for own in self._pending for part in own.cut(self.batch_tokens)):
            if len(branch.tokens) > room:
                passes.append([])
                room = 2 * self.batch_tokens
            passes[-1].append(branch)
            room -= len(branch.tokens)
        return passes

    def _marked(self, request: Request, tokens: list[int]) -> list[int]:
        return self.pools.model.roles.marked(request.step.role, tokens)

    def _queue(self, request: Request, tokens: list[int], new: int) -> None:
        if new:
            self._pending.append(Branch(np.array(self._paths[request]), tokens[-new:]))


@dataclass
class _Cohort:
    """Requests that began together with prompts of one length, so that they need no padding."""

    requests: list[Request]
    cache: Any = None


class RowRunner:
    """One row a request, on the model's own cache."""

    def __init__(self, model: Model, capacity: int):
        self.model = model
        self.capacity = capacity
        self.tokens_computed = 0
        self._cohorts: list[_Cohort] = []
        self._new: defaultdict[int, list[Request]] = defaultdict(list)
        self._live: set[Request] = set()

    def admit(self, request: Request) -> int | None:
        groups = [*(cohort.requests for cohort in self._cohorts), *self._new.values(), [request]]
        rows = (len(r.step.prompt_ids) + r.params.max_tokens for group in groups for r in group)
        if sum(rows) > self.capacity:
            return None
        self._new[len(request.step.prompt_ids)].append(request)
        self._live.add(request)
        return len(request.step.prompt_ids)

    def advance(self, requests: Sequence[Request]) -> tuple[Tensor, list[list[int]]]:
        self._cohorts += map(_Cohort, self._new.values())
        self._new.clear()
        hidden = torch.cat([self._forward(cohort) for cohort in self._cohorts])
        members = (request for cohort in self._cohorts for request in cohort.requests)
        rows = {request: row for row, request in enumerate(members)}
        return hidden, [[rows[request]] for request in requests]

    def release(self, request: Request) -> None:
        # A finished row rides along until its cohort ends: not every cache can drop one.
        self._live.remove(request)
        self._cohorts = [c for c in self._cohorts if self._live.intersection(c.requests)]

    def _forward(self, cohort: _Cohort) -> Tensor:
        steps = (request.step for request in cohort.requests)
        ids = [self.model.roles.marked(s.role, s.action_ids[-1:] or s.prompt_ids) for s in steps]
        inputs, rows = torch.tensor(ids, device=self.model.device), slice(None)
        if all(r.params.max_tokens == 1 for r in cohort.requests):  # as for a judge's options
            inputs, rows = inputs.unique(dim=0, return_inverse=True)
        with self.model.autocast():
            output = self.model.decoder(input_ids=inputs, cache=cohort.cache, use_cache=True)
        cohort.cache = output.cache
        self.tokens_computed += inputs.numel()
        hidden: Tensor = output.last_hidden_state[rows, -1]
        return hidden
