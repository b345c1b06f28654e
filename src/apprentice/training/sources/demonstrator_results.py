"""How well a demonstrator does, and whether that is better than saying nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from apprentice.agents.policy import Speaker
from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import demonstrating, reciting
from apprentice.tasks import Task


@dataclass(frozen=True)
class Result:
    task: Task
    answer: str
    outcome: float | None
    other_scores: dict[str, float]
    """A game may pay only its roles, and an environment only its steps."""

    @classmethod
    def of(cls, task: Task, episode: Episode) -> Result:
        answer = episode.messages[-1]["content"] if episode.messages else ""
        if episode.outcome is None or episode.error:
            return cls(task, answer, None, {})
        outcome = episode.outcome_before_costs
        # Pay for calls is left out, since a demonstrator that is always wrong earns it too.
        paid = sum(
            step.reward - (step.rewards.get("process", 0.0) if step.called else 0.0)
            for step in episode.steps
        )
        return cls(task, answer, outcome, {"": outcome + paid, **episode.role_outcomes})

    def beats(self, empty: Result) -> bool:
        if self.outcome is None:
            return False
        ours, theirs = self.other_scores, empty.other_scores
        if empty.outcome is None:  # the grader has nothing to say of an empty answer
            return any([self.outcome, *ours.values()])
        return self.outcome > empty.outcome or any(
            ours[name] > theirs.get(name, empty.outcome) for name in ours
        )


def verdict(player: Player, results: Sequence[Result]) -> str:
    """A line with the mean outcome. If no result beats an empty answer, the run stops."""
    scored = [result for result in results if result.outcome is not None]
    if not scored:
        return f"None of the demonstrator's {len(results)} episodes has an outcome."
    mean = fmean(result.outcome or 0.0 for result in scored)
    line = f"The demonstrator's mean outcome is {mean:.3f}, in {len(scored)} scored episodes."
    best, *others = sorted(scored, key=lambda result: -(result.outcome or 0.0))
    # A grader may cost money, and the best result nearly always settles the matter.
    if _any_beats_nothing(player, [best]) or _any_beats_nothing(player, others):
        return line
    raise UserError(
        f"{line} None of them beats an empty answer, so the demonstrator or the grader is wrong. "
        f"On task {best.task.id!r}, its last reply was {best.answer!r:.200}, with the outcome "
        f"{best.outcome:g}. `apprentice check` shows what the grader pays for."
    )


def _any_beats_nothing(player: Player, results: Sequence[Result]) -> bool:
    tasks = [result.task for result in results]
    if not player.recipe.score_group:
        empty = player.script(tasks, lambda _: reciting(player.chat, [""]))
        return any(map(Result.beats, results, map(Result.of, tasks, empty)))

    def speaker(number: int) -> Speaker:
        if number % 2:
            return reciting(player.chat, [""])
        return demonstrating(player.recipe, player.chat, tasks[number // 2])

    # Outcomes that rank a group can be compared only within it.
    played = player.script(tasks, speaker, attempts=2)
    shown, nothing = (map(Result.of, tasks, played[first::2]) for first in (0, 1))
    return any(map(Result.beats, shown, nothing))
