"""`apprentice memory`: read and edit what an agent remembers."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from apprentice.cli.collector import preload
from apprentice.cli.options import RunFolder
from apprentice.errors import UserError
from apprentice.runs.run import Run

memory_app = typer.Typer(help="Read and edit what an agent remembers.", no_args_is_help=True)

Target = Annotated[Path, Argument(help="A run folder or a memory file.")]
Number = Annotated[int, Argument(help="The entry's number, from `list`.")]
Encoder = Annotated[
    str | None, Option(help="Where the encoder is, if it moved or the file is new.")
]


@memory_app.command("list")
def list_entries(
    target: Target,
    containing: Annotated[str, Option(help="Only entries with this text.")] = "",
    scope: Annotated[str | None, Option(help="Only entries of this scope.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Show the entries, oldest first."""
    from apprentice.advice import editing

    for entry in editing.entries(target):
        words = f"{entry.question}\n{entry.text}".casefold()
        if containing.casefold() in words and scope in (None, entry.scope):
            typer.echo(json.dumps(asdict(entry)) if as_json else editing.as_line(entry))


@memory_app.command()
def add(
    target: Target,
    question: str,
    answer: str,
    scope: Annotated[str, Option(help="The tasks' value of memory_scope.")] = "",
    stream: Annotated[str, Option(help="The tasks' value of stream_field.")] = "",
    encoder: Encoder = None,
) -> None:
    """Store an answer. A file that does not exist is created."""
    from apprentice.advice import editing

    editing.add(target, question, answer, scope, stream, encoder)


@memory_app.command()
def correct(target: Target, number: Number, text: str, encoder: Encoder = None) -> None:
    """Replace an answer or a lesson. Later advice will not overwrite it."""
    from apprentice.advice import editing

    typer.echo(editing.change(target, number, text, encoder))


@memory_app.command()
def delete(target: Target, number: Number) -> None:
    """Forget an entry."""
    from apprentice.advice import editing

    typer.echo(editing.change(target, number, None))
    if editing.run_of(target):
        typer.echo("To remove its text from episodes and the journal too, use `memory erase`.")


@memory_app.command()
def share(target: Target) -> None:
    """Give every caller the entries that were served by an earlier version."""
    from apprentice.advice import editing
    from apprentice.advice.memory import Memory
    from apprentice.serving.journal import Journal

    with editing.claiming(target):
        counts = [0]
        for file in [*editing.served_files(target), *editing.files_of(target)]:
            if count := (memory := Memory.open(file)).share_unreviewed():
                counts.append(count)
                memory.save(file)
        if (run := editing.run_of(target)) and run.journal_file.exists():
            with closing(Journal(run.journal_file)) as journal:
                journal.share_unreviewed()
    typer.echo(f"Entries shared: {max(counts)}.")


@memory_app.command()
def erase(
    run: RunFolder,
    text: str,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count where it is.")] = False,
    model: Annotated[str | None, Option(help="Where the model is, if it has moved.")] = None,
) -> None:
    """Remove a text from every memory, the journal and the recorded episodes, for good."""
    preload("apprentice.engine.weights.loading")
    from apprentice.advice import editing
    from apprentice.engine.weights import loading
    from apprentice.serving.erasing import Erasure

    source, erasure = Run.open(run), Erasure(text, dry_run)
    model = model or source.info["settings"]["model"]
    chat = loading.load_chat(model, loading.load_config(model), None, source.template)
    with editing.claiming(run):
        counts = erasure.of_run(source, chat.template.tokenizer)
    typer.echo(
        f"{'Found in' if dry_run else 'Erased from'} {counts['entries']} entries of memories, "
        f"{counts['records']} records of the journal and {counts['episodes']} episodes."
    )
    if left := [] if dry_run else list(erasure.left_in(source)):
        raise UserError(f"The text is still in {', '.join(map(str, left))}.")
