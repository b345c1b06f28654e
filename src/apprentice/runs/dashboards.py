"""Copies of the metrics, for TensorBoard and for Weights & Biases."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from apprentice.core.files import remove
from apprentice.core.seeds import digest
from apprentice.errors import UserError, first_line
from apprentice.runs.run import Run

Row = Mapping[str, Any]


def scalars(row: Row) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{part}": number for part, number in value.items()}
        elif isinstance(value, int | float) and name != "update":
            flat[name] = value
    return flat


def _tensorboard(run: Run) -> Callable[[Row], None]:
    """It begins as a copy of `metrics.jsonl`, so a resume leaves no update in it twice."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    remove(run.tensorboard_folder)
    run.tensorboard_folder.mkdir()
    path = run.tensorboard_folder / f"events.out.tfevents.{time.time_ns()}"

    def write(*events: Any) -> None:
        with path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def event_of(row: Row) -> Any:
        values = [{"tag": name, "simple_value": value} for name, value in scalars(row).items()]
        return Event(wall_time=time.time(), step=row["update"], summary={"value": values})

    write(Event(wall_time=time.time(), file_version="brain.Event:2"), *map(event_of, run.metrics))
    return lambda row: write(event_of(row))


@contextmanager
def dashboards(run: Run, wandb_project: str | None) -> Iterator[list[Callable[[Row], None]]]:
    """Functions that each take an update's metrics."""
    local = _tensorboard(run)
    with _weights_and_biases(wandb_project, run) if wandb_project else nullcontext() as remote:
        yield [local, remote] if remote else [local]


@contextmanager
def _weights_and_biases(project: str, run: Run) -> Iterator[Callable[[Row], None]]:
    """Only metrics and settings are sent. A resumed run goes on under the same id."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    quiet = wandb.Settings(
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    name = digest(str(run.path), run.info["fingerprints"], run.template_file.stat().st_mtime)
    place: dict[str, Any] = {"project": project, "id": name, "name": run.path.name, "dir": run.path}
    try:
        remote = wandb.init(**place, resume="allow", settings=quiet)
    except wandb.Error as error:
        raise UserError(f"Cannot log to Weights & Biases: {first_line(error)}") from None
    with remote:
        remote.config.update(run.info["settings"], allow_val_change=True)
        remote.define_metric("*", step_metric="update")  # its own step could not go back
        yield lambda row: remote.log({"update": row["update"], **scalars(row)})
