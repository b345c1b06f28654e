"""Imitation, and the updates and algorithm of RL."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from apprentice.settings.declaration import Idle, Mark
from apprentice.settings.playing import ModelSettings
from apprentice.settings.values import Count, NonNegative, Positive, Share, Whole

WITH_ALGORITHM = "with algorithm={algorithm}"


def _only_for(uses: Callable[[Any], object]) -> Idle:
    return Idle(WITH_ALGORITHM, lambda r: not uses(r.chosen_algorithm), refused=True)


_NO_CRITIC = _only_for(lambda algorithm: algorithm.critic)
_NO_REFILLS = _only_for(lambda algorithm: algorithm.dynamic_sampling)
_NO_LOW_CLIP = _only_for(lambda algorithm: algorithm.clips_below)
_NO_KL = Idle("while kl_weight is 0", lambda r: not r.kl_weight, refused=True)
_NO_CURRICULUM = Idle("curriculum is off", lambda r: not r.curriculum)
_NO_DEMOS = Idle("there is nothing to imitate", lambda r: not (r.demonstrator or r.demonstrations))


class ImitationSettings(ModelSettings):
    """Imitation. Before RL, the model can learn to copy a `demonstrator` or `demonstrations`."""

    imitation_examples: Whole | None = None
    """How many demonstrations to use, those from files first. By default all. 0 skips imitation."""
    imitation_epochs: Annotated[Count, _NO_DEMOS] = 1
    """How many times to go through the demonstrations."""
    imitation_batch_size: Annotated[Count, _NO_DEMOS] = 8
    """How many demonstrations make one optimiser step."""
    imitation_learning_rate: Annotated[Positive | None, _NO_DEMOS] = None
    """The first rate, which falls to zero along a cosine. By default 5e-4, or 2e-5 without LoRA."""

    @property
    def imitation_rate(self) -> float:
        return self.imitation_learning_rate or (5e-4 if self.lora_rank else 2e-5)


class UpdateSettings(ModelSettings):
    """Reinforcement learning. An update plays a batch of episodes and learns from them. By default
    it is one AdamW step on fresh samples, with no weight decay, warm-up or KL penalty."""

    updates: Annotated[Whole, Mark.FREE] = 100
    """How many updates to make in all. Raise it and resume to train for longer."""
    tasks_per_update: Count = 8
    """How many tasks are played for each update."""
    group_size: Count = 8
    """How many times each task is played. These episodes, a group, are compared with each other."""
    learning_rate: Positive | None = None
    """How far each optimiser step moves the weights. By default 1e-4, or 1e-6 without LoRA."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` bring the rate to zero at `updates`, so more updates stretch them."""
    warmup_updates: Whole = 0
    """For how many updates the learning rate rises linearly, before its schedule begins."""
    max_grad_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this."""
    passes: Count = 1
    """How many times an update goes through its batch."""
    minibatches: Count = 1
    """How many optimiser steps each pass is split into."""
    curriculum: bool = False
    """If every attempt at a task got the same reward, it taught nothing. With this on, such a task
    is skipped with 90% probability the next time it comes up."""
    curriculum_field: Annotated[str | None, _NO_CURRICULUM] = None
    """A task's field, such as a level. The curriculum judges tasks with the same value together."""

    @property
    def rl_rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora_rank else 1e-6)


class AlgorithmSettings(UpdateSettings):
    """Algorithm. A reply's advantage says how much better it did than expected, and a critic is a
    second model that learns what to expect. [Algorithms](algorithms.md) has the formulas."""

    algorithm: str = "gigpo"
    """How rewards become advantages, and advantages a loss."""
    gamma: Annotated[Share, _only_for(lambda a: "gamma" in a.reads)] = 1.0
    """The discount. Below 1, a reply gets less credit for a reward the later that comes."""
    gae_lambda: Annotated[Share, _only_for(lambda a: "gae_lambda" in a.reads)] = 1.0
    """The λ of GAE. Below 1, advantages rely more on the critic and less on the real rewards."""
    scale_advantages: Annotated[bool, _only_for(lambda a: "scale_advantages" in a.reads)] = True
    """Divide advantages by their group's standard deviation. Not with `asking=sampled`."""
    clip_low: Annotated[Annotated[float, Field(gt=0, le=1)] | None, _NO_LOW_CLIP] = None
    """The share by which a token's probability may fall in one update before the loss stops pushing
    it. By default the algorithm's own. It matters from a batch's second optimiser step on."""
    clip_high: Positive | None = None
    """The same as `clip_low`, for a probability that rises."""
    kl_weight: NonNegative = 0.0
    """The weight of the KL penalty, which keeps the model close to how it was when RL began."""
    kl_in: Annotated[Literal["loss", "reward"], _NO_KL] = "loss"
    """Whether the KL penalty is added to the `loss` or taken from the `reward`."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3"] | None, _NO_KL] = None
    """The formula for KL: `k1`, `k2` or `k3`. By default `k3` in the loss, `k1` in the reward."""
    entropy_weight: NonNegative = 0.0
    """The weight of a bonus for entropy, which keeps the model's replies varied."""
    critic_learning_rate: Annotated[Positive | None, _NO_CRITIC] = None
    """The critic's own learning rate. By default 2e-4, or 1e-5 without LoRA."""
    critic_warmup: Annotated[Whole, _NO_CRITIC] = 0
    """For how many updates only the critic learns. The model's schedule starts after them."""
    max_refills: Annotated[Whole, _NO_REFILLS] = 3
    """The most extra rounds of tasks played to replace groups whose outcomes are all the same."""
    length_buffer: Annotated[Share, _NO_REFILLS] = 0.2
    """A reply that runs into this last share of `max_turn_tokens` pays a penalty of up to 1."""

    @property
    def critic_rate(self) -> float:
        return self.critic_learning_rate or (2e-4 if self.lora_rank else 1e-5)

    @property
    def chosen_kl_estimator(self) -> str:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.kl_weight and self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no gradient on average. Use it with kl_in=reward.")
        if self.minibatches > self.tasks_per_update:
            raise ValueError("minibatches cannot exceed tasks_per_update: a group stays whole.")
        return self
