"""Which memory training and evaluation begin with."""

import logging
from pathlib import Path

from apprentice.advice.audiences import EVERYONE
from apprentice.advice.experts import chosen_expert
from apprentice.advice.memory import Memory
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run, memory_file
from apprentice.settings import Settings
from apprentice.tasks import Splits
from apprentice.tasks.streams import by_stream, label

log = logging.getLogger(__name__)


def at_start(settings: Settings) -> Memory | None:
    """Training's, with all that `start_from` and `start_memory` learned, also while served."""
    if not settings.memory:
        return None
    earlier = _memories_of(settings.start_from)
    memory, encoder = _as_given(settings), settings.memory_encoder
    if given := _memories_of(settings.start_memory):
        memory = _joined(given, encoder).as_start()
    if earlier:
        # They keep their places in their streams, or a task would be shown its own answer.
        others, memory = list(memory.entries()), _joined(earlier, encoder)
        memory.add(others)
    if (earlier or given) and (audiences := [entry.audience for entry in memory.entries()]):
        log.warning(
            "The memory begins with %d entries of an earlier run. %d of them are private, and "
            "training does not see those.",
            len(audiences),
            len(audiences) - audiences.count(EVERYONE),
        )
    return memory


def warn_of_leaving(start_from: str) -> None:
    if (earlier := _memories_of(start_from)) and (count := sum(1 for _ in earlier[0].entries())):
        log.warning("memory is off, so %d entries stay behind in start_from.", count)


def of_checkpoint(settings: Settings, folder: Path) -> Memory | None:
    return _open(folder / MEMORY_FILE, settings) if settings.memory else None


def for_evaluation(settings: Settings, trained: Memory | None) -> Memory | None:
    """Always a copy, so that nothing an evaluation learns reaches training.

    What an earlier run learns while it is served is left out: it changes from one evaluation to
    the next, and holds the answers of harvested tasks.
    """
    if trained and settings.eval_memory == "trained":
        return trained.as_start()
    return _as_given(settings) if settings.memory else None


def for_serving(settings: Settings, checkpoint: Path, file: Path) -> Memory | None:
    if not settings.memory:
        return None
    if file.exists():
        memory = _open(file, settings)
    else:
        (memory := _open(checkpoint / MEMORY_FILE, settings)).branch()
    memory.save(file)
    memory.vectors(["The encoder loads."])
    return memory


def check(settings: Settings, splits: Splits) -> None:
    """Find what would stop the memory or the expert, before any weights are read."""
    tasks = [*splits.train, *splits.validation, *splits.evaluation]
    if settings.expert:
        chosen_expert(settings.expert)
    for task in tasks if settings.expert == "dataset" else ():
        label(task, "answer", "expert=dataset")
    if not (memory := for_evaluation(settings, None)):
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


def _as_given(settings: Settings) -> Memory:
    if not settings.start_memory:
        return Memory(settings.memory_encoder)
    return _open(memory_file(settings.start_memory), settings).as_start()


def _memories_of(folder: str | None) -> list[Memory]:
    """A run's served memory and its trained one. A resume needs neither, so the run may be gone."""
    if not (folder and (run := Run(Path(folder))).checkpoints()):
        return []
    files = (run.served_memory_file, run.checkpoint() / MEMORY_FILE)
    return [Memory.open(file) for file in files if file.exists()]


def _joined(memories: list[Memory], encoder: str) -> Memory:
    first, *trained = memories
    if first.encoder != encoder and not first.move_encoder(encoder):
        first.encode_again(encoder)
    for memory in trained:
        first.catch_up(memory)
    return first


def _open(file: Path, settings: Settings) -> Memory:
    return Memory.open(file, settings.memory_encoder)
