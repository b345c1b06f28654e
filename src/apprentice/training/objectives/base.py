"""The parts of a stage that run beside the weights. On Ray, every learner has its own."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from apprentice.algorithms.credit import token_weights
from apprentice.algorithms.losses import Actions
from apprentice.algorithms.schedules import rate_factor
from apprentice.core.seeds import seed_for
from apprentice.engine.learning.learner import Learner, Sample
from apprentice.episode import Episode, by_group
from apprentice.errors import UserError
from apprentice.recipe import Recipe

Tensors = dict[str, Tensor]
ALGORITHM_SETTINGS = """algorithm advantage loss gamma scale_advantages clip_low clip_high kl_weight
entropy_weight""".split()


class Batch:
    """One update's episodes, after `done` earlier updates, with a sample for each step."""

    def __init__(self, episodes: Sequence[Episode], done: int, recipe: Recipe):
        self.episodes, self.done, self._recipe = episodes, done, recipe
        self.steps = [step for episode in episodes for step in episode.steps]
        may_be_stale = bool(recipe.max_staleness)
        self.samples = [Sample(s, is_stale=may_be_stale and s.version < done) for s in self.steps]
        self._samples = {id(sample.step): sample for sample in self.samples}

    def add(self, name: str, rows: Iterable[list[float]]) -> None:
        """A column: for each step, a value for each of its action tokens."""
        for sample, row in zip(self.samples, rows, strict=True):
            if len(row) != (count := len(sample.step.action_ids)):
                raise ValueError(f"the column {name} has {len(row)} values for {count} tokens")
            sample.columns[name] = row

    def minibatches(self) -> Iterator[list[Episode]]:
        """Those of every pass. A group stays whole, so that its episodes still share tokens."""
        recipe, groups = self._recipe, by_group(self.episodes)
        count = min(recipe.minibatches, len(groups))
        for number in range(recipe.passes):
            order = random.Random(seed_for(recipe.seed, "minibatches", self.done, number))
            shuffled = order.sample(groups, len(groups))
            for start in range(count):
                yield [episode for group in shuffled[start::count] for episode in group]

    def weighted(self, episodes: Sequence[Episode], mean_over: str = "tokens") -> list[Sample]:
        """These episodes' samples, weighted for one step of the optimiser."""
        samples = (self._samples[id(step)] for episode in episodes for step in episode.steps)
        weights = token_weights(episodes, mean_over, self._recipe)
        return [replace(s, weight=weight) for s, weight in zip(samples, weights, strict=True)]


class Annotator(ABC):
    """It adds something to every step of a batch before the weights change.

    It is made while the weights are those that its stage began with, also on a resume.
    """

    def __init__(self, recipe: Recipe, learner: Learner):
        self.recipe, self.learner = recipe, learner

    @abstractmethod
    def annotate(self, batch: Batch) -> dict[str, Any] | None:
        """Returns metrics."""

    def state(self) -> dict[str, Tensors]:
        """What a checkpoint must hold, by the name of its file."""
        return {}

    def load_state(self, read: Callable[[str], Tensors]) -> None:
        """`read` takes a name that `state` gave."""


class Objective(ABC):
    """It turns a batch's columns into a loss. Only `loss` is required."""

    annotators: Sequence[type[Annotator]] = ()
    with_entropy = False
    reads: Collection[str] = ()
    """Which of the `ALGORITHM_SETTINGS` it uses. A recipe that sets another is refused."""

    def __init__(self, recipe: Recipe, updates: int):
        self.recipe, self.updates, self.temperature = recipe, updates, recipe.temperature

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        for name in sorted({*ALGORITHM_SETTINGS} - {*cls.reads}):
            if getattr(recipe, name) != Recipe.model_fields[name].default:
                raise UserError(
                    f"{name} has no effect with {cls.__name__}, whose `reads` lacks it."
                )

    @abstractmethod
    def loss(self, actions: Actions) -> Tensor:
        """A value for each action token."""

    def minibatches(self, batch: Batch) -> list[list[Sample]]:
        """The samples of each step of the optimiser. By default, every token counts the same."""
        return [batch.weighted(episodes) for episodes in batch.minibatches()]

    def learning_rate(self, done: int) -> float:
        # The policy's schedule begins with its own first step.
        recipe, waited = self.recipe, self.recipe.critic_warmup
        made, planned = max(0, done - waited), self.updates - waited
        factor = rate_factor(recipe.lr_schedule, made, planned, recipe.warmup_updates)
        return recipe.rl_rate * factor


def finite_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if all(map(math.isfinite, values)) else None  # JSON has no NaN
