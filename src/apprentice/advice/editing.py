"""Changing a memory by hand, in a file or in all the copies that a run keeps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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


def entries(target: Path) -> Iterator[Entry]:
    return Memory.open(_files_of(target)[-1]).entries()


def add(
    target: Path, question: str, answer: str, scope: str, stream: str, encoder: str | None
) -> None:
    with opened(target) as (*_, file):
        settings = Run.open(target).info["settings"] if target.is_dir() else {}
        for option, value, name in (
            ("stream", stream, "stream_field"),
            ("scope", scope, "memory_scope"),
        ):
            if settings and bool(value) != bool(settings[name]):
                raise UserError(f"With {name}={settings[name]}, no task has --{option}={value!r}.")
        entry = Entry(
            "answer", _nonblank(question), _nonblank(answer), stream, scope, corrected=True
        )
        encoder = _encoder(target, encoder)
        for each in [*served_files(target), file]:
            is_new = not target.exists()
            memory = Memory(encoder or DEFAULT_ENCODER) if is_new else Memory.open(each, encoder)
            memory.add([entry])
            memory.save(each)


def correct(target: Path, number: int, text: str, encoder: str | None) -> str:
    text = _nonblank(text)
    return _change(target, number, lambda m, own: m.correct(own, text), _encoder(target, encoder))


def delete(target: Path, number: int) -> str:
    return _change(target, number, Memory.delete)


def _change(
    target: Path, number: int, change: Callable[[Memory, int], None], encoder: str | None = None
) -> str:
    """In every checkpoint that has it, or the best would bring it back. Says what was there."""
    with opened(target) as files:
        latest = Memory.open(files[-1])
        changed, served = latest.entry(number), served_files(target)
        lessons = [f"Deleted with it: {as_line(own)}" for own in latest.lessons_from(changed)]
        for file in [*served, *files]:
            memory = Memory.open(file, encoder)
            for entry in list(memory.entries()):
                # Once serving has begun, its memory numbers new entries for itself.
                if _is_copy(entry, changed) if file in served else entry.id == number:
                    change(memory, entry.id or number)
                    memory.save(file)
    return "\n".join([f"Was: {as_line(changed)}", *lessons])


def _is_copy(entry: Entry, of: Entry) -> bool:
    names = ("kind", "key", "stream", "scope", "audience")
    return all(getattr(entry, name) == getattr(of, name) for name in names)


@contextmanager
def opened(target: Path) -> Iterator[list[Path]]:
    files, run = _files_of(target), run_of(target)
    with claiming(run, also_training=target.is_dir()) if run else nullcontext():
        yield files


@contextmanager
def claiming(run: Run, also_training: bool = True) -> Iterator[None]:
    """A run that is training or serving would overwrite the edit when it next saves."""
    with (
        claimed(run.path) if also_training else nullcontext(),
        claimed(run.serving_folder, "serving") if run.serving_folder.exists() else nullcontext(),
    ):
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


def _files_of(target: Path) -> list[Path]:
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
