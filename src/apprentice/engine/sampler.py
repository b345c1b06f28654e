"""Continuous batching: every forward pass serves whichever episodes are waiting."""

from __future__ import annotations

import threading
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import torch

from apprentice.engine.graphs import GraphedPools
from apprentice.engine.model import Model
from apprentice.engine.patching import merged_for_sampling
from apprentice.engine.pools import Pools
from apprentice.engine.request import Request, draw
from apprentice.engine.runners import RowRunner, Runner, TreeRunner
from apprentice.engine.varlen_attention import VarlenPlan
from apprentice.episode import Step

_PATIENCE = {"cpu": 0.05}
"""Seconds to wait for quick tools, so that batches are full, and on a CPU the same in every run."""


class Sampler:
    """`submit` may be called from any thread. `serve` does the work, on the learner's thread."""

    def __init__(self, model: Model, stop_ids: Collection[int], capacity: int, batch_tokens: int):
        """`capacity` is the cache's size in tokens; `batch_tokens` bounds a pass's prefill."""
        self.model = model
        self.stop_ids = stop_ids
        self.capacity = capacity
        self.batch_tokens = batch_tokens
        self.tokens_computed = 0
        self.graphs = GraphedPools(model, capacity) if model.plan is VarlenPlan else None
        self._patience = _PATIENCE.get(model.device.type, 0.002)
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._waiting: list[Request] = []
        self._active: list[Request] = []
        self._callers = 0

    def submit(
        self, prompt_ids: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Future[Step]:
        """Cancelling the future frees the request's place."""
        if not 0 < len(prompt_ids) <= self.capacity - max_tokens:
            raise ValueError(f"a prompt of {len(prompt_ids)} tokens does not fit the cache")
        request = Request(Step(prompt_ids, []), max_tokens, temperature, seed)
        with self._changed:
            self._arrived.append(request)
            self._changed.notify()
        return request.result

    def expect(self, more_callers: int) -> None:
        """Count the callers that are about to submit, or with a negative number, that are done."""
        with self._changed:
            self._callers += more_callers
            self._changed.notify()

    def serve(self, until: Future[Any]) -> None:
        """Answer requests until a future is done.

        The cache lives only within this call, so it can never outlive the weights that filled it.
        """
        until.add_done_callback(lambda _: self.expect(0))
        runner = self._new_runner()
        replies_are_out = True
        try:
            with merged_for_sampling(self.model), torch.inference_mode():
                while not until.done():
                    self._collect(until, patient=replies_are_out)
                    self._admit(runner)
                    replies_are_out = self._step(runner) if self._active else True
            # Not after an interrupt: episodes are then cancelled whole, and cancelling them
            # twice would cut their clean-up short.
            for request in (*self._arrived, *self._waiting, *self._active):
                request.result.cancel()
        finally:
            self.tokens_computed += runner.tokens_computed
            self._arrived, self._waiting, self._active = [], [], []

    def _new_runner(self) -> Runner:
        if not self.model.shares_prefixes:
            return RowRunner(self.model, self.capacity)
        return TreeRunner(self.graphs or Pools(self.model, self.capacity), self.capacity)

    def _collect(self, until: Future[Any], patient: bool) -> None:
        with self._changed:
            busy = len(self._waiting) + len(self._active)
            self._changed.wait_for(lambda: busy or self._arrived or until.done())
            while patient and busy + len(self._arrived) < self._callers:
                patient = self._changed.wait(self._patience)
            # Sorted, so that the order of arrival has no effect and equal prompts go in together.
            self._waiting += sorted(self._arrived, key=lambda r: (r.step.prompt_ids, r.seed))
            self._arrived = []

    def _admit(self, runner: Runner) -> None:
        admitted = prefill = 0
        for request in self._waiting:
            if prefill >= self.batch_tokens or (tokens := runner.admit(request)) is None:
                break
            admitted, prefill = admitted + 1, prefill + tokens
        self._active += self._waiting[:admitted]
        del self._waiting[:admitted]

    def _step(self, runner: Runner) -> bool:
        """Add a token to every active request. Returns whether any finished."""
        hidden, rows = runner.advance(self._active)
        for temperature in {request.temperature for request in self._active}:
            chosen = [i for i, r in enumerate(self._active) if r.temperature == temperature]
            self._add_tokens(hidden, [rows[i] for i in chosen], [self._active[i] for i in chosen])
        finished = {request for request in self._active if self._is_finished(request)}
        for request in self._active:
            if request in finished:
                runner.release(request)
                request.step.cut_off = request.step.action_ids[-1] not in self.stop_ids
                with suppress(InvalidStateError):  # cancelled
                    request.result.set_result(request.step)
        self._active = [request for request in self._active if request not in finished]
        return bool(finished)

    def _add_tokens(self, hidden: torch.Tensor, rows: list[int], requests: list[Request]) -> None:
        temperature = requests[0].temperature
        logprobs = self.model.logprobs(hidden, temperature or 1.0)
        index = torch.tensor(rows, device=logprobs.device)
        tokens = draw(logprobs, index, requests) if temperature else logprobs.argmax(-1)[index]
        chosen = logprobs[index, tokens].tolist()
        for request, token, logprob in zip(requests, tokens.tolist(), chosen, strict=True):
            request.step.action_ids.append(token)
            request.step.logprobs.append(logprob)

    def _is_finished(self, request: Request) -> bool:
        stopped = request.step.action_ids[-1] in self.stop_ids
        return stopped or not request.tokens_left or request.result.cancelled()
