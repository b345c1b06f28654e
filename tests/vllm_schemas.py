"""The part of vLLM's protocol that Apprentice speaks. Any other field is an error.

vLLM itself ignores a field that it does not know, so a misspelt one would go unnoticed.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

TokenId = Annotated[int, Field(ge=0)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class CompletionRequest(Strict):
    model: str
    prompt: Annotated[list[TokenId], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0)]
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)]
    # Required here, because vLLM would take each missing one from the model's own defaults.
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=-1)]
    min_p: Annotated[float, Field(ge=0, le=1)]
    repetition_penalty: Annotated[float, Field(gt=0)]
    frequency_penalty: float
    presence_penalty: float
    watermarking: bool
    stop_token_ids: list[TokenId]
    stop: list[str] = []
    logprobs: int | None = None
    return_token_ids: bool = False
    ignore_eos: bool = False


class CompletionLogProbs(Strict):
    token_logprobs: list[float | None]


class CompletionResponseChoice(Strict):
    index: int
    text: str
    finish_reason: Literal["stop", "length", "abort", "error", "repetition"]
    token_ids: list[TokenId] | None
    logprobs: CompletionLogProbs | None


class CompletionResponse(Strict):
    model: str
    choices: list[CompletionResponseChoice]
    usage: dict[str, int]


class LoadLoRAAdapterRequest(Strict):
    lora_name: str
    lora_path: str


class UnloadLoRAAdapterRequest(Strict):
    lora_name: str


class ModelCard(Strict):
    id: str
    parent: str | None
    max_model_len: int | None


class ErrorInfo(Strict):
    message: str
    type: str
    code: int


class ErrorResponse(Strict):
    error: ErrorInfo
