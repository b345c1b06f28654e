"""Sampling from a vLLM server, with token ids in and out."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import httpx2

from apprentice.agents.calling import with_retries
from apprentice.agents.policy import Turn
from apprentice.chat.format import ChatFormat
from apprentice.core.seeds import seed_for
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step
from apprentice.errors import InfrastructureError, UserError, first_line
from apprentice.models.backend import Backend
from apprentice.models.services import Service
from apprentice.settings import Settings

Json = dict[str, Any]

RETRY_DELAYS = (0.0, 1.0, 5.0, 20.0)
_UNSHAPED = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "watermarking": False,
}
"""Every one is sent, or the server's defaults would apply."""


def client_options(settings: Settings) -> Json:
    key = os.environ.get("VLLM_API_KEY")
    return {
        "base_url": str(settings.vllm_url).rstrip("/").removesuffix("/v1"),
        "headers": {"authorization": f"Bearer {key}"} if key else {},
        "timeout": httpx2.Timeout(settings.episode_timeout, connect=30),
        "limits": httpx2.Limits(max_connections=None),
    }


def base_model(settings: Settings) -> Json:
    """The server's card for its model."""
    try:
        with httpx2.Client(**client_options(settings)) as client:
            cards = client.get("/v1/models").raise_for_status().json()["data"]
        return dict(next(card for card in cards if not card.get("parent")))
    except (httpx2.HTTPError, ValueError, KeyError, StopIteration) as error:
        raise UserError(
            f"No vLLM server answers at vllm_url, or it wants VLLM_API_KEY: {first_line(error)}"
        ) from None


def request_for(
    model: str, prompt: list[int], params: SamplingParams, stops: Collection[int]
) -> Json:
    sampling = {name: getattr(params, name) for name in ("max_tokens", "temperature", "seed")}
    wanted = {"return_token_ids": True, "logprobs": 0, "stop_token_ids": sorted(stops)}
    return {"model": model, "prompt": prompt, **sampling, **_UNSHAPED, **wanted}


def step_from(prompt: list[int], response: httpx2.Response, stops: Collection[int]) -> Step:
    """An `InfrastructureError` if the reply is not whole, so that no fragment is trained."""
    (choice,) = response.json()["choices"]
    if (reason := choice["finish_reason"]) not in ("stop", "length"):
        raise InfrastructureError(f"vLLM ended a reply with {reason!r}")
    ids = choice.get("token_ids")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs", [])
    if not ids or len(ids) != len(logprobs) or None in logprobs:
        raise InfrastructureError("vLLM gave no token ids with their log-probs. Is it too old?")
    return Step(prompt, ids, logprobs, cut_off=reason == "length" and ids[-1] not in stops)


class VllmBackend(Backend):
    def __init__(self, settings: Settings, chat: ChatFormat):
        # The server would shorten a reply that passes its limit, without a word.
        self.context = base_model(settings).get("max_model_len") or 2**31, "--max-model-len"
        self._client = httpx2.AsyncClient(**client_options(settings))
        self._stops = chat.template.stop_ids
        self._known = frozenset(chat.template.tokenizer.get_vocab().values())
        self._serving = "", 0
        self._service = Service("The vLLM server at vllm_url", os.environ.get("VLLM_API_KEY"))

    def adopt(self, weights: str, version: int) -> None:
        """`weights` is the name that the server has them under."""
        self._serving = weights, version

    async def sample(self, prompt: Turn, params: SamplingParams) -> Step:
        ids, stops = prompt.prompt_ids + prompt.opening, self._stops

        async def attempt() -> Step:
            nonlocal params
            name, version = self._serving
            request = request_for(name, ids, params, stops) | {"stop": list(prompt.steering.stop)}
            step = step_from(ids, await self._post(request), stops)
            if not self._known.issuperset(step.action_ids):
                # The learner gives the head's spare rows no chance.
                params = replace(params, seed=seed_for(params.seed))
                raise InfrastructureError("vLLM sampled an id that the tokenizer lacks")
            step.version = version
            self.tokens_computed += len(step.action_ids)  # what it read is the server's business
            return step

        return await with_retries(attempt, RETRY_DELAYS)

    async def _post(self, request: Json) -> httpx2.Response:
        try:
            response = await self._client.post("/v1/completions", json=request)
        except httpx2.TransportError as error:
            raise self._service.failure(first_line(error)) from None
        if response.is_error:
            cause = f"{response.status_code} {response.text[:300]}"
            if response.status_code == 404 and request["model"] != self._serving[0]:
                raise InfrastructureError(cause)  # its adapter has just given way to a newer one
            raise self._service.failure(cause, response.status_code, response.headers)
        self._service.answered()
        return response

    async def close(self) -> None:
        await self._client.aclose()
