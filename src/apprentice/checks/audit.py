"""What `apprentice check` does."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from apprentice.agents.ability import brief
from apprentice.algorithms.credit import groups_with_signal
from apprentice.chat.json_schema import function_of
from apprentice.checks.findings import Audit, Finding
from apprentice.checks.probes import COMMONEST, Prober, Trial
from apprentice.checks.references import broken_references
from apprentice.checks.verdicts import judge, successes
from apprentice.core.progress import Progress
from apprentice.core.seeds import seed_for
from apprentice.episode import Blame
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.explanations import explanation
from apprentice.rollouts.player import Player
from apprentice.tasks import Splits, Task
from apprentice.tasks.identity import reference_of

_MEASURED = 2000
"""How many of the largest training tasks have their prompts measured, beside the held-out ones."""
_WITH_TOOLS = 8
_MOST_TURNS = 32


def audit(
    player: Player, splits: Splits, count: int, with_model: Callable[[], Player] | None = None
) -> Audit:
    """Probe `count` training tasks. No weights are read unless the model is to be tried."""
    recipe, result = player.recipe, Audit(notes=list(player.recipe.cautions()))
    largest = sorted(splits.train, key=lambda task: -len(repr(task.data)))[:_MEASURED]
    player.measure([*splits.evaluation, *splits.validation, *largest])
    misfits = {id(task) for task, _ in player.context.misfits}
    try:
        player.context.check()
    except UserError as error:
        result.findings.append(Finding("too long", str(error)))
    fitting = [task for task in splits.everything() if id(task) not in misfits]
    result.findings += filter(None, [broken_references(player, fitting)])
    tasks = _sample(recipe, [task for task in splits.train if id(task) not in misfits], count)
    # An agent's prompts show only when it plays, so its largest task takes part.
    extra = [task for task in largest[:1] if recipe.agent and task not in tasks]
    trials = _probe(player, splits, tasks + extra)
    result.findings += judge(trials)
    result.notes += _notes(player, trials)
    for trial in trials:
        for name, episode in trial.episodes.items():
            result.policies.setdefault(name, []).append(episode)
    if with_model and not misfits:
        _try_model(with_model(), tasks, result)
    return result


def _sample(recipe: Recipe, tasks: Sequence[Task], count: int) -> list[Task]:
    return random.Random(seed_for(recipe.seed, "check")).sample(tasks, min(count, len(tasks)))


def _probe(player: Player, splits: Splits, tasks: Sequence[Task]) -> list[Trial]:
    # Without abilities, since it is the recipe's own rewards that are in question.
    recipe = player.recipe.with_settings(max_turns=min(player.recipe.turn_limit, _MOST_TURNS))
    alone = replace(player, recipe=recipe, abilities=())
    prober, trials = Prober(alone, _sample(recipe, splits.train, 10_000)), []
    prober.learn_form(tasks[:3])
    with Progress(recipe.reads_terminal).bar("Probing", len(tasks)) as bar:
        for task in tasks:
            trials.append(trial := prober.try_answers(task))
            if trial.tools and sum(bool(other.guesses) for other in trials) < _WITH_TOOLS:
                prober.try_tools(trial)
            bar.advance()
    return trials


def _notes(player: Player, trials: Sequence[Trial]) -> Iterator[str]:
    if trials and not any(map(successes, trials)):
        yield (
            "No scripted attempt succeeded, so nothing shows that a right answer is paid. If the "
            "tasks have no `answer`, or it needs a special form, give the recipe a demonstrator."
        )
    crashed = [e for trial in trials for e in trial.episodes.values() if e.blame is Blame.MODEL]
    if crashed:
        yield (
            f"{len(crashed)} bad replies raised an exception, such as {crashed[0].error_type}. "
            "Training counts those as the model's failures, and stops if most episodes fail."
        )
    guesses = [trial.episodes[COMMONEST] for trial in trials if COMMONEST in trial.episodes]
    if rate := fmean([episode.outcome or 0.0 for episode in guesses] or [0.0]):
        text = guesses[0].steps[-1].text if guesses[0].steps else ""
        yield f"Baseline: always giving the most common answer, {text!r:.60}, scores {rate:.2f}."
    answers = filter(None, (reference_of(trial.task) for trial in trials))
    longest = max((len(player.chat.template.tokenizer.tokenize(a)) for a in answers), default=0)
    if longest >= player.recipe.max_turn_tokens:
        yield f"A right answer takes {longest} tokens, which max_turn_tokens would cut off."
    functions = (function_of(tool) for trial in trials for tool in trial.tools)
    for name in sorted({f["name"] for f in functions if not f.get("description")}):
        yield f"The tool {name} has no docstring, so the model is not told what it does."


def _try_model(player: Player, tasks: Sequence[Task], result: Audit) -> None:
    recipe, tasks = player.recipe, tasks[: player.recipe.tasks_per_update]
    episodes = result.policies["the model"] = player.collect(
        [brief([ability.for_evaluation(tasks) for ability in player.abilities], tasks)],
        key="check",
        attempts=recipe.group_size,
        temperature=recipe.temperature,
        version=0,
    )
    signal, tools = len(groups_with_signal(episodes)), sum(e.uses_tools for e in episodes)
    hint = "" if signal or recipe.imitates else " It has nothing to learn from: add a demonstrator."
    result.notes.append(
        f"Before any imitation, the model called a tool in {tools} of {len(episodes)} episodes, "
        f"and its rewards differed in {signal} of {len(tasks)} groups.{hint}"
    )
    result.notes += filter(None, [explanation(episodes)])
    if recipe.imitates:  # it is yet to be shown how
        return
    calling = [(e, step) for e in episodes for step in e.steps if step.called or step.malformed]
    if calling and all(step.malformed or "malformed" in step.rewards for _, step in calling):
        message = f"None of the model's {len(calling)} calls can be run. Add a demonstrator."
        result.findings.append(Finding("malformed calls", message, [calling[0][0]]))
    if all(episode.has_failed for episode in episodes):
        message = "Every episode of the model fails."
        result.findings.append(Finding("failures", message, episodes[:1]))
