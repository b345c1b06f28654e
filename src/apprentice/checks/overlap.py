"""Tasks that are both trained on and held out."""

from __future__ import annotations

from apprentice.seeds import digest
from apprentice.tasks import Splits, Task

_BOOKKEEPING = {"id", "_id", "idx", "index", "extra_info"}


def shared_tasks(splits: Splits) -> str | None:
    """Tasks count as the same when only names, numbering, letter case or spacing differ."""
    held_out = [*splits.evaluation, *splits.validation]
    for with_id in (False, True):
        trained = {_content(task, with_id): task for task in splits.train}
        # Where most tasks are alike, their ids must be what sets them apart, as seeds do.
        if len(trained) > len(splits.train) / 2:
            break
    twins = [(t, trained[key]) for t in held_out if (key := _content(t, with_id)) in trained]
    if not twins:
        return None
    return (
        f"{len(twins)} of {len(held_out)} held-out tasks are shared with training, so scores will "
        f"be too high. Held-out task {twins[0][0].id!r} is training task {twins[0][1].id!r}."
    )


def _content(task: Task, with_id: bool) -> str:
    fields = {
        str(name): " ".join(value.casefold().split()) if isinstance(value, str) else value
        for name, value in task.data.items()
        if name != "split"
    }
    own = {name: value for name, value in fields.items() if name.casefold() not in _BOOKKEEPING}
    return digest(sorted((fields if with_id or not own else own).items()))
