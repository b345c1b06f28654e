"""The memory as an ability, which is all that the loop sees. Each way of asking extends it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from apprentice.advice import baselines, memories
from apprentice.advice.advisor import Advisor
from apprentice.advice.briefing import NAME, Briefing
from apprentice.advice.copying import vary_recalled_answers
from apprentice.advice.experts import Expert, chosen_expert
from apprentice.advice.memory import Memory
from apprentice.advice.policy import AdvisedPolicy
from apprentice.agents.ability import Ability, Demonstration
from apprentice.agents.policy import Policy
from apprentice.episode import Blame, Episode
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task
from apprentice.tasks.streams import by_stream, label, waves

log = logging.getLogger(__name__)


class Advising(Ability):
    name, policy = NAME, AdvisedPolicy
    recipe: Recipe

    def __init__(self, recipe: Recipe):
        super().__init__(recipe)
        self.is_sequential = recipe.memory
        self.advisor = Advisor(recipe, [], None)
        self._checkpoint: Path | None = None
        self._demonstrated = Counter[str]()

    @cached_property
    def expert(self) -> Expert | None:
        return chosen_expert(self.recipe.expert) if self.recipe.expert else None

    def brief(self, tasks: Sequence[Task], training_key: object) -> list[Briefing]:
        return self.advisor.brief(tasks, training_key)

    def wrap(self, policy: Policy, briefing: Briefing) -> Policy:
        return self.policy(policy, self._with_expert(briefing))

    def priced(
        self, briefing: Briefing, cost: float, permits: Callable[[float], bool] | None = None
    ) -> Briefing:
        """For a served request, at the cost and within the budget that the operator has set."""
        return replace(briefing, cost=cost)

    def prepare_to_serve(self, version: int, asks_a_person: bool) -> None:
        """Once the checkpoint of that update is loaded."""

    def _with_expert(self, briefing: Briefing) -> Briefing:
        return replace(briefing, expert=briefing.expert or self.expert)

    def review(self, episode: Episode) -> None:
        if any(consultation.answer is None for consultation in episode.consultations):
            episode.outcome, episode.error = None, episode.error or "The expert gave no answer."
            episode.blame = Blame.OUTAGE

    def learn(self, episodes: Sequence[Episode]) -> None:
        self.advisor.remember(episodes)

    def check(self, splits: Splits) -> None:
        recipe, tasks = self.recipe, [*splits.train, *splits.validation, *splits.evaluation]
        if recipe.expert:
            chosen_expert(recipe.expert)
        for task in tasks if recipe.expert == "dataset" else ():
            label(task, "answer", "expert=dataset")
        if not (memory := memories.for_evaluation(recipe, None)):
            return
        for task in tasks:
            label(task, recipe.question_field, "question_field")
            label(task, recipe.memory_scope, "memory_scope")
        memory.vectors(["The encoder loads."])
        held_out = by_stream(splits.evaluation, recipe.stream_field).keys()
        trained = by_stream(splits.train, recipe.stream_field).keys()
        given = {entry.stream for entry in memory.entries()}
        if given and not given & (held_out | trained):
            log.warning("start_memory has no effect: its entries belong to other streams.")
        if recipe.eval_memory == "trained" and not held_out & trained:
            log.warning("eval_memory=trained has no effect: evaluation has streams of its own.")

    def begin(self, tasks: Sequence[Task]) -> None:
        self.advisor = Advisor(self.recipe, tasks, self._saved() or memories.at_start(self.recipe))

    def save(self, checkpoint: Path) -> None:
        if self.advisor.memory:
            self.advisor.memory.save(checkpoint / MEMORY_FILE)

    def load(self, checkpoint: Path) -> None:
        """The file is read only when it is needed, which by default no evaluation does."""
        self._checkpoint, self.advisor = checkpoint, Advisor(self.recipe, [], None)

    def _saved(self) -> Memory | None:
        folder = self._checkpoint if self.recipe.memory else None
        return Memory.open(folder / MEMORY_FILE, self.recipe.memory_encoder) if folder else None

    def damage(self, checkpoint: Path) -> str | None:
        try:
            _ = self.recipe.memory and Memory.open(checkpoint / MEMORY_FILE)
        except UserError as error:
            return str(error)
        return None

    def for_evaluation(self, tasks: Sequence[Task]) -> Self:
        recipe, trained = self.recipe, self.advisor.memory
        if not trained and recipe.eval_memory == "trained":
            trained = self._saved()
        copy = type(self)(recipe)
        copy.advisor = Advisor(recipe, tasks, memories.for_evaluation(recipe, trained))
        return copy

    def batches(self, tasks: Sequence[Task]) -> Iterable[Sequence[Task]]:
        recipe = self.recipe
        return waves(tasks, recipe.stream_field, recipe.stream_batch) if recipe.memory else [tasks]

    def demonstrate(self, player: Player, shown: Sequence[Demonstration], key: int) -> None:
        if self.recipe.memory:
            vary_recalled_answers(player, shown, key, self._demonstrated)

    def report(self, player: Player, tasks: Sequence[Task], version: int) -> dict[str, Any]:
        if not self.recipe.expert:
            return {}
        return baselines.both(player, tasks, self.never_asking(player, tasks, version))

    def never_asking(self, player: Player, tasks: Sequence[Task], version: int) -> list[Episode]:
        """The same model with the expert away, and so with nothing to remember."""
        alone = [Briefing(task.data, cost=self.recipe.advice_cost, is_away=True) for task in tasks]
        return baselines.played_with(player, tasks, alone, version, "Never asking")

    def plot(self, run: Run, splits: Splits) -> None:
        from apprentice.advice.plots import plot_advice_rate

        if self.recipe.expert and self.recipe.has_streams:
            plot_advice_rate(run, by_stream(splits.evaluation, self.recipe.stream_field).values())
