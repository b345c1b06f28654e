"""`apprentice memory`: read and edit what an agent remembers."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from apprentice.advice.memory import Entry, Memory
from apprentice.encoder import DEFAULT_ENCODER
from apprentice.errors import UserError
from apprentice.runs.run import MEMORY_FILE, Run, memory_file
from apprentice.runs.writer import claimed
from apprentice.terminal import plain_text

memory_app = typer.Typer(help="List, add, correct and delete memories.", no_args_is_help=True)

Target = Annotated[Path, typer.Argument(help="A run folder or a memory file.")]
Number = Annotated[int, typer.Argument(help="The entry's number, from `list`.")]


@memory_app.command("list")
def list_entries(
    target: Target,
    containing: Annotated[str, typer.Option(help="Only entries with this text.")] = "",
    scope: Annotated[str | None, typer.Option(help="Only entries of this scope.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Show the entries, oldest first."""
    for entry in Memory.open(_files(target)[-1]).entries():
        words = f"{entry.question}\n{entry.text}".casefold()
        if containing.casefold() in words and scope in (None, entry.scope):
            typer.echo(json.dumps(asdict(entry)) if as_json else _line(entry))


@memory_app.command()
def add(
    target: Target,
    question: str,
    answer: str,
    scope: Annotated[str, typer.Option(help="The tasks' value of memory_scope.")] = "",
    stream: Annotated[str, typer.Option(help="The tasks' value of stream_field.")] = "",
    encoder: Annotated[str | None, typer.Option(help="The memory_encoder of a new file.")] = None,
) -> None:
    """Store an answer. A file that does not exist is created."""
    with _editing(target) as (*_, file):
        settings = Run.open(target).info["settings"] if target.is_dir() else {}
        for option, value, name in (
            ("stream", stream, "stream_field"),
            ("scope", scope, "memory_scope"),
        ):
            if settings and bool(value) != bool(settings[name]):
                raise UserError(f"With {name}={settings[name]}, no task has --{option}={value!r}.")
        memory = Memory.open(file) if target.exists() else Memory(encoder or DEFAULT_ENCODER)
        if encoder not in (None, memory.encoder):
            raise UserError(f"{target} already has the encoder {memory.encoder}.")
        entry = Entry("answer", _given(question), _given(answer), stream, scope, corrected=True)
        memory.add([entry])
        memory.save(file)
        if (served := Run(target).served_memory_file).exists():
            (memory := Memory.open(served)).add([entry])
            memory.save(served)


@memory_app.command()
def correct(target: Target, number: Number, text: str) -> None:
    """Replace an answer or a lesson. Later advice will not overwrite it."""
    _change(target, number, lambda memory, own: memory.correct(own, _given(text)))


@memory_app.command()
def delete(target: Target, number: Number) -> None:
    """Forget an entry."""
    _change(target, number, Memory.delete)


def _change(target: Path, number: int, change: Callable[[Memory, int], None]) -> None:
    """In every checkpoint that has the entry, or the best one would bring it back."""
    with _editing(target) as files:
        latest = Memory.open(files[-1])
        typer.echo(f"Was: {_line(latest.entry(number))}")
        for lesson in latest.lessons_from(latest.entry(number)):
            typer.echo(f"Deleted with it: {_line(lesson)}")
        changed = latest.entry(number)
        served = Run(target).served_memory_file
        for file in [*files, *[served] * served.exists()]:
            memory = Memory.open(file)
            for entry in list(memory.entries()):
                # Once serving has begun, its memory numbers new entries for itself.
                if _is_copy(entry, changed) if file == served else entry.id == number:
                    change(memory, entry.id or number)
                    memory.save(file)


def _is_copy(entry: Entry, of: Entry) -> bool:
    return (entry.kind, entry.key, entry.stream, entry.scope) == (
        of.kind,
        of.key,
        of.stream,
        of.scope,
    )


@contextmanager
def _editing(target: Path) -> Iterator[list[Path]]:
    """A run that is training or serving would overwrite the edit when it next saves."""
    files = _files(target)
    serving = Run(target).serving_folder if target.is_dir() else files[0].parent
    with (
        claimed(target) if target.is_dir() else nullcontext(),
        claimed(serving, "serving") if _is_served(serving) else nullcontext(),
    ):
        yield files


def _is_served(folder: Path) -> bool:
    return folder == Run(folder.parent).serving_folder and Run(folder.parent).journal_file.exists()


def _files(target: Path) -> list[Path]:
    if not target.is_dir():
        return [target.resolve()]
    memory_file(target)
    return [folder / MEMORY_FILE for folder in Run.open(target).checkpoints().values()]


def _given(text: str) -> str:
    if not text.strip():
        raise UserError("The text is empty.")
    return text.strip()


def _line(entry: Entry) -> str:
    where = "/".join(filter(None, [entry.stream, entry.scope]))
    text = f"{entry.question} -> {entry.text}" if entry.kind == "answer" else entry.text
    parts = [str(entry.id), entry.kind, f"[{where}]" if where else "", *text.split()]
    return plain_text(" ".join(filter(None, parts)))
