"""Which memory training and evaluation begin with."""

import logging
from pathlib import Path

from apprentice.advice.audiences import EVERYONE
from apprentice.advice.memory import Memory
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run, memory_file
from apprentice.settings import Settings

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
    if (earlier or given) and (entries := list(memory.entries())):
        private = sum(entry.audience != EVERYONE for entry in entries)
        log.warning(
            f"The memory begins with {len(entries)} entries of an earlier run. {private} of them "
            "are private, and training does not see those."
        )
    return memory


def warn_of_leaving(start_from: str) -> None:
    if (earlier := _memories_of(start_from)) and (count := sum(1 for _ in earlier[0].entries())):
        log.warning("memory is off, so %d entries stay behind in start_from.", count)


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
    is_new = not file.exists()
    memory = Memory.open(checkpoint / MEMORY_FILE if is_new else file, settings.memory_encoder)
    if is_new:
        memory.branch()
    memory.save(file)
    memory.vectors(["The encoder loads."])
    return memory


def _as_given(settings: Settings) -> Memory:
    if not settings.start_memory:
        return Memory(settings.memory_encoder)
    return Memory.open(memory_file(settings.start_memory), settings.memory_encoder).as_start()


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
