"""What `apprentice eval` does: score a recipe's model, or a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apprentice.advice import memories
from apprentice.advice.baselines import always_ask, baselines, expert_alone, never_ask
from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.evaluation.evaluate import evaluate
from apprentice.evaluation.statistics import paired_gain, pass_at_k, summarize
from apprentice.models.hosted import hosted
from apprentice.models.openai_client import PREFIX
from apprentice.recipe import Recipe
from apprentice.recipe.reopening import as_trained, overridden
from apprentice.runs.plot import plot_cost_curve
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task
from apprentice.training.rollouts import Rollouts
from apprentice.training.setup import ready_to_play, start_from_earlier_run


@dataclass(frozen=True)
class Scored:
    score: dict[str, Any]
    episodes: list[Episode]
    recipe: Recipe
    splits: Splits


def evaluate_recipe(
    recipe: Recipe, overrides: Mapping[str, Any], k: int = 0, splits: Splits | None = None
) -> Scored:
    """The score of a recipe's model as it is, which may be a hosted one."""
    recipe = overridden(recipe, overrides)
    splits = splits or recipe.split_tasks()
    tasks, is_hosted = splits.evaluation, recipe.model.startswith(PREFIX)
    with hosted(recipe, splits) if is_hosted else ready_to_play(recipe, splits, tasks) as rollouts:
        if isinstance(rollouts, Rollouts):
            start_from_earlier_run(recipe, rollouts.load)

        def play(name: str, attempt: int | None = None) -> list[Episode]:
            return evaluate(
                rollouts, tasks, 0, memories.for_evaluation(rollouts.recipe, None), name, attempt
            )

        episodes = play("the model")
        score = _with_pass_at_k(summarize(episodes), play, k)
        if isinstance(rollouts, Rollouts):
            score |= baselines(rollouts, tasks, 0)
    return Scored(score, episodes, recipe, splits)


def evaluate_run(
    run: Run,
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
    k: int = 0,
) -> Scored:
    """A run's score, with `before` for the policy as RL began and the paired `gain`."""
    recipe, splits = as_trained(run, overrides, recipe_file)
    latest, tasks = run.checkpoint(best), splits.evaluation
    with ready_to_play(recipe, splits, tasks, run.template) as rollouts:
        before, _ = _play_checkpoint(rollouts, run.checkpoint_folder(0), tasks, "before")
        after, update = _play_checkpoint(rollouts, latest, tasks, "after")
        score = _with_pass_at_k(
            summarize(after), lambda *how: _play_checkpoint(rollouts, latest, tasks, *how)[0], k
        )
        score |= {"before": summarize(before), "gain": paired_gain(before, after)}
        score |= baselines(rollouts, tasks, update)
    return Scored(score, after, recipe, splits)


def _with_pass_at_k(
    score: dict[str, Any], play: Callable[[str, int], list[Episode]], k: int
) -> dict[str, Any]:
    if k:
        score["metrics"] |= pass_at_k([play(f"attempt {n + 1}", n) for n in range(k)])
    return score


def evaluate_costs(
    run: Run,
    costs: Sequence[float],
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
) -> list[dict[str, Any]]:
    """One model's score at each cost of advice. The curve is saved in the run folder."""
    recipe, splits = as_trained(run, overrides, recipe_file)
    folder, tasks, scores = run.checkpoint(best), splits.evaluation, []
    if not recipe.expert:
        raise UserError("--costs is for a run with an expert.")
    for cost in costs:
        recipe.with_settings(advice_cost=cost)  # a bad one is refused before any work
    with ready_to_play(recipe, splits, tasks, run.template) as rollouts:
        for cost in sorted(set(costs)):
            rollouts.recipe = rollouts.recipe.with_settings(advice_cost=cost)
            episodes, update = _play_checkpoint(rollouts, folder, tasks, f"cost {cost:g}")
            scores.append({"cost": cost, **summarize(episodes)})
        expert, model = expert_alone(rollouts, tasks), never_ask(rollouts, tasks, update)
    for score in scores:
        score["baselines"] = {"always_ask": always_ask(expert, score["cost"]), "never_ask": model}
    plot_cost_curve(run, scores)
    return scores


def _play_checkpoint(
    rollouts: Rollouts, folder: Path, tasks: Sequence[Task], name: str, attempt: int | None = None
) -> tuple[list[Episode], int]:
    recipe = rollouts.recipe
    update = rollouts.load(folder)["update"]
    trained = memories.of_checkpoint(recipe, folder) if recipe.eval_memory == "trained" else None
    memory = memories.for_evaluation(recipe, trained)
    return evaluate(rollouts, tasks, update, memory, name, attempt), update
