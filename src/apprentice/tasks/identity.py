"""A task's right answer, and what makes two tasks the same."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from apprentice.core.seeds import digest
from apprentice.core.values import is_empty
from apprentice.tasks.task import Task

_REFERENCES = """answer answers solution label target expected ground_truth reward_model""".split()
_BOOKKEEPING = frozenset(
    """id _id idx index qid uid uuid guid task_id question_id problem_id example_id sample_id
    instance_id record_id row_id extra_info split""".split()
)

Key = Callable[[Task], str]


def reference_field(task: Task) -> str | None:
    """Where the right answer is, under a usual name or where verl puts it."""
    present = [name for name in _REFERENCES if name in task.data]
    return next((n for n in present if task.data[n] is not None), next(iter(present), None))


def reference_of(task: Task) -> str | None:
    value = task.data.get(reference_field(task) or "")
    for name in ("ground_truth", "target"):
        value = value.get(name, value) if isinstance(value, Mapping) else value
    if isinstance(value, list | tuple):
        value = value[0] if value else None
    return str(value) if isinstance(value, str | int | float) and not is_blank(value) else None


def is_blank(value: object) -> bool:
    if isinstance(value, Mapping) and "ground_truth" in value:
        return is_blank(value["ground_truth"])
    if isinstance(value, list | tuple):
        return all(map(is_blank, value))
    return is_empty(value)


def _question(task: Task) -> str:
    """Kept on the task, since the split, its record and the search for overlap each need it."""
    if not (key := vars(task).get("_question")):
        key = _key(task, {*_BOOKKEEPING, reference_field(task)}) or _question_and_answer(task)
        vars(task)["_question"] = key
    return key


def _question_and_answer(task: Task) -> str:
    return _key(task, _BOOKKEEPING) or _everything(task)


def _everything(task: Task) -> str:
    return _key(task, {"split"})


KEYS: tuple[Key, ...] = (_question, _question_and_answer, _everything)
"""From coarse to fine. None depends on letter case, spacing or the order of fields."""


def telling_apart(tasks: Sequence[Task], more_than: float = 1) -> tuple[Key, list[str]]:
    """The coarsest key that finds enough kinds of task, and each task's value of it.

    A game's tasks may differ only in their hidden answer, or in an id that seeds them.
    """
    for key in KEYS:
        if len(set(values := list(map(key, tasks)))) > more_than:
            break
    return key, values


def alike(tasks: Sequence[Task], question_field: str) -> list[str]:
    """For each task a key that its copies share, also under another ticket number or date."""
    keys, askers = telling_apart(tasks)[1], defaultdict(list)
    for task, key in zip(tasks, keys, strict=True):
        if not is_blank(question := task.data.get(question_field)):
            askers[repr(_plain(question))].append(key)
    # A question that many tasks share, such as "Is this spam?", is not what tells them apart.
    rare = ((min(own), own) for own in askers.values() if len(own) <= len(tasks) / 20)
    joined = {key: first for first, own in rare for key in own}
    return [joined.get(key, key) for key in keys]


def _key(task: Task, without: Collection[Any]) -> str:
    fields = {k: v for k, v in task.data.items() if str(k).casefold() not in without}
    return digest(_plain(fields)) if fields else ""


def _plain(value: object) -> object:
    if isinstance(value, str) or not isinstance(value, Mapping | list | tuple):
        return " ".join(str(value).casefold().split())
    if isinstance(value, Mapping):
        pairs = [(str(k).casefold(), _plain(v)) for k, v in value.items() if v is not None]
        return sorted(pairs, key=itemgetter(0))
    return list(map(_plain, value))
