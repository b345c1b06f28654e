"""Models that take part without being trained: judges, simulated users and world models."""

import asyncio
import inspect
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, Self

from apprentice.agents.calling import with_retries
from apprentice.agents.deadlines import waiting
from apprentice.agents.policy import Turn
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Message, Step
from apprentice.errors import InfrastructureError
from apprentice.models.backend import Backend
from apprentice.models.hosted import HostedBackend
from apprentice.models.openai_client import PREFIX, client_options
from apprentice.models.services import PromptOverflow
from apprentice.settings import Settings

if TYPE_CHECKING:
    from apprentice.models.local import BackgroundBackend


_TAGS = r"(?:seed:)?think|thinking|thought|reasoning"
_REASONING_MARK = re.compile(
    # Then Mistral's, Kimi's, Gemma's and gpt-oss's.
    rf"(<(?:{_TAGS})>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis)"
    rf"|</(?:{_TAGS})>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_RETRY_DELAYS = (None, None)
"""A hosted model waits only when its server asks, since its caller retries other failures."""
_CACHE_GB = 1.0


def without_reasoning(reply: str) -> str:
    """A block may lack its start, which was in the prompt, or its end, if it was cut off."""
    spoken: list[str] = []
    start, is_reasoning = 0, False
    for mark in _REASONING_MARK.finditer(reply):
        if not is_reasoning:
            spoken.append(reply[start : mark.start()])
            if not mark[1]:
                spoken.clear()
        start, is_reasoning = mark.end(), bool(mark[1])
    text = "".join(spoken) + ("" if is_reasoning else reply[start:])
    if is_reasoning and not text.strip():
        raise InfrastructureError("the model's reply ended before its reasoning did")
    return text.strip() if start else reply


class HelperModel(ABC):
    """Episodes call it from their own threads. Whatever `say` returns loses its reasoning."""

    def __init_subclass__(cls, **options: Any):
        """Reasoning would show an agent a simulated user's goal, so no subclass can leave it in."""
        super().__init_subclass__(**options)
        own = inspect.getattr_static(cls, "say")

        @wraps(own)
        def say(self: HelperModel, messages: Sequence[Message], *more: Any, **named: Any) -> str:
            return without_reasoning(own.__get__(self, cls)(messages, *more, **named))

        if own is not HelperModel.say:
            cls.say = say  # type: ignore[method-assign]

    def __deepcopy__(self, memo: object) -> Self:
        """An evaluation copies an ability, and the judge that it may hold is shared."""
        return self

    @abstractmethod
    def say(self, messages: Sequence[Message]) -> str: ...

    def choose(self, messages: Sequence[Message], options: Sequence[str], count: int) -> list[str]:
        """`count` of the options, in order. A reply that says anything else is a failure."""
        known = {option.casefold(): option for option in options}
        reply = self.say(messages)
        chosen = [known.get(word, "") for word in re.findall(r"[^\W\d]+", reply.casefold())]
        if count == 1 and set(chosen[1:]) <= {"", *chosen[:1]}:  # as in "Yes, it is."
            chosen = chosen[:1]
        if len(chosen) != count or len(set(chosen) - {""}) != count:
            raise InfrastructureError(f"the model was to name {count} of {options}: {reply!r:.200}")
        return chosen

    def choose_for_each(
        self, prompts: Sequence[Sequence[Message]], options: Sequence[str], count: int
    ) -> list[list[str]]:
        return [self.choose(messages, options, count) for messages in prompts]


class HostedModel(HelperModel):
    def __init__(self, name: str, base_url: str | None = None, api_key: str | None = None):
        # Shared, so that all episodes' failures together show that a server is dead.
        self._backend = _hosted(name, **client_options(name, base_url, api_key))

    def say(self, messages: Sequence[Message]) -> str:
        prompt = Turn(0, [], list(messages), [])
        step = _result(with_retries(lambda: self._backend.attempt(prompt, None), _RETRY_DELAYS))
        if step.cut_off:
            raise InfrastructureError(f"{self._backend.name}'s reply was cut off")
        return str(step.parsed.message["content"])


class LocalModel(HelperModel):
    """It takes the likeliest token, and is asked not to reason, which would use up its reply."""

    def __init__(self, name: str, max_tokens: int = 128):
        from apprentice.engine.weights import loading
        from apprentice.models.local import BackgroundBackend, load_model

        chat = loading.load_chat(name, config := loading.load_config(name))
        if "enable_thinking" in chat.template.source:
            chat = loading.load_chat(name, config, thinking=False)
        self._template, self._params = chat.template, SamplingParams(max_tokens, temperature=0)
        self._context = loading.context_length(config) or 2**31
        settings = Settings(model=name, lora_rank=0, cache_gb=_CACHE_GB)
        model = load_model(settings, chat, is_frozen=True)
        self._new_backend = partial(BackgroundBackend, settings, chat, model, self._context)
        self._running: BackgroundBackend | None = None

    @property
    def _backend(self) -> "BackgroundBackend":
        """A new one after a failure, such as a full GPU, and in a forked process."""
        with _starting:
            if not (own := self._running) or not own.is_serving:
                own = self._running = self._new_backend()
                # Also as Python exits, when a thread inside PyTorch would abort the process.
                weakref.finalize(self, own.stop)
            return own

    def say(self, messages: Sequence[Message]) -> str:
        ids, stops = self._prompt(messages), self._template.stop_ids
        step = self._batched([ids], lambda own: own.sample(Turn(0, ids, [], []), self._params))
        return self._template.decode([token for token in step.action_ids if token not in stops])

    def choose(self, messages: Sequence[Message], options: Sequence[str], count: int) -> list[str]:
        return self.choose_for_each([messages], options, count)[0]

    def choose_for_each(
        self, prompts: Sequence[Sequence[Message]], options: Sequence[str], count: int
    ) -> list[list[str]]:
        """By the chance of each option's first token, so that even a small model always answers."""
        starts = [self._encode(option)[:1] for option in options]
        encoded = [self._prompt(messages) for messages in prompts]
        steps = [Step(ids, start) for ids in encoded for start in starts]
        scores = iter(self._batched(encoded, lambda backend: backend.score(steps)))
        chances = [{option: next(scores) for option in options} for _ in prompts]
        return [sorted(own, key=own.__getitem__, reverse=True)[:count] for own in chances]

    def _batched[T](
        self, prompts: list[list[int]], request: Callable[[Backend], Coroutine[Any, Any, T]]
    ) -> T:
        if (longest := max(map(len, prompts))) > self._context:
            raise PromptOverflow(f"a prompt of {longest} tokens passes the helper model's context")
        backend = self._backend
        backend.sampler.grow(1 << (longest + self._params.max_tokens).bit_length())
        with waiting():  # other episodes' requests slow the batch
            return _result(backend.guarding(request(backend)))

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        ids = self._template.encode(messages)
        if self._template.opens_reasoning(ids):
            ids += self._encode("</think>\n\n")
        return ids

    def _encode(self, text: str) -> list[int]:
        return list(self._template.tokenizer.encode(text, add_special_tokens=False))


def helper_model(model: str | HelperModel) -> HelperModel:
    """From `openai:NAME`, or a local model's id or folder, which is loaded once."""
    if not isinstance(model, str):
        return model
    name = model.removeprefix(PREFIX)
    with _loading:
        return _local(name) if name == model else HostedModel(name)


_loading, _starting = threading.Lock(), threading.Lock()
_hosted, _local = cache(HostedBackend), cache(LocalModel)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """Apart from the agents' loop, so that async code too may call a helper and wait for it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _result[T](request: Coroutine[Any, Any, T]) -> T:
    with _starting:
        future = asyncio.run_coroutine_threadsafe(request, _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()
