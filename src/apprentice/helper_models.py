"""Models that take part without being trained: judges, simulated users and world models."""

from __future__ import annotations

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

from apprentice.episode import Message
from apprentice.errors import InfrastructureError
from apprentice.openai_client import PREFIX, client_options, without_key


class HelperModel(ABC):
    """Episodes call it from their own threads."""

    @abstractmethod
    def say(self, messages: Sequence[Message]) -> str: ...

    def choose(self, messages: Sequence[Message], options: Sequence[str], count: int) -> list[str]:
        """`count` of the options, in order. A reply that says anything else is a failure."""
        known = {option.casefold(): option for option in options}
        reply = self.say(messages).rpartition("</think>")[2]
        chosen = [known.get(word, "") for word in re.findall(r"[^\W\d]+", reply.casefold())]
        if count == 1 and set(chosen[1:]) <= {"", *chosen[:1]}:  # as in "Yes, it is."
            chosen = chosen[:1]
        if len(chosen) != count or len(set(chosen) - {""}) != count:
            raise InfrastructureError(f"the model was to name {count} of {options}: {reply!r:.200}")
        return chosen


class HostedModel(HelperModel):
    def __init__(self, name: str, base_url: str | None = None, api_key: str | None = None):
        self.name, self._options = name, client_options(name, base_url, api_key)
        import openai

        self._failure = openai.OpenAIError
        self._client: Any = openai.OpenAI(**self._options, max_retries=0)  # its caller retries

    def say(self, messages: Sequence[Message]) -> str:
        try:
            completion = self._client.chat.completions.create(model=self.name, messages=messages)
        except self._failure as error:
            cause = without_key(error, self._options["api_key"])
            raise InfrastructureError(f"{self.name} failed: {cause}") from None
        choice = completion.choices[0]
        if choice.finish_reason in ("length", "content_filter"):
            raise InfrastructureError(f"{self.name}'s reply was cut off ({choice.finish_reason})")
        return str(choice.message.content or "")


class LocalModel(HelperModel):
    """On plain Transformers, one request at a time, always with the likeliest token."""

    def __init__(self, name: str, max_tokens: int = 128):
        from apprentice.engine import loading

        self.max_tokens, self._lock = max_tokens, threading.Lock()
        device = loading.choose_device("auto")
        self._template = loading.load_chat(name, loading.load_config(name)).template
        self._network: Any = loading.load_network(name, loading.choose_dtype("auto", device))
        self._network.to(device).requires_grad_(False)

    def say(self, messages: Sequence[Message]) -> str:
        prompt, stops = self._prompt(messages), sorted(self._template.stop_ids)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": self.max_tokens}
        with self._lock:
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
        with self._lock:
            logits = self._network(self._prompt(messages), logits_to_keep=1).logits[0, -1]
        encode = self._template.tokenizer.encode
        return sorted(options, key=lambda o: -logits[encode(o, add_special_tokens=False)[0]])[
            :count
        ]

    def _prompt(self, messages: Sequence[Message]) -> Any:
        import torch

        return torch.tensor([self._template.encode(messages)], device=self._network.device)


def helper_model(model: str | HelperModel) -> HelperModel:
    """From `openai:NAME`, or a local model's id or folder, which is loaded once."""
    if not isinstance(model, str):
        return model
    return HostedModel(model.removeprefix(PREFIX)) if model.startswith(PREFIX) else _local(model)


_local = cache(LocalModel)
