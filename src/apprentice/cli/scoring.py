"""What `apprentice eval` does: score a recipe's model, or a run."""

from dataclasses import replace
from typing import Any, NamedTuple

import typer

from apprentice import launch
from apprentice.cli.report import by_label
from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.evaluation.evaluate import calibrate, evaluate, for_evaluation, reported
from apprentice.evaluation.statistics import paired_gain, pass_at_k, summarize
from apprentice.recipe import Recipe
from apprentice.recipe.file import load_recipe
from apprentice.recipe.reopening import as_trained, overridden
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.tasks import Splits

Json = dict[str, Any]


class Scored(NamedTuple):
    score: Json
    episodes: list[Episode]
    recipe: Recipe
    splits: Splits


def evaluate_all(
    sources: dict[str, Run | Recipe | None],
    overrides: Json,
    file: str | None,
    best: bool,
    k: int,
    as_json: bool,
) -> tuple[Json, Json]:
    """The scores as JSON has them, and as the rows of a table. None stands for a hosted model."""
    results: dict[str, Scored] = {}
    shows_gain = as_json or len(sources) == 1  # a table of several has no row for a run's start
    for name, source in sources.items():
        if isinstance(source, Run):
            results[name] = evaluate_run(source, overrides, file, best, k, shows_gain)
        elif source:
            # Loaded again, so that what its code imports is not another target's.
            own = load_recipe(name) if len(sources) > 1 else source
            results[name] = evaluate_recipe(own, overrides, k)
        else:
            first = next(iter(results.values()))
            results[name] = evaluate_recipe(first.recipe, {"model": name}, k, first.splits)
    if len(results) > 1:
        return _side_by_side(results)
    score = results[name].score
    if not isinstance(source, Run):
        return score, {"Model": score}
    return score, by_label(source, score | {"after": score})


def _side_by_side(results: dict[str, Scored]) -> tuple[Json, Json]:
    (base, first), *others = results.items()
    scores, gains = {name: result.score for name, result in results.items()}, {}
    for name, result in others:
        if result.splits.evaluation == first.splits.evaluation:
            result.score["difference"] = paired_gain(first.episodes, result.episodes)
            gains[f"Gain of {name} over {base}"] = result.score["difference"]
        else:
            typer.echo(f"{name} and {base} were scored on different tasks.", err=True)
    return scores, scores | gains


def evaluate_recipe(
    recipe: Recipe, overrides: Json, k: int = 0, splits: Splits | None = None
) -> Scored:
    """The score of a recipe's model as it is, which may be a hosted one."""
    recipe = overridden(recipe, overrides)
    splits = splits or recipe.split_tasks()
    with launch.evaluator_for(recipe, splits) as player:
        return _play(player, recipe, splits, 0, "the model", k)


def evaluate_run(
    run: Run,
    overrides: Json,
    recipe_file: str | None = None,
    best: bool = False,
    k: int = 0,
    with_gain: bool = True,
) -> Scored:
    """A run's score, with `before` for the policy as RL began and the paired `gain`."""
    recipe, splits = as_trained(run, overrides, recipe_file)
    latest = run.checkpoint(best)
    with launch.evaluator_for(recipe, splits, run) as player:
        if with_gain:
            start = launch.load_checkpoint(player, run.checkpoint_folder(0))
            calibrate(player, splits.validation, start)
            before = evaluate(player, splits.evaluation, start, "before")
        after = _play(player, recipe, splits, launch.load_checkpoint(player, latest), "after", k)
    if with_gain:
        after.score.update(before=summarize(before), gain=paired_gain(before, after.episodes))
    return after


def _play(player: Player, recipe: Recipe, splits: Splits, update: int, name: str, k: int) -> Scored:
    calibrate(player, splits.validation, update)
    episodes, report = reported(player, tasks := splits.evaluation, update, name)
    score = summarize(episodes) | report
    if attempts := [evaluate(player, tasks, update, f"attempt {n + 1}", n) for n in range(k)]:
        score["metrics"] |= pass_at_k(attempts)
    return Scored(score, episodes, recipe, splits)


def evaluate_costs(
    run: Run, costs: list[float], overrides: Json, recipe_file: str | None, best: bool
) -> list[Json]:
    """One model's score at each cost of advice. The curve is saved in the run folder."""
    from apprentice.advice.ability import Advising
    from apprentice.advice.baselines import always_ask, expert_alone, summary_of
    from apprentice.advice.plots import plot_cost_curve

    recipe, splits = as_trained(run, overrides, recipe_file)
    folder, tasks, scores = run.checkpoint(best), splits.evaluation, []
    if not recipe.expert:
        raise UserError("--costs is for a run with an expert.")
    for cost in costs:
        recipe.with_settings(advice_cost=cost)  # a bad one is refused before any work
    with launch.evaluator_for(recipe, splits, run) as player:
        player = player.remembering()
        for cost in sorted(set(costs)):
            priced = player.recipe.with_settings(advice_cost=cost)
            player = replace(player, recipe=priced, abilities=launch.abilities_of(priced))
            update = launch.load_checkpoint(player, folder)
            calibrate(player, splits.validation, update)
            episodes = evaluate(player, tasks, update, f"cost {cost:g}")
            scores.append({"cost": cost, **summarize(episodes)})
        player = for_evaluation(player, tasks)
        (advising,) = (own for own in player.abilities if isinstance(own, Advising))
        expert = expert_alone(player, tasks)
        model = summary_of(advising.never_asking(player, tasks, update))
    for score in scores:
        score["baselines"] = {"always_ask": always_ask(expert, score["cost"]), "never_ask": model}
    means = ({**score["metrics"], **score["baselines"]}.items() for score in scores)
    points = [s | {k: v["outcome"] for k, v in own} for s, own in zip(scores, means, strict=True)]
    plot_cost_curve(run, points)
    return scores
