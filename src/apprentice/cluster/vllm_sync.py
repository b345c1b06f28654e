"""Giving a vLLM server our weights, and checking by its behaviour that it has them."""

import secrets
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx2

from apprentice.core.files import remove
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step
from apprentice.errors import InfrastructureError, UserError, first_line
from apprentice.models.vllm import base_model, client_options, request_for, step_from
from apprentice.rollouts.player import Player
from apprentice.training.student import Student

_PROBE = [{"role": "user", "content": "Name some things."}]
_PROBE_TOKENS, _PROBE_TEMPERATURE = 32, 1.5
"""Hot, so that it meets unlikely tokens, whose log-probs show the temperature and the weights."""
_TOLERANCE = 0.25
"""Of the mean difference between log-probs. In bf16, honest ones differ by up to about 0.1."""
_NOTICEABLE = 0.02

_LORA_FLAGS = (
    "--enable-lora --max-lora-rank {} --max-loras {} and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
)


class VllmSync:
    def __init__(self, player: Player, folder: Path):
        """The server must see `folder` under the same path."""
        self.recipe, self._folder = player.recipe, folder
        self._prompt = player.chat.template.encode(_PROBE)
        self._known = frozenset(player.chat.template.tokenizer.get_vocab().values())
        self._base = base_model(self.recipe)["id"]
        self._client = httpx2.Client(**client_options(self.recipe))
        self._sent: list[str] = []
        self._last: tuple[Step, list[float]] | None = None
        """The last probe that differed from the one before, with our log-probs at the time."""
        rank = self.recipe.lora_rank
        # A request that is under way may use any adapter since its batch began.
        self._kept = self.recipe.max_staleness + 2 if rank else 1
        room = next((size for size in (8, 16, 32, 64, 128, 256, 320) if size >= rank), 512)
        self._flags = _LORA_FLAGS.format(room, self._kept) if rank else "VLLM_SERVER_DEV_MODE=1"

    def send(self, student: Student) -> str:
        """Returns the model name to sample from."""
        if len(self._sent) == self._kept:
            self._retire(self._sent.pop(0))
        # The server's prefix cache goes by name and path, so neither is ever used twice.
        self._sent.append(name := f"apprentice-{secrets.token_hex(6)}")
        (folder := self._folder / name).mkdir(parents=True)
        student.write_for_server(folder)
        if self.recipe.lora_rank:
            self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        else:
            self._reload(folder)
            name = self._base
        self._check(student, name)
        return name

    def close(self) -> None:
        for name in self._sent:
            self._retire(name)
        self._client.close()
        if self._sent:
            remove(self._folder)

    def _reload(self, folder: Path) -> None:
        self._post("/pause?mode=keep")  # replies under way are computed again, and not aborted
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._post("/collective_rpc", reload)
            if not self._post("/reset_prefix_cache?reset_running_requests=true").json()["success"]:
                raise UserError(
                    "vLLM could not clear its prefix cache, which the old weights filled. "
                    "Start it with --no-enable-prefix-caching."
                )
        finally:
            self._post("/resume")

    def _check(self, student: Student, name: str) -> None:
        probe = self._probe(name)
        (ours,), (raw,) = (student.logprobs([probe], t) for t in (_PROBE_TEMPERATURE, 1.0))
        error, as_raw = (fmean(_differences(probe.logprobs, row)) for row in (ours, raw))
        if as_raw < min(error / 2, _TOLERANCE):
            raise UserError(
                "vLLM reports log-probs from before the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if self._last and self._last[0] == probe:
            is_stale = max(_differences(self._last[1], ours)) > _NOTICEABLE
        else:
            is_stale, self._last = False, (probe, ours)
        if is_stale or error > _TOLERANCE:
            sign = "did not change with ours" if is_stale else f"differ from ours by {error:.2g}"
            raise UserError(
                f"vLLM does not hold our weights: its log-probs {sign}. Start it on "
                f"{self.recipe.model}, with --generation-config vllm --logprobs-mode "
                f"processed_logprobs, {self._flags}."
            )

    def _probe(self, name: str) -> Step:
        params = SamplingParams(_PROBE_TOKENS, _PROBE_TEMPERATURE)
        request = request_for(name, self._prompt, params, ()) | {"ignore_eos": True}
        try:
            step = step_from(self._prompt, self._post("/v1/completions", request), ())
        except InfrastructureError as error:
            raise UserError(str(error)) from None
        ids = list(takewhile(self._known.__contains__, step.action_ids))
        if not ids:
            raise UserError(f"vLLM samples ids that {self.recipe.model} lacks. Is it that model?")
        return Step(self._prompt, ids, step.logprobs[: len(ids)])

    def _retire(self, name: str) -> None:
        if self.recipe.lora_rank:
            with suppress(httpx2.HTTPError):
                self._client.post("/v1/unload_lora_adapter", json={"lora_name": name}, timeout=30)
        remove(self._folder / name)

    def _post(self, path: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        try:
            response = self._client.post(path, json=body)
        except httpx2.HTTPError as error:
            raise UserError(f"The vLLM server does not answer: {first_line(error)}") from None
        if response.is_error:
            raise UserError(
                f"vLLM refused {path} with {response.status_code}: {response.text[:300]}\n"
                f"It needs {self._flags}, and must see {self._folder} under that path."
            )
        return response


def _differences(first: list[float], second: list[float]) -> list[float]:
    return [abs(one - other) for one, other in zip(first, second, strict=True)]
