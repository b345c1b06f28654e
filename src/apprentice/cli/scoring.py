"""What `apprentice eval` does: score a recipe's model, or a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from apprentice import launch
from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.evaluation.evaluate import baselines, evaluate
from apprentice.evaluation.statistics import paired_gain, pass_at_k, summarize
from apprentice.recipe import Recipe
from apprentice.recipe.reopening import as_trained, overridden
from apprentice.rollouts.player import Player
from apprentice.runs.plot import plot_cost_curve
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task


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
    with launch.evaluator_for(recipe, splits) as player:
        episodes = evaluate(player, tasks := splits.evaluation, 0, "the model")
        score = _score(player, tasks, 0, episodes, k)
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
    with launch.evaluator_for(recipe, splits, run) as player:
        before = evaluate(
            player, tasks, launch.load_checkpoint(player, run.checkpoint_folder(0)), "before"
        )
        after = evaluate(player, tasks, update := launch.load_checkpoint(player, latest), "after")
        score = _score(player, tasks, update, after, k)
    score |= {"before": summarize(before), "gain": paired_gain(before, after)}
    return Scored(score, after, recipe, splits)


def _score(
    player: Player, tasks: Sequence[Task], update: int, episodes: list[Episode], k: int
) -> dict[str, Any]:
    score = summarize(episodes)
    if attempts := [evaluate(player, tasks, update, f"attempt {n + 1}", n) for n in range(k)]:
        score["metrics"] |= pass_at_k(attempts)
    # Baselines are scripted in a model's own tokens, which a hosted model does not show.
    return score | (baselines(player, tasks, update) if player.format else {})


def evaluate_costs(
    run: Run,
    costs: Sequence[float],
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
) -> list[dict[str, Any]]:
    """One model's score at each cost of advice. The curve is saved in the run folder."""
    from apprentice.advice.baselines import always_ask, expert_alone, never_ask

    recipe, splits = as_trained(run, overrides, recipe_file)
    folder, tasks, scores = run.checkpoint(best), splits.evaluation, []
    if not recipe.expert:
        raise UserError("--costs is for a run with an expert.")
    for cost in costs:
        recipe.with_settings(advice_cost=cost)  # a bad one is refused before any work
    with launch.evaluator_for(recipe, splits, run) as player:
        for cost in sorted(set(costs)):
            priced = player.recipe.with_settings(advice_cost=cost)
            player = replace(player, recipe=priced, abilities=launch.abilities_of(priced))
            update = launch.load_checkpoint(player, folder)
            scores.append(
                {"cost": cost, **summarize(evaluate(player, tasks, update, f"cost {cost:g}"))}
            )
        expert, model = expert_alone(player, tasks), never_ask(player, tasks, update)
    for score in scores:
        score["baselines"] = {"always_ask": always_ask(expert, score["cost"]), "never_ask": model}
    plot_cost_curve(run, scores)
    return scores
