"""Changing a memory by hand, in a file or in all the copies that a run keeps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path

from apprentice.advice.audiences import EVERYONE
from apprentice.advice.memory import Entry, Memory
from apprentice.advice.memory_format import run_served_from
from apprentice.core.text import plain_text
from apprentice.errors import UserError
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run, memory_file
from apprentice.runs.writer import claimed
from apprentice.settings import DEFAULT_ENCODER

_CONTENT = attrgetter("kind", "key", "stream", "scope", "audience")


def entries(target: Path) -> Iterator[Entry]:
    return Memory.open(files_of(target)[-1]).entries()


def add(
    target: Path, question: str, answer: str, scope: str, stream: str, encoder: str | None
) -> None:
    with claiming(target):
        settings = Run.open(target).info["settings"] if target.is_dir() else {}
        given = [("stream", stream, "stream_field"), ("scope", scope, "memory_scope")]
        for option, value, name in given:
            if settings and bool(value) != bool(settings[name]):
                raise UserError(f"With {name}={settings[name]}, no task has --{option}={value!r}.")
        question, answer = _nonblank(question), _nonblank(answer)
        entry = Entry("answer", question, answer, stream, scope, corrected=True)
        encoder = _encoder(target, encoder)
        for each in [*served_files(target), files_of(target)[-1]]:
            is_new = not target.exists()
            memory = Memory(encoder or DEFAULT_ENCODER) if is_new else Memory.open(each, encoder)
            memory.add([entry])
            memory.save(each)


def change(target: Path, number: int, text: str | None, encoder: str | None = None) -> str:
    """Correct an entry, or with no text delete it. Says what was there.

    This is done in every checkpoint that has it, or the best would bring it back.
    """
    if text is not None:
        text, encoder = _nonblank(text), _encoder(target, encoder)
    with claiming(target):
        served, files = served_files(target), files_of(target)
        changed = (latest := Memory.open(files[-1])).entry(number)
        lessons = [f"Deleted with it: {as_line(own)}" for own in latest.lessons_from(changed)]
        for file in [*served, *files]:
            memory = Memory.open(file, encoder)
            # Once serving has begun, its memory numbers new entries for itself.
            identity = _CONTENT if file in served else attrgetter("id")
            for entry in [e for e in memory.entries() if identity(e) == identity(changed)]:
                if text:
                    memory.correct(entry.id or number, text)
                else:
                    memory.forget([entry, *memory.lessons_from(entry)])
                memory.save(file)
    return "\n".join([f"Was: {as_line(changed)}", *lessons])


@contextmanager
def claiming(target: Path) -> Iterator[None]:
    """A run that is training or serving would overwrite the edit when it next saves."""
    with ExitStack() as stack:
        if (run := run_of(target)) and target.is_dir():
            stack.enter_context(claimed(run.path))
        if run and run.serving_folder.exists():
            stack.enter_context(claimed(run.serving_folder, "serving"))
        yield


def run_of(target: Path) -> Run | None:
    return Run.open(target) if target.is_dir() else run_served_from(target)


def _encoder(target: Path, given: str | None) -> str | None:
    """A run knows where its encoder is today, and a memory only where it was."""
    if given:
        return str(Path(given).resolve()) if Path(given).is_dir() else given
    run = run_of(target)
    return run.info["settings"]["memory_encoder"] if run else None


def served_files(target: Path) -> list[Path]:
    """It is edited first, since one of format 1 is read beside the checkpoints."""
    file = Run(target).served_memory_file
    return [file] if file.exists() else []


def files_of(target: Path) -> list[Path]:
    if not target.is_dir():
        return [target.resolve()]
    memory_file(target)
    return [folder / MEMORY_FILE for folder in Run.open(target).checkpoints().values()]


def _nonblank(text: str) -> str:
    if not text.strip():
        raise UserError("The text is empty.")
    return text.strip()


def as_line(entry: Entry) -> str:
    where = "/".join(filter(None, [entry.stream, entry.scope]))
    text = f"{entry.question} -> {entry.text}" if entry.kind == "answer" else entry.text
    private = [] if entry.audience == EVERYONE else [f"({entry.audience})"]
    parts = [str(entry.id), entry.kind, f"[{where}]" if where else "", *private, *text.split()]
    return plain_text(" ".join(filter(None, parts)))
