"""Tasks that arrive in order. Each stream has a memory of its own."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, zip_longest

from apprentice.core.seeds import shuffled
from apprentice.errors import UserError
from apprentice.tasks.task import Task

_A_FEW = 3


def label(task: Task, field: str | None, setting: str) -> str:
    """A task's value of the field that a setting names."""
    if field is None:
        return ""
    if task.data.get(field) is None:
        raise UserError(
            f"Task {task.id!r} has no {field!r}, which {setting} names. "
            f"Its fields are: {', '.join(map(str, task.data))}."
        )
    return str(task.data[field]).encode(errors="replace").decode()


def by_stream(tasks: Sequence[Task], field: str | None) -> dict[str, list[Task]]:
    streams = defaultdict(list)
    for task in tasks:
        streams[label(task, field, "stream_field")].append(task)
    return dict(streams)


def starts(tasks: Sequence[Task], field: str | None, size: int | None) -> list[Task]:
    """`size` tasks, taken evenly from the start of each stream."""
    abreast = chain.from_iterable(zip_longest(*by_stream(tasks, field).values()))
    return list(islice(filter(None, abreast), size))


def long_starts(tasks: Sequence[Task], field: str | None, size: int) -> list[Task]:
    """`size` tasks from a few streams, since a memory shows its worth only in a long stretch."""
    chosen: list[Task] = []
    for number, stream in enumerate(by_stream(tasks, field).values()):
        if len(chosen) >= size and number >= _A_FEW:
            break
        chosen += stream
    return starts(chosen, field, size)


def waves(tasks: Sequence[Task], field: str | None, batch: int) -> Iterator[list[Task]]:
    """The next `batch` tasks of every stream, again and again."""
    streams = list(by_stream(tasks, field).values())
    for start in count(0, batch):
        if not (streams := [stream for stream in streams if start < len(stream)]):
            return
        yield [task for stream in streams for task in stream[start : start + batch]]


def in_turn(tasks: Sequence[Task], field: str | None, lanes: int, seed: int) -> Iterator[Task]:
    """Epoch after epoch, `lanes` streams side by side. When one ends, the next takes its lane."""
    streams = list(by_stream(tasks, field).values())
    for epoch in count():
        waiting = map(iter, shuffled(streams, seed, "streams", epoch))
        running = deque(islice(waiting, lanes))
        while running:
            if task := next(running[0], None):
                running.rotate(-1)
                yield task
            else:
                running.popleft()
                running.extendleft(islice(waiting, 1))
