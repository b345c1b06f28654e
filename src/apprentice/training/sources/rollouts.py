"""Episodes that the policy itself plays: the source of RL."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from apprentice.agents.ability import brief
from apprentice.algorithms.credit import groups_with_signal
from apprentice.episode import Episode
from apprentice.evaluation.statistics import batch_metrics
from apprentice.rollouts.failures import FailureWatch
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.tasks.order import training_order
from apprentice.tasks.task import Task
from apprentice.training.sources.curriculum import Curriculum
from apprentice.training.sources.pipeline import Pipeline
from apprentice.training.stage import Metrics, Source
from apprentice.training.student import WeightSync

log = logging.getLogger(__name__)


class Rollouts(Source):
    def __init__(self, player: Player, sync: WeightSync, tasks: Sequence[Task]):
        self.player, self.recipe, self.sync = player, player.recipe, sync
        self.order: Iterator[Task] = training_order(tasks, self.recipe)
        self.pipeline, self.failures = Pipeline(player), FailureWatch(self.recipe.max_unscored)
        self.curriculum: Curriculum | None = None
        self.last_episodes: list[Episode] = []
        self._drawn = self._tokens_before = 0
        self._follow_curriculum({})

    def draw(self, count: int) -> list[Task]:
        """Take tasks out of the order, so that RL goes on after them."""
        tasks = list(islice(self.order, count))
        self._drawn += count
        self._follow_curriculum({})
        return tasks

    def episodes(self, done: int) -> tuple[list[Episode], list[Episode]]:
        recipe, self._tokens_before = self.recipe, self.player.backend.tokens_computed
        useful = episodes = self.play(recipe.tasks_per_update, done)
        if recipe.chosen_algorithm.dynamic_sampling:
            for _ in range(recipe.max_refills):
                found = len(groups_with_signal(episodes, by_outcome=True))
                if missing := recipe.tasks_per_update - found:
                    episodes += self.play(missing, done, first_group=episodes[-1].group + 1)
            groups = groups_with_signal(episodes, by_outcome=True)
            useful = [episode for episode in episodes if episode.group in groups]
        return episodes, [e for e in useful if e.outcome is not None and e.steps]

    def play(self, count: int, done: int, first_group: int = 0) -> list[Episode]:
        """A group of episodes for each of the next tasks."""
        recipe, key = self.recipe, (done, first_group)
        self.sync.catch_up(done)
        new = self.pipeline.missing(count, done, first_group > 0) if recipe.max_staleness else count
        tasks = list(islice(self.curriculum or self.order, new))
        tasks = brief(self.player.abilities, tasks, key)
        if recipe.max_staleness:
            self.pipeline.start(tasks, key)
            episodes = self.pipeline.take(count)
        else:
            episodes = self.player.collect(
                [tasks],
                key=key,
                earlier=self.last_episodes,
                attempts=recipe.group_size,
                temperature=recipe.temperature,
                version=done,
            )
        self.failures.check_update(episodes)
        if not done:
            _warn_of_idle_roles(episodes, recipe.role_adapters)
        for episode in episodes:
            episode.group += first_group
        for ability in self.player.abilities:
            ability.follow_up(self.player, episodes, key, done)
        return episodes

    def trained_on(self, episodes: list[Episode], done: int) -> Metrics:
        for ability in self.player.abilities:
            ability.learn(episodes)
        self.last_episodes = episodes
        self._drawn += len(episodes) // self.recipe.group_size
        if self.curriculum:
            self._drawn = self.curriculum.learn(episodes)
        metrics = batch_metrics(episodes)
        age = max((done - s.version for episode in episodes for s in episode.steps), default=0)
        assert age <= self.recipe.max_staleness
        metrics |= {"staleness": age} if self.recipe.max_staleness else {}
        tokens = self.player.backend.tokens_computed - self._tokens_before
        return metrics | {"tokens_sampler": tokens}

    def state(self) -> dict[str, Any]:
        return {"tasks_drawn": self._drawn} | (self.curriculum.state() if self.curriculum else {})

    def restore(self, state: dict[str, Any], run: Run) -> None:
        self.draw(state["tasks_drawn"])
        self._follow_curriculum(state)
        # They shape the sampler's batches, and so the last bits of its log-probs.
        if run.episodes_file(state["update"]).exists():
            self.last_episodes = list(run.episodes(state["update"]))

    def close(self) -> None:
        self.pipeline.close()

    def _follow_curriculum(self, state: dict[str, Any]) -> None:
        if self.recipe.curriculum:
            self.curriculum = Curriculum(self.recipe, self.order, self._drawn, state)


def _warn_of_idle_roles(episodes: list[Episode], with_adapters: tuple[str, ...]) -> None:
    played = {step.role for episode in episodes for step in episode.steps}
    for role in sorted({role for episode in episodes for role in episode.role_outcomes} - played):
        log.warning("The role %r has an outcome but no steps. Is it misspelt?", role)
    for role in sorted(set(with_adapters) - played):
        log.warning("The role %r has an adapter but no steps. Is it misspelt?", role)
