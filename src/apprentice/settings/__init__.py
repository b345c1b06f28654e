"""Every setting of a run that is plain data. `docs/settings.md` says what each does."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from apprentice.errors import UserError
from apprentice.models.encoder import DEFAULT_ENCODER
from apprentice.settings.overrides import Typed, read_as

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[
    str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v), Field(min_length=1)
]

FREE_ON_RESUME = frozenset(
    {
        "updates",
        "checkpoint_every",
        "eval_every",
        "device",
        "dtype",
        "batch_tokens",
        "cache_gb",
        "max_concurrent_episodes",
        "tool_timeout",
        "episode_timeout",
        "max_unscored",
        "wandb_project",
        "workers",
        "rollout_workers",
        "ray_address",
        "vllm_url",
        "max_staleness",
        "importance_cap",
    }
)
"""These say how far and by what means a run goes, not what it learns."""

MODEL_SETTINGS = ("model", "memory_encoder")
"""A Hub id or a folder."""

PATH_SETTINGS = (*MODEL_SETTINGS, "start_from", "start_memory")

FIXED_BY_TRAINING = ("lora_rank", "role_adapters", "thinking", "quantize")

READ_BY_EVALUATION = frozenset(
    """model start_from thinking lora_rank role_adapters quantize
    seed context context_turns max_turns max_turn_tokens
    max_context_tokens tool_timeout episode_timeout max_unscored failure_outcome eval_share
    eval_limit eval_temperature device dtype batch_tokens cache_gb max_concurrent_episodes
    expert advice_cost memory reflection question_field memory_scope share_lessons memory_entries
    memory_similarity memory_encoder start_memory eval_memory stream_field stream_batch""".split()
)

READ_BY_SERVING = READ_BY_EVALUATION - frozenset(
    """start_from seed max_unscored failure_outcome eval_share eval_limit start_memory eval_memory
    stream_batch""".split()
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Location
    start_from: Location | None = None
    thinking: bool | None = None
    lora_rank: Whole = 16
    role_adapters: tuple[str, ...] = ()
    quantize: bool = False
    seed: Whole = 0

    algorithm: str = "gigpo"
    updates: Whole = 100
    tasks_per_update: Count = 8
    group_size: Count = 8
    learning_rate: Positive | None = None
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_updates: Whole = 0
    max_grad_norm: Positive = 1.0
    temperature: Positive = 1.0
    passes: Count = 1
    minibatches: Count = 1
    curriculum: bool = False
    curriculum_field: str | None = None

    gamma: Share = 1.0
    gae_lambda: Share = 1.0
    scale_advantages: bool = True
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    clip_high: Positive | None = None
    kl_weight: NonNegative = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    entropy_weight: NonNegative = 0.0
    critic_learning_rate: Positive | None = None
    critic_warmup: Whole = 0
    max_refills: Whole = 3
    length_buffer: Share = 0.2

    context: Literal["append", "window", "summarize"] = "append"
    context_turns: Count = 4
    max_turns: Count | None = None
    max_turn_tokens: Count = 256
    max_context_tokens: Count | None = None
    tool_timeout: Positive = 60.0
    episode_timeout: Positive = 1800.0
    max_unscored: Share = 0.5
    failure_outcome: float = 0.0
    failure_cost: NonNegative = 0.5
    expert: str | Callable[..., Any] | None = None
    advice_cost: NonNegative = 0.3
    advice_cost_range: tuple[NonNegative, NonNegative] | None = None
    memory: bool = False
    reflection: bool = True
    question_field: str = "question"
    memory_scope: str | None = None
    share_lessons: bool = False
    memory_entries: Count = 1
    memory_similarity: Annotated[float, Field(ge=-1, lt=1)] = 0.46
    memory_bonus: NonNegative = 0.1
    memory_encoder: Location = DEFAULT_ENCODER
    start_memory: Location | None = None
    eval_memory: Literal["start", "trained"] = "start"
    stream_field: str | None = None
    stream_batch: Count = 1

    imitation_examples: Whole | None = None
    imitation_epochs: Count = 1
    imitation_batch_size: Count = 8
    imitation_learning_rate: Positive | None = None

    eval_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    eval_limit: Count | None = None
    eval_temperature: NonNegative = 0.0
    eval_every: Whole = 0
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    checkpoint_every: Count = 5
    wandb_project: Location | None = None

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    batch_tokens: Count | None = None
    cache_gb: Positive | None = None
    max_concurrent_episodes: Count | None = None

    workers: Count = 1
    rollout_workers: Whole | None = None
    ray_address: Location | None = None
    vllm_url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    max_staleness: Whole = 0
    importance_cap: Annotated[float, Field(ge=1)] = 2.0

    def __init__(self, **settings: Any):
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(self._explain(error)) from None

    @property
    def has_streams(self) -> bool:
        return self.memory or self.stream_field is not None

    @property
    def reads_terminal(self) -> bool:
        """Whether a person types answers while episodes run."""
        return self.expert == "terminal"

    @property
    def scales_groups(self) -> bool:
        """Scaled by its group's spread, any cost of advice would teach the same thing."""
        return self.scale_advantages and not self.expert

    @property
    def learns_on_ray(self) -> bool:
        return self.workers > 1 or self.ray_address is not None

    @property
    def rollout_actors(self) -> int:
        if self.rollout_workers is not None:
            return self.rollout_workers
        # A vLLM server does the sampling, and a person answers only in this process.
        stays_here = self.vllm_url or self.reads_terminal or not self.learns_on_ray
        return 0 if stays_here else self.workers

    @property
    def is_off_policy(self) -> bool:
        """Whether the sampler's distribution may differ from the learner's beyond rounding."""
        return bool(self.max_staleness or self.vllm_url)

    @property
    def episodes_at_once(self) -> int:
        """The most episodes at once in one process."""
        return self.max_concurrent_episodes or 64 * (self.max_staleness + 1)

    def with_settings(self, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        for name, value in changes.items():
            if isinstance(value, Typed) and (field := type(self).model_fields.get(name)):
                changes[name] = read_as(field.annotation, value)
        return type(self)(**(given | changes))

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0]) if fault["loc"] else ""
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, cls.model_fields, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                message = f"There is no setting {name!r}.{hint}"
            elif fault["type"] == "missing":
                message = f"The setting {name} is required."
            elif name:
                message = f"Setting {name}={fault['input']!r:.80}: {message}."
            faults.setdefault(name, message)
        return "\n".join(faults.values())
