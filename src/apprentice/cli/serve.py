"""`apprentice view`, `serve`, `chat` and `harvest`."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from apprentice.cli.collector import preload
from apprentice.cli.options import Best, Overrides, RecipeFile, RunFolder, point_out_idle
from apprentice.errors import UserError
from apprentice.recipe.file import parse_overrides
from apprentice.runs.run import Run
from apprentice.settings import READ_BY_SERVING

Host = Annotated[str, Option(help="Any address but loopback needs APPRENTICE_API_KEY.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
Record = Annotated[bool, Option(help="Keep replies, for feedback and harvest.")]
Share = Annotated[bool, Option("--share-answers", help="Give all callers all expert answers.")]
OwnExpert = Annotated[bool, Option("--own-expert", help="Ask the recipe's expert, not the inbox.")]
Fields = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A field of the task.")]
Private = Annotated[bool, Option("--include-private", help="Also answers that were not shared.")]

_ALSO_COUNTED = {
    "late": "Answers that came after their callers had left, and also became tasks: {}.",
    "private": "Left out as private, since the expert has not shared them: {}.",
    "outdated": "Left out, since the memory has replaced or deleted their answers: {}.",
    "disputed": "Left out, since the expert has not confirmed their corrections: {}.",
    "follow-ups": "Late answers left out, since their questions need earlier turns: {}.",
}


def view(
    runs: Annotated[list[Path], Argument(help="One run folder, or several to compare.")],
    port: Port = 8080,
    host: Host = "127.0.0.1",
) -> None:
    """Show curves and episodes in the browser, also while a run trains."""
    from apprentice.server.hosting import Server
    from apprentice.viewer.routes import viewer

    app = viewer([Run.open(path) for path in runs])
    with until_stopped(), closing(Server(host, port)) as server:
        server.start(app)
        typer.echo(f"Open {server.url}")
        threading.Event().wait()


def serve(
    run: RunFolder,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    overrides: Overrides = None,
    recipe: RecipeFile = None,
    best: Best = False,
    own_expert: OwnExpert = False,
    record: Record = True,
    share_answers: Share = False,
) -> None:
    """Serve the trained model, and the whole agent, behind an OpenAI-compatible API."""
    from apprentice.server.hosting import Server

    source, settings = Run.open(run), _settings(overrides)
    expert = "recipe" if own_expert or settings.get("expert") else "inbox"
    options: dict[str, Any] = {"expert": expert, "records": record, "shares_all": share_answers}
    with until_stopped(), closing(Server(host, port)) as server:
        preload()
        from apprentice.launch import service_for
        from apprentice.serving.api import api, keep_working

        with service_for(source, settings, recipe, best, **options) as service:
            server.start(api(service))
            typer.echo(f"Serving {' and '.join(service.names)} at {server.url}/v1")
            if service.memory or (service.recipe.expert and expert == "inbox"):
                typer.echo(f"The expert's inbox: {server.url}")
            if count := len(service.remembered.unreviewed):
                typer.echo(
                    f"{count} entries of the memory are from an earlier version, which kept no "
                    "callers apart. Nobody recalls them until the expert shares them in the inbox."
                )
            keep_working(service, asyncio.Event().wait())


def chat(
    run: RunFolder,
    bare: Annotated[bool, Option("--bare", help="The model, without the agent.")] = False,
    task: Fields = None,
    overrides: Overrides = None,
    recipe: RecipeFile = None,
    best: Best = False,
    record: Record = True,
    share_answers: Share = False,
) -> None:
    """Talk to the trained agent. You are its expert."""
    source, settings = Run.open(run), _settings(overrides)
    if not all("=" in field for field in task or []):
        raise UserError("--task takes NAME=VALUE.")
    fields = dict(field.split("=", 1) for field in task or [])
    preload()
    from apprentice.launch import service_for
    from apprentice.serving.api import keep_working
    from apprentice.serving.conversing import converse

    expert = "recipe" if settings.get("expert") else "terminal"
    options: dict[str, Any] = {"expert": expert, "records": record, "shares_all": share_answers}
    with until_stopped(), service_for(source, settings, recipe, best, **options) as service:
        keep_working(service, converse(service, bare, fields))


def harvest(
    run: RunFolder,
    folder: Annotated[Path, Argument(help="A new folder.")],
    min_score: Annotated[float, Option(min=0, max=1, help="What approves a reply.")] = 1.0,
    private: Private = False,
) -> None:
    """Save served episodes and their feedback as tasks and demonstrations."""
    from apprentice.serving.harvest import harvest

    counts = harvest(Run.open(run), folder.resolve(), min_score, private)
    replies, tasks, shown = counts["replies"], counts["tasks"], counts["demonstrations"]
    typer.echo(
        f"Of {replies} served {'reply' if replies == 1 else 'replies'}, "
        f"{tasks} became {'a task' if tasks == 1 else 'tasks'} and "
        f"{shown} {'a demonstration' if shown == 1 else 'demonstrations'}, in {folder}."
    )
    for name, words in _ALSO_COUNTED.items():
        if counts[name]:
            typer.echo(words.format(counts[name]))


def _settings(overrides: list[str] | None) -> dict[str, Any]:
    settings = parse_overrides(overrides or [])
    point_out_idle(settings.keys(), READ_BY_SERVING, "a served run")
    return settings


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C ends the block quietly, and so does SIGTERM, which schedulers send."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
