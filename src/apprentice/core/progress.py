"""A progress bar on a terminal, and plain lines in a log file."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10


class Bar:
    def __init__(self, bar: rich.progress.Progress, name: str, total: int, done: int):
        self._bar, self.console = bar, bar.console
        self._id = bar.add_task(name, total=total, completed=done, note="")
        self._printed = time.monotonic()

    def advance(self, note: str = "") -> None:
        self._bar.update(self._id, advance=1, note=note)
        task = self._bar.tasks[0]
        due = task.finished or time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES
        if self._bar.disable and due:
            self._printed = time.monotonic()
            left = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            parts = (f"{task.description} {task.completed:.0f}/{task.total:.0f}", note, left)
            self._bar.console.out("  ".join(filter(None, parts)), highlight=False)


class Progress:
    def __init__(self, reads_terminal: bool = False) -> None:
        # A bar that redraws itself would wipe out what a person is typing.
        live = False if reads_terminal else None
        self.console = Console(stderr=True, force_terminal=live)

    @contextmanager
    def bar(self, name: str, total: int, done: int = 0) -> Iterator[Bar]:
        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<20}"),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[note]}"),
            console=self.console,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not (self.console.is_terminal or self.console.is_jupyter),
        )
        with bar:
            yield Bar(bar, name, total, done)
