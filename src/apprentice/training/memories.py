"""Which memory training and evaluation begin with."""

from __future__ import annotations

import logging
from pathlib import Path

from apprentice.advice.experts import chosen_expert
from apprentice.advice.memory import Memory
from apprentice.errors import UserError
from apprentice.runs.run import MEMORY_FILE, memory_file
from apprentice.settings import Settings
from apprentice.tasks import Splits
from apprentice.tasks.streams import by_stream, label

log = logging.getLogger(__name__)


def at_start(settings: Settings) -> Memory | None:
    if not settings.memory:
        return None
    if not settings.start_memory:
        return Memory(settings.memory_encoder)
    return _open(memory_file(settings.start_memory), settings).as_start()


def of_checkpoint(settings: Settings, folder: Path) -> Memory | None:
    return _open(folder / MEMORY_FILE, settings) if settings.memory else None


def for_evaluation(settings: Settings, trained: Memory | None) -> Memory | None:
    """Always a copy, so that nothing an evaluation learns reaches training."""
    if trained and settings.eval_memory == "trained":
        return trained.as_start()
    return at_start(settings)


def for_serving(settings: Settings, checkpoint: Path, file: Path) -> Memory | None:
    if not settings.memory:
        return None
    if not file.exists():
        _open(checkpoint / MEMORY_FILE, settings).as_start().save(file)
    memory = _open(file, settings)
    memory.vectors(["The encoder loads."])
    return memory


def check(settings: Settings, splits: Splits) -> None:
    """Find what would stop the memory or the expert, before any weights are read."""
    tasks = [*splits.train, *splits.validation, *splits.evaluation]
    if settings.expert:
        chosen_expert(settings.expert)
    for task in tasks if settings.expert == "dataset" else ():
        label(task, "answer", "expert=dataset")
    for task in splits.train if settings.curriculum else ():
        label(task, settings.curriculum_field, "curriculum_field")
    if not (memory := at_start(settings)):
        return
    for task in tasks:
        label(task, settings.question_field, "question_field")
        label(task, settings.memory_scope, "memory_scope")
    memory.vectors(["The encoder loads."])
    held_out = by_stream(splits.evaluation, settings.stream_field).keys()
    trained = by_stream(splits.train, settings.stream_field).keys()
    if memory.streams() and not memory.streams() & (held_out | trained):
        log.warning("start_memory has no effect: its entries belong to other streams.")
    if settings.eval_memory == "trained" and not held_out & trained:
        log.warning("eval_memory=trained has no effect: evaluation has streams of its own.")


def _open(file: Path, settings: Settings) -> Memory:
    memory = Memory.open(file)
    wanted = settings.memory_encoder
    if memory.encoder != wanted and not memory.move_encoder(wanted):
        raise UserError(f"The vectors in {file} need memory_encoder={memory.encoder}.")
    return memory
