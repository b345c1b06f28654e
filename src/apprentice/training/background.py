"""Rollouts that go on while the learner works, on a copy of the weights."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from torch import Tensor

from apprentice.engine.sampling.sampler import BRIEF_PATIENCE
from apprentice.episode import Episode
from apprentice.training.rollouts import Job, Rollouts


class BackgroundRollouts(Rollouts):
    def __init__(self, rollouts: Rollouts):
        super().__init__(rollouts, rollouts.sampler, rollouts.max_prompt_tokens)
        if self.recipe.max_staleness:  # some episode is then always busy with a tool
            self.sampler.patience = BRIEF_PATIENCE
        self._stop: Future[None] = Future()
        self._served: Future[None] = Future()
        self._served.set_running_or_notify_cancel()
        self._ended = asyncio.wrap_future(self._served, loop=self.agents.loop)
        threading.Thread(target=self._serve, daemon=True).start()

    def adopt(self, weights: Mapping[str, Tensor], version: int) -> None:
        adopted = self.sampler.adopt(weights, version)
        wait({adopted, self._served}, return_when=FIRST_COMPLETED)
        (adopted if adopted.done() else self._served).result()

    async def play(self, job: Job, on_episode: Callable[[], None] = lambda: None) -> list[Episode]:
        work: asyncio.Future[Any] = asyncio.ensure_future(super().play(job, on_episode))
        try:
            await asyncio.wait([work, self._ended], return_when=FIRST_COMPLETED)
            if not work.done():
                self._ended.result()  # the sampler's failure, such as a full card
            return list(await work)
        finally:
            work.cancel()

    def meanwhile(self, until: Future[Any], earlier: Sequence[Episode] = ()) -> None:
        """Nothing, since the sampler has a thread."""

    def close(self) -> None:
        self._stop.set_result(None)
        wait([self._served])

    def _serve(self) -> None:
        try:
            self.sampler.serve(self._stop)
            self._served.set_result(None)
        except BaseException as error:
            self._served.set_exception(error)
