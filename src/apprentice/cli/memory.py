"""`apprentice memory`: read and edit what an agent remembers."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from apprentice.advice.audiences import EVERYONE
from apprentice.advice.memory import Entry, Memory
from apprentice.advice.memory_format import run_served_from
from apprentice.core.text import plain_text
from apprentice.errors import UserError
from apprentice.models.encoder import DEFAULT_ENCODER
from apprentice.runs.run import MEMORY_FILE, Run, memory_file
from apprentice.runs.writer import claimed

memory_app = typer.Typer(help="Read and edit what an agent remembers.", no_args_is_help=True)

Target = Annotated[Path, typer.Argument(help="A run folder or a memory file.")]
Number = Annotated[int, typer.Argument(help="The entry's number, from `list`.")]
Encoder = Annotated[
    str | None, typer.Option(help="Where the encoder is, if it has moved or the file is new.")
]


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
    encoder: Encoder = None,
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
        entry = Entry("answer", _given(question), _given(answer), stream, scope, corrected=True)
        encoder = _encoder(target, encoder)
        for each in [*_served(target), file]:
            is_new = not target.exists()
            memory = Memory(encoder or DEFAULT_ENCODER) if is_new else Memory.open(each, encoder)
            memory.add([entry])
            memory.save(each)


@memory_app.command()
def correct(target: Target, number: Number, text: str, encoder: Encoder = None) -> None:
    """Replace an answer or a lesson. Later advice will not overwrite it."""
    text = _given(text)
    _change(target, number, lambda m, own: m.correct(own, text), _encoder(target, encoder))


@memory_app.command()
def delete(target: Target, number: Number) -> None:
    """Forget an entry."""
    _change(target, number, Memory.delete)
    if _run_of(target):
        typer.echo("To remove its text from episodes and the journal too, use `memory erase`.")


@memory_app.command()
def share(target: Target) -> None:
    """Give every caller the entries that were served by an earlier version."""
    from apprentice.serving.journal import Journal

    with _editing(target) as files:
        counts = [0]
        for file in [*_served(target), *files]:
            if count := (memory := Memory.open(file)).share_unreviewed():
                counts.append(count)
                memory.save(file)
        if (run := _run_of(target)) and run.journal_file.exists():
            with closing(Journal(run.journal_file)) as journal:
                journal.share_unreviewed()
    typer.echo(f"Entries shared: {max(counts)}.")


@memory_app.command()
def erase(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    text: str,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count where it is.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the model is, if it has moved.")] = None,
) -> None:
    """Remove a text from every memory, the journal and the recorded episodes, for good."""
    from apprentice.engine.weights import loading
    from apprentice.serving.erasing import Erasure

    source, erasure = Run.open(run), Erasure(text, dry_run)
    model = model or source.info["settings"]["model"]
    chat = loading.load_chat(model, loading.load_config(model), None, source.template)
    with _claiming(source):
        counts = erasure.of_run(source, chat.template.tokenizer)
    typer.echo(
        f"{'Found in' if dry_run else 'Erased from'} {counts['entries']} entries of memories, "
        f"{counts['records']} records of the journal and {counts['episodes']} episodes."
    )
    if left := [] if dry_run else list(erasure.left_in(source)):
        raise UserError(f"The text is still in {', '.join(map(str, left))}.")


def _change(
    target: Path, number: int, change: Callable[[Memory, int], None], encoder: str | None = None
) -> None:
    """In every checkpoint that has the entry, or the best one would bring it back."""
    with _editing(target) as files:
        latest = Memory.open(files[-1])
        typer.echo(f"Was: {_line(latest.entry(number))}")
        for lesson in latest.lessons_from(latest.entry(number)):
            typer.echo(f"Deleted with it: {_line(lesson)}")
        changed = latest.entry(number)
        served = _served(target)
        for file in [*served, *files]:
            memory = Memory.open(file, encoder)
            for entry in list(memory.entries()):
                # Once serving has begun, its memory numbers new entries for itself.
                if _is_copy(entry, changed) if file in served else entry.id == number:
                    change(memory, entry.id or number)
                    memory.save(file)


def _is_copy(entry: Entry, of: Entry) -> bool:
    names = ("kind", "key", "stream", "scope", "audience")
    return all(getattr(entry, name) == getattr(of, name) for name in names)


@contextmanager
def _editing(target: Path) -> Iterator[list[Path]]:
    files, run = _files(target), _run_of(target)
    with _claiming(run, also_training=target.is_dir()) if run else nullcontext():
        yield files


@contextmanager
def _claiming(run: Run, also_training: bool = True) -> Iterator[None]:
    """A run that is training or serving would overwrite the edit when it next saves."""
    with (
        claimed(run.path) if also_training else nullcontext(),
        claimed(run.serving_folder, "serving") if run.serving_folder.exists() else nullcontext(),
    ):
        yield


def _run_of(target: Path) -> Run | None:
    return Run.open(target) if target.is_dir() else run_served_from(target)


def _encoder(target: Path, given: str | None) -> str | None:
    """A run knows where its encoder is today, and a memory only where it was."""
    if given:
        return str(Path(given).resolve()) if Path(given).is_dir() else given
    run = _run_of(target)
    return run.info["settings"]["memory_encoder"] if run else None


def _served(target: Path) -> list[Path]:
    """It is edited first, since one of format 1 is read beside the checkpoints."""
    file = Run(target).served_memory_file
    return [file] if file.exists() else []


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
    private = [] if entry.audience == EVERYONE else [f"({entry.audience})"]
    parts = [str(entry.id), entry.kind, f"[{where}]" if where else "", *private, *text.split()]
    return plain_text(" ".join(filter(None, parts)))
