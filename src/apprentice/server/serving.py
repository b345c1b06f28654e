"""What `apprentice serve` and `apprentice chat` do."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from apprentice.advice.experts import Advice
from apprentice.errors import UserError
from apprentice.runs.run import Run
from apprentice.runs.writer import claimed
from apprentice.server.completions import model_list, new_id, respond
from apprentice.server.hosting import on_loop
from apprentice.server.journal import Journal
from apprentice.server.protocol import ChatRequest
from apprentice.server.service import Service
from apprentice.server.web import ApiError, api_key, application, page, read
from apprentice.settings import FIXED_BY_TRAINING
from apprentice.training import memories
from apprentice.training.scoring import overridden, recipe_of
from apprentice.training.setup import ready_to_script, with_model

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Advice(BaseModel):
    answer: _Text
    explanation: str = ""


class _Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    score: Annotated[float, Field(ge=0, le=1)] | None = None
    answer: _Text | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and self.answer is None:
            raise ValueError("Feedback needs a score or an answer.")
        return self


@contextmanager
def loaded(
    run: Run,
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
    *,
    expert: str = "inbox",
    records: bool = True,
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
        yield Service(run, rollouts, memory, journal, chosen, records)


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
    loop, journal = service.rollouts.agents.loop, service.journal

    async def complete(request: Request) -> Response:
        asked, name = await read(request, ChatRequest), new_id()
        return await respond(
            request, asked, lambda hear: on_loop(loop, service.answer(asked, name, hear)), name
        )

    async def feedback(request: Request) -> Response:
        given = await read(request, _Feedback)
        if not journal.rate(given.id, given.score, given.answer):
            raise ApiError(404, f"No reply with the id {given.id!r} is on record.", param="id")
        return JSONResponse({"id": given.id})

    def questions(_: Request) -> Response:
        shown = [
            {"id": n, "time": time, "messages": q.messages, "waiting": service.inbox.held[n]}
            for n, time, q in journal.open_questions()
        ]
        has_inbox = bool(service.recipe.expert)
        return JSONResponse({"models": service.names, "asks": has_inbox, "questions": shown})

    async def settle(request: Request) -> Response:
        given = await read(request, _Advice) if request.method == "POST" else None
        advice = Advice(given.answer, given.explanation.strip()) if given else None
        await on_loop(loop, service.inbox.settle(request.path_params["number"] % 2**63, advice))
        return JSONResponse({})

    routes = [
        Route("/v1/models", lambda _: model_list(service.names)),
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/feedback", feedback, methods=["POST"]),
        Route("/api/questions", questions),
        Route("/api/questions/{number:int}", settle, methods=["POST", "DELETE"]),
    ]
    return application([*routes, *page("inbox")], api_key())
