"""A model on this machine, sampled and scored in batches that share their prefixes."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from apprentice.agents.policy import Turn
from apprentice.chat.format import ChatFormat
from apprentice.engine.budgets import budgets_for, reuse_freed_memory
from apprentice.engine.model import Model
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.sampler import BRIEF_PATIENCE, Sampler
from apprentice.engine.weights import loading
from apprentice.episode import Step
from apprentice.models.backend import Backend
from apprentice.settings import Settings


def load_model(
    settings: Settings,
    chat: ChatFormat,
    sharded: Callable[..., Model] | None = None,
    is_frozen: bool = False,
) -> Model:
    """A `sharded` model moves its own parts to the device."""
    device = loading.choose_device(settings.device)
    dtype = loading.choose_dtype(settings.dtype, device)
    # Trainable weights stay in fp32, where small updates are not rounded away.
    stored_as = dtype if settings.lora_rank or is_frozen else torch.float32
    network = loading.load_network(settings.model, stored_as, device if settings.quantize else None)
    if is_frozen:
        network.requires_grad_(False)
    if device.type == "cpu":
        reuse_freed_memory()
    return (sharded or Model)(
        network if sharded else network.to(device),
        chat.template.tokenizer.get_vocab().values(),
        lora_rank=settings.lora_rank,
        dtype=dtype,
        seed=settings.seed,
        roles=settings.role_adapters,
    )


class LocalBackend(Backend):
    """It runs on the thread that calls `work`, and may share its weights with a learner."""

    def __init__(
        self, settings: Settings, chat: ChatFormat, model: Model, longest: int, copies: int = 0
    ):
        """No episode is over `longest` tokens. Training adds `copies` of the trainable weights."""
        cache_gb, batch_tokens = budgets_for(model, copies, settings.cache_gb)
        capacity = int(cache_gb * 2**30 // model.bytes_per_token)
        if not settings.cache_gb:  # no more than every episode could fill
            capacity = min(capacity, longest * settings.episodes_at_once)
        self.chat, self.model, self.context = chat, model, (capacity, f"cache_gb={cache_gb:g}")
        # On a GPU each accepted guess would wait for the device, and the gain is unmeasured.
        stops, on_cpu = chat.template.stop_ids, model.device.type == "cpu"
        batch_tokens = settings.batch_tokens or batch_tokens
        self.sampler = Sampler(model, stops, capacity, batch_tokens, speculates=on_cpu)
        if settings.max_staleness:  # some episode is then always busy with a tool
            self.sampler.patience = BRIEF_PATIENCE

    @property
    def tokens_computed(self) -> int:  # type: ignore[override]
        return self.sampler.tokens_computed

    async def sample(self, prompt: Turn, params: SamplingParams) -> Step:
        def watch(ids: list[int]) -> bool:
            return prompt.steering.stops(self.chat, ids) or bool(params.watch and params.watch(ids))

        ids, watched = prompt.prompt_ids + prompt.opening, replace(params, watch=watch)
        return await asyncio.wrap_future(self.sampler.submit(ids, watched, prompt.role))

    async def score(self, steps: Sequence[Step], temperature: float = 1.0) -> list[list[float]]:
        futures = self.sampler.score(steps, temperature)
        scored = await asyncio.gather(*map(asyncio.wrap_future, futures))
        return [step.logprobs for step in scored]

    def expect(self, more_callers: int) -> None:
        self.sampler.expect(more_callers)

    def work(self, until: Future[Any], earlier: Iterable[list[int]] = ()) -> None:
        self.sampler.serve(until, earlier)


class BackgroundBackend(LocalBackend):
    """It has a thread and weights of its own, and so goes on while a learner works."""

    def __init__(self, settings: Settings, chat: ChatFormat, model: Model, longest: int):
        super().__init__(settings, chat, model, longest)
        self._stop: Future[None] = Future()
        self._served: Future[None] = Future()
        self._served.set_running_or_notify_cancel()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def adopt(self, weights: Mapping[str, torch.Tensor], version: int) -> None:
        adopted = self.sampler.adopt(weights, version)
        wait({adopted, self._served}, return_when=FIRST_COMPLETED)
        (adopted if adopted.done() else self._served).result()

    def work(self, until: Future[Any], earlier: Iterable[list[int]] = ()) -> None:
        """Nothing is left for the calling thread."""

    async def guarding[T](self, callers: Awaitable[T]) -> T:
        work: asyncio.Future[Any] = asyncio.ensure_future(callers)
        try:
            await asyncio.wait([work, self._ended], return_when=FIRST_COMPLETED)
            if not work.done():
                self._ended.result()  # the sampler's failure, such as a full GPU
            result: T = await work
            return result
        finally:
            work.cancel()

    async def close(self) -> None:
        await asyncio.to_thread(self.stop)

    @property
    def is_serving(self) -> bool:
        """Not after a failure, nor in a forked process, which has no such thread."""
        return self.thread.is_alive() and not self._served.done()

    def stop(self) -> None:
        self._stop.set_result(None)
        if threading.current_thread() is not self.thread:
            self.thread.join()

    @cached_property
    def _ended(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._served)

    def _serve(self) -> None:
        try:
            self.sampler.serve(self._stop)
            self._served.set_result(None)
        except BaseException as error:
            self._served.set_exception(error)
