"""Tasks whose right answer is missing, so that every reply to them would count as wrong."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from apprentice.checks.findings import Finding
from apprentice.errors import BrokenReference
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import reciting
from apprentice.tasks import Task
from apprentice.tasks.identity import is_blank, reference_field

_MOST_FIELDS = 8
REFUSED, BLANK = "broken reference", "blank reference"


def broken_references(player: Player, tasks: Sequence[Task]) -> Finding | None:
    """A blank field may be harmless, so one such task is answered to see what its grader says."""
    if player.recipe.score_group:  # its tasks need no answer
        return None
    blank = defaultdict(list)
    for task in {id(task): task for task in tasks}.values():
        for name in (name for name, value in task.data.items() if is_blank(value)):
            blank[name].append(task)
    recipe = player.recipe.with_settings(max_turns=2)
    alone, found = replace(player, recipe=recipe, abilities=()), None
    likeliest_first = sorted(blank.items(), key=lambda item: not _is_reference(*item))
    fields = likeliest_first[:_MOST_FIELDS]
    speakers = [reciting(player.chat, [str(own[0].data[name])]) for name, own in fields]
    episodes = alone.script([own[0] for _, own in fields], speakers.__getitem__)
    for (name, own), episode in zip(fields, episodes, strict=True):
        ids = ", ".join(repr(task.id) for task in own[:5])
        message = (
            f"{len(own)} tasks have no right answer: {name!r} is empty, None or NaN in task {ids}. "
            "Fix them, or leave them out."
        )
        if episode.error_type == BrokenReference.__name__:
            return Finding(REFUSED, message, [episode])
        if _is_reference(name, own) and any(not is_blank(t.data.get(name)) for t in tasks):
            found = Finding(BLANK, message, [episode])
    return found


def _is_reference(name: str, tasks: Sequence[Task]) -> bool:
    field = reference_field(tasks[0])
    return field is not None and field.casefold() == str(name).casefold()
