"""The machine that a run uses, and spreading it over more processes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from apprentice.settings.advice import AdviceSettings
from apprentice.settings.declaration import Group, Idle, Mark
from apprentice.settings.values import Count, Location, Positive, Whole

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
_ON_POLICY = Idle(
    "every sample is fresh and in float32",
    lambda r: (
        not r.is_off_policy
        and (r.dtype == "float32" or (r.dtype == "auto" and r.device in ("cpu", "mps")))
    ),
)


class MachineSettings(Group):
    """Machine. The defaults adapt to a laptop or a GPU."""

    device: Annotated[Device, Mark.FREE | Mark.PLAYED] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` takes CUDA, else an Apple GPU, else the CPU."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Mark.FREE | Mark.PLAYED] = "auto"
    """The precision. `auto` is `bfloat16` on CUDA GPUs that have it, and `float32` elsewhere.
    The weights that are trained are always kept in `float32`. See
    [bf16 on a CPU](models.md#bf16-on-a-cpu)."""
    batch_tokens: Annotated[Count | None, Mark.FREE | Mark.PLAYED] = None
    """How many distinct tokens go through one backward pass, however long a prompt is. Lower it
    if memory runs out. By default 1024, or 2048 for a model below 200M weights. On
    CUDA, as many as fit in 60% of the memory that the cache leaves, up to 16,384."""
    cache_gb: Annotated[Positive | None, Mark.FREE | Mark.PLAYED] = None
    """Gigabytes for the cache that replies are sampled with, which also limits a prompt's length.
    By default 2. On CUDA, 25% of the spare memory."""
    max_concurrent_episodes: Annotated[Count | None, Mark.FREE | Mark.PLAYED] = None
    """The most episodes at once, in all processes together. By default each process that plays
    runs up to 64 times (`max_staleness` + 1)."""
    checkpoint_every: Annotated[Count, Mark.FREE] = 5
    """How many updates lie between two checkpoints, from which a stopped run resumes."""
    wandb_project: Annotated[Location | None, Mark.FREE] = None
    """Also log to this Weights & Biases project. Needs `make install-all`."""


class ScalingSettings(MachineSettings, AdviceSettings):
    """Scaling. The same recipe runs on several GPUs or machines. See [Scaling out](scaling.md)."""

    workers: Annotated[Count, Mark.FREE] = 1
    """How many processes share the model and train it. More than one run on Ray."""
    rollout_workers: Annotated[Whole | None, Mark.FREE] = None
    """How many Ray processes play episodes. With 0, the command's own process plays them. By
    default `workers` on Ray, but 0 without Ray, with `vllm_url` or with `expert=terminal`."""
    ray_address: Annotated[Location | None, Mark.FREE] = None
    """A Ray cluster's address, or `auto`. By default Ray is started on this machine when needed."""
    vllm_url: Annotated[Annotated[str, Field(pattern=r"^https?://")] | None, Mark.FREE] = None
    """The address of a vLLM server to sample replies from."""
    max_staleness: Annotated[Whole, Mark.FREE] = 0
    """How many updates old an episode may be when trained on. Above 0, play overlaps learning."""
    importance_cap: Annotated[float, Field(ge=1), Mark.FREE, _ON_POLICY] = 2.0
    """A token sampled by older weights (`max_staleness`), by vLLM or in `bfloat16` has another
    probability to the learner, and is weighted to make up for that. This is the largest weight."""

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

    @model_validator(mode="after")
    def _can_be_spread(self) -> Self:
        if self.role_adapters and (not self.lora_rank or self.quantize or self.vllm_url):
            raise ValueError("role_adapters needs LoRA, and cannot go with quantize or vllm_url.")
        if self.quantize and (self.workers > 1 or self.vllm_url):
            raise ValueError("quantize cannot go with several workers or vllm_url.")
        if self.reads_terminal and self.rollout_workers:
            raise ValueError("Rollout workers cannot ask at the terminal. Set rollout_workers=0.")
        if 0 < (self.max_concurrent_episodes or 0) < self.rollout_actors:
            raise ValueError("max_concurrent_episodes is less than one for each rollout worker.")
        return self
