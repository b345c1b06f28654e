"""Models that take part without being trained: judges, simulated users and world models."""

from __future__ import annotations

import inspect
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

from apprentice.agents.calling import LONGEST_RETRY_AFTER
from apprentice.agents.deadlines import waiting
from apprentice.agents.queues import in_turn
from apprentice.episode import Message
from apprentice.errors import InfrastructureError
from apprentice.models.openai_client import (
    PREFIX,
    client_options,
    failure,
    only_choice,
    spoken_text,
)
from apprentice.models.services import Service

_TAGS = r"(?:seed:)?think|thinking|thought|reasoning"
_REASONING_MARK = re.compile(
    # Then Mistral's, Kimi's, Gemma's and gpt-oss's.
    rf"(<(?:{_TAGS})>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis)"
    rf"|</(?:{_TAGS})>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_WAITS = 2
"""How often a hosted model waits for as long as its server asks, before it reports an outage."""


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


class HostedModel(HelperModel):
    def __init__(self, name: str, base_url: str | None = None, api_key: str | None = None):
        self.name, options = name, client_options(name, base_url, api_key)
        import openai

        self._failure = openai.OpenAIError
        self._client: Any = openai.OpenAI(**options, max_retries=0)  # its caller retries
        self._service = _service(name, options["base_url"], options["api_key"])

    def say(self, messages: Sequence[Message]) -> str:
        # Its caller may be code that is never run twice, such as an environment's step.
        for _ in range(_WAITS):
            try:
                return self._request(messages)
            except InfrastructureError as error:
                if error.retry_after is None or error.retry_after > LONGEST_RETRY_AFTER:
                    raise
                with waiting():
                    time.sleep(error.retry_after)
        return self._request(messages)

    def _request(self, messages: Sequence[Message]) -> str:
        try:
            completion = self._client.chat.completions.create(model=self.name, messages=messages)
        except self._failure as error:
            raise failure(self._service, error) from None
        choice = only_choice(self._service, completion)
        if choice.finish_reason in ("length", "content_filter"):
            raise InfrastructureError(f"{self.name}'s reply was cut off ({choice.finish_reason})")
        return spoken_text(choice.message)


@cache
def _service(name: str, base_url: str | None, key: str) -> Service:
    """Shared, because each episode's simulated user has a client of its own."""
    return Service(name, key)


class LocalModel(HelperModel):
    """On plain Transformers, one request at a time, always with the likeliest token.

    It is asked not to reason, which would use up its few tokens.
    """

    def __init__(self, name: str, max_tokens: int = 128):
        from apprentice.engine.weights import loading

        self.max_tokens, self._lock = max_tokens, threading.Lock()
        device = loading.choose_device("auto")
        self._template = loading.load_chat(name, config := loading.load_config(name)).template
        if "enable_thinking" in self._template.source:
            self._template = loading.load_chat(name, config, thinking=False).template
        self._network: Any = loading.load_network(name, loading.choose_dtype("auto", device))
        self._network.to(device).requires_grad_(False)

    def say(self, messages: Sequence[Message]) -> str:
        prompt, stops = self._prompt(messages), sorted(self._template.stop_ids)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": self.max_tokens}
        with in_turn(self._lock):
            ids = self._network.generate(
                prompt,
                attention_mask=prompt >= 0,
                eos_token_id=stops,
                pad_token_id=stops[0],
                **greedy,
            )
        return self._template.decode(
            [i for i in ids[0, prompt.shape[1] :].tolist() if i not in stops]
        )

    def choose(self, messages: Sequence[Message], options: Sequence[str], count: int) -> list[str]:
        """By the chance of each option's first token, so that even a small model always answers."""
        with in_turn(self._lock):
            logits = self._network(self._prompt(messages), logits_to_keep=1).logits[0, -1]
        encode = self._template.tokenizer.encode
        return sorted(options, key=lambda o: -logits[encode(o, add_special_tokens=False)[0]])[
            :count
        ]

    def _prompt(self, messages: Sequence[Message]) -> Any:
        import torch

        ids = self._template.encode(messages)
        if self._template.opens_reasoning(ids):
            ids += self._template.tokenizer.encode("</think>\n\n", add_special_tokens=False)
        return torch.tensor([ids], device=self._network.device)


def helper_model(model: str | HelperModel) -> HelperModel:
    """From `openai:NAME`, or a local model's id or folder, which is loaded once."""
    if not isinstance(model, str):
        return model
    return HostedModel(model.removeprefix(PREFIX)) if model.startswith(PREFIX) else _local(model)


_local = cache(LocalModel)
