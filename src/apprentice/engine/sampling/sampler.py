"""Continuous batching: every forward pass serves whichever episodes are waiting."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from apprentice.engine.attention.varlen import VarlenPlan
from apprentice.engine.model import Model
from apprentice.engine.sampling.drafts import Drafter
from apprentice.engine.sampling.graphs import GraphedPools
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.pools import Pools
from apprentice.engine.sampling.request import Request, next_tokens, nucleus
from apprentice.engine.sampling.runners import RowRunner, Runner, TreeRunner
from apprentice.episode import Step

BRIEF_PATIENCE = 0.002
_PATIENCE = {"cpu": 0.05}
"""Seconds to wait for quick tools, so that batches are full, and on a CPU the same in every run."""
_FORCED_AT_ONCE = 32
"""Of one request in one pass. Each of them takes a row as wide as the vocabulary."""


@dataclass(eq=False)
class Sampler:
    """`submit` may be called from any thread. `serve` does the work, on the learner's thread."""

    model: Model
    stop_ids: Collection[int]
    capacity: int
    """The cache's size in tokens."""
    batch_tokens: int
    """Bounds a pass's prefill."""
    speculates: bool = False

    def __post_init__(self) -> None:
        self.speculates &= self.model.shares_prefixes
        self.tokens_computed = 0
        self.graphs: GraphedPools | None = None
        self.patience = _PATIENCE.get(self.model.device.type, BRIEF_PATIENCE)
        self.version = 0
        self._update: tuple[Mapping[str, torch.Tensor], int, Future[None]] | None = None
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._waiting: list[Request] = []
        self._active: list[Request] = []
        self._callers = 0

    def submit(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        role: str = "agent",
        forced: Sequence[int] = (),
    ) -> Future[Step]:
        """Cancelling the future frees the request's place."""
        if not 0 < len(prompt_ids) <= self.capacity - params.max_tokens:
            raise ValueError(f"a prompt of {len(prompt_ids)} tokens does not fit the cache")
        request = Request(Step(prompt_ids, [], role=role), params, forced)
        with self._changed:
            self._arrived.append(request)
            self._changed.notify()
        return request.result

    def score(self, steps: Sequence[Step], temperature: float = 1.0) -> list[Future[Step]]:
        """The steps again, with the log-probs of their actions."""
        with self._changed:  # so that they go into one batch
            asked = ((s, SamplingParams(len(s.action_ids), temperature)) for s in steps)
            return [self.submit(s.prompt_ids, params, s.role, s.action_ids) for s, params in asked]

    def grow(self, capacity: int) -> None:
        """Take a larger cache, once the replies under way have finished."""
        with self._changed:
            if capacity > self.capacity:
                self.capacity = capacity
                self.adopt(self.model.weights(), self.version)

    def expect(self, more_callers: int) -> None:
        """Count the callers that are about to submit, or with a negative number, that are done."""
        with self._changed:
            self._callers += more_callers
            self._changed.notify()

    def adopt(self, weights: Mapping[str, torch.Tensor], version: int) -> Future[None]:
        """Change weights while serving. Replies under way finish first, so each has one version."""
        with self._changed:
            self._update = (weights, version, done := Future[None]())
            self._changed.notify()
        return done

    def serve(self, until: Future[Any], earlier: Iterable[list[int]] = ()) -> None:
        """Answer requests until a future is done. `earlier` replies help to guess the new ones."""
        until.add_done_callback(lambda _: self.expect(0))
        drafter = Drafter(self.stop_ids, earlier) if self.speculates else None
        try:
            while not until.done():
                self._serve_these_weights(until, drafter)
                if self._update:
                    (weights, self.version, done), self._update = self._update, None
                    self.model.load_weights(weights)
                    done.set_result(None)
            # Not after an interrupt: episodes are then cancelled whole, and cancelling them
            # twice would cut their clean-up short.
            for request in (*self._arrived, *self._waiting, *self._active):
                request.result.cancel()
        finally:
            self._arrived, self._waiting, self._active = [], [], []

    def _serve_these_weights(self, until: Future[Any], drafter: Drafter | None) -> None:
        """The cache lives only within this call, so it cannot outlive its weights."""
        runner, replies_are_out = self._new_runner(), True
        with torch.inference_mode(), self.model.prepared(is_sampling=True):
            while not until.done() and (self._active or not self._update):
                self._collect(until, patient=replies_are_out)
                if not self._update:
                    self._admit(runner)
                replies_are_out = self._step(runner, drafter) if self._active else True

    def _new_runner(self) -> Runner:
        if not self.model.shares_prefixes:
            return RowRunner(self.model, self.capacity)
        if self.model.plan is VarlenPlan and not (self.graphs and self.graphs.size > self.capacity):
            self.graphs = GraphedPools(self.model, self.capacity)
        pools = self.graphs or Pools(self.model, self.capacity)
        return TreeRunner(pools, self.capacity, self.batch_tokens)

    def _collect(self, until: Future[Any], patient: bool) -> None:
        with self._changed:
            busy = len(self._waiting) + len(self._active)
            self._changed.wait_for(lambda: busy or self._arrived or self._update or until.done())
            while patient and busy + len(self._arrived) < self._callers:
                patient = self._changed.wait(self.patience)
            # Sorted, so that the order of arrival has no effect and equal prompts go in together.
            self._waiting += sorted(self._arrived, key=lambda r: (r.step.prompt_ids, r.params.seed))
            self._arrived = []

    def _admit(self, runner: Runner) -> None:
        self._waiting = [request for request in self._waiting if not request.result.cancelled()]
        admitted = prefill = 0
        for request in self._waiting:
            if prefill >= self.batch_tokens or (tokens := runner.admit(request)) is None:
                break
            request.step.version = self.version
            admitted, prefill = admitted + 1, prefill + tokens
        self._active += self._waiting[:admitted]
        del self._waiting[:admitted]

    def _step(self, runner: Runner, drafter: Drafter | None) -> bool:
        """Add at least one token to every active request. Returns whether any finished."""
        contexts = ((*r.step.prompt_ids[-32:], *r.step.action_ids) for r in self._active)
        rivals = len(set(contexts)) if drafter else 0
        for request in self._active:
            if request.forced and self.model.shares_prefixes:
                ahead = request.forced[len(request.step.action_ids) : -1]
                request.draft = list(ahead[:_FORCED_AT_ONCE])
            elif drafter:
                request.draft = drafter.draft(request, rivals)
        before = runner.tokens_computed
        hidden, rows = runner.advance(self._active)
        self.tokens_computed += runner.tokens_computed - before
        alike: defaultdict[tuple[float, ...], dict[Request, list[int]]] = defaultdict(dict)
        for request, own in zip(self._active, rows, strict=True):
            params = request.params
            alike[params.temperature, params.top_p, bool(request.forced)][request] = own
        for (temperature, top_p, _), chosen in alike.items():
            used = sorted({row for own in chosen.values() for row in own})
            logprobs = self.model.logprobs(hidden[used], temperature or 1.0)
            places = {row: place for place, row in enumerate(used)}
            renumbered = {request: [places[row] for row in own] for request, own in chosen.items()}
            self._add_tokens(nucleus(logprobs, top_p) if top_p < 1 else logprobs, renumbered)
        batch, self._active = self._active, []
        for request in batch:
            if request.tokens_left and not (request.is_complete or request.result.cancelled()):
                self._active.append(request)
                continue
            runner.release(request)
            if drafter:
                drafter.finish(request)
            request.step.cut_off = not request.is_complete
            with suppress(InvalidStateError):  # cancelled
                request.result.set_result(request.step)
        return len(self._active) < len(batch)

    def _add_tokens(self, logprobs: torch.Tensor, rows: dict[Request, list[int]]) -> None:
        """A request goes on to its next row for as long as it draws what was guessed."""
        requests, depth = list(rows), 0
        while requests:
            own, index = np.unique([rows[r][depth] for r in requests], return_inverse=True)
            table = logprobs if len(own) == len(logprobs) else logprobs[torch.from_numpy(own)]
            places = torch.from_numpy(index).to(logprobs.device)
            tokens = next_tokens(table, places, requests)
            chosen = table[places, tokens].tolist()
            for request, token, logprob in zip(requests, tokens.tolist(), chosen, strict=True):
                request.step.action_ids.append(token)
                request.step.logprobs.append(logprob)
                stops, watch = token in self.stop_ids and not request.forced, request.params.watch
                request.is_complete = stops or bool(watch and watch(request.step.action_ids))
            going = (r for r in requests if not r.is_complete)
            requests = [r for r in going if r.draft[depth : depth + 1] == r.step.action_ids[-1:]]
            depth += 1
