"""What `apprentice serve` and `apprentice chat` do."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from apprentice.advice import memories
from apprentice.errors import UserError
from apprentice.recipe.reopening import overridden, recipe_of
from apprentice.runs.run import Run
from apprentice.runs.writer import claimed
from apprentice.server.hosting import on_loop
from apprentice.server.neutral import Protocol
from apprentice.server.responding import model_routes, respond
from apprentice.server.web import api_key, application, body_of
from apprentice.serving.inbox_routes import inbox_routes
from apprentice.serving.journal import Journal
from apprentice.serving.service import Service
from apprentice.settings import FIXED_BY_TRAINING
from apprentice.training.setup import ready_to_script, with_model


@contextmanager
def loaded(
    run: Run,
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
    *,
    expert: str = "inbox",
    records: bool = True,
    shares_all: bool = False,
) -> Iterator[Service]:
    """`expert` is `inbox`, `terminal`, or `recipe` for the one that the agent was trained with."""
    trained = recipe_of(run, recipe_file)
    recipe, folder = overridden(trained, overrides), run.checkpoint(best)
    for name in FIXED_BY_TRAINING:
        if getattr(recipe, name) != getattr(trained, name):
            raise UserError(f"{name} cannot change when a run is served.")
    if expert == "recipe" and recipe.expert in (None, "dataset"):
        raise UserError("The recipe has no expert that could answer a caller's question.")
    with (
        claimed(run.serving_folder, "serving"),
        closing(Journal(run.journal_file, recipe.secret_values())) as journal,
        ready_to_script(recipe, recipe.splits_to_prepare(), run.template) as (player, context),
    ):
        rollouts = with_model(player, context, [])
        rollouts.load(folder)
        memory = memories.for_serving(recipe, folder, run.served_memory_file)
        chosen = {"inbox": None, "terminal": "terminal", "recipe": recipe.expert}[expert]
        yield Service(run, rollouts, memory, journal, chosen, records, shares_all)


def keep_working(service: Service, until: Coroutine[Any, Any, Any]) -> None:
    """Run the model on this thread."""

    async def work() -> None:
        learning = asyncio.create_task(service.learn_from_late_answers())
        try:
            await until
        finally:
            learning.cancel()

    service.rollouts.agents.run(work(), service.rollouts.meanwhile)


def api(service: Service) -> Starlette:
    loop = service.rollouts.agents.loop

    async def take(protocol: type[Protocol], request: Request) -> Response:
        exchange = protocol(await body_of(request))
        answer = partial(service.answer, exchange.asked)
        return await respond(request, exchange, lambda hear: on_loop(loop, answer(hear)))

    routes = model_routes("/v1", lambda _: service.names, take)
    return application([*routes, *inbox_routes(service)], api_key())
