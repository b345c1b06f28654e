"""A served run's routes, and the thread that its model works on."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StrictBool, StringConstraints, model_validator
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from apprentice.advice.audiences import EVERYONE, user_of
from apprentice.advice.memory import Entry
from apprentice.server.hosting import on_loop
from apprentice.server.neutral import Protocol
from apprentice.server.responding import model_routes, respond
from apprentice.server.web import Json, api_key, application, body_of, page, parsed
from apprentice.serving.journal import Asking
from apprentice.serving.service import Service
from apprentice.serving.terms import Change

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Act = Callable[..., Coroutine[Any, Any, Json | None]]


def keep_working(service: Service, until: Coroutine[Any, Any, Any]) -> None:
    """Run the model on this thread."""

    async def work() -> None:
        learning = asyncio.create_task(service.learn_from_late_answers())
        try:
            await until
        finally:
            learning.cancel()

    service.player.agents.run(work(), service.player.backend.work)


def api(service: Service) -> Starlette:
    loop = service.player.agents.loop

    async def take(protocol: type[Protocol], request: Request) -> Response:
        exchange = protocol(await body_of(request))
        answer = partial(service.answer, exchange.asked)
        return await respond(request, exchange, lambda hear: on_loop(loop, answer(hear)))

    routes = model_routes("/v1", lambda _: service.names, take)
    return application([*routes, *_inbox_routes(service)], api_key())


class _Advice(BaseModel):
    answer: _Text
    explanation: str = ""
    share: StrictBool | None = None


class _Decline(BaseModel):
    undo_seconds: Annotated[float, Field(ge=0, le=60)] = 0


class _Feedback(BaseModel, extra="forbid"):
    id: str
    score: Annotated[float, Field(ge=0, le=1)] | None = None
    answer: _Text | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and self.answer is None:
            raise ValueError("Feedback needs a score or an answer.")
        return self


def _inbox_routes(service: Service) -> list[BaseRoute]:
    """The expert's page, the API behind it, and callers' feedback, which may open a card there."""
    loop, inbox, remembered = service.player.agents.loop, service.inbox, service.remembered

    def action(method: str, path: str, act: _Act, body: type[BaseModel] | None = None) -> Route:
        """`act` runs on the agents' loop, with the path's number and the body's fields."""

        async def handle(request: Request) -> Response:
            given = dict(parsed(await body_of(request) or b"{}", body)) if body else {}
            numbers = (min(n, 2**63 - 1) for n in request.path_params.values())  # SQLite's largest
            return JSONResponse(await on_loop(loop, act(*numbers, **given)) or {})

        return Route(path, handle, methods=[method])

    def questions(_: Request) -> Response:
        cards = [
            {"id": number, "time": time, "waiting": inbox.held[number], **_card(asking)}
            for number, time, asking in service.journal.open_questions()
        ]
        agent = {"models": service.names, "asks": bool(service.recipe.expert)}
        memory = {"shares_all": remembered.shares_all, "unreviewed": len(remembered.unreviewed)}
        return JSONResponse(agent | memory | {"questions": cards})

    def unreviewed(_: Request) -> Response:
        return JSONResponse({"entries": [*map(_entry, remembered.unreviewed)]})

    async def share() -> Json:
        service.journal.share_unreviewed()
        return {"shared": await remembered.share_unreviewed()}

    async def feedback(id: str, score: float | None, answer: str | None, user: str | None) -> Json:
        await service.feedback(id, score, answer, user)
        return {"id": id}

    async def terms(request: Request) -> Response:
        change = parsed(await body_of(request), Change) if request.method == "POST" else Change()
        return JSONResponse(await on_loop(loop, service.terms.change(change)))

    return [
        Route("/api/asking", terms, methods=["GET", "POST"]),
        Route("/api/questions", questions),
        action("POST", "/api/questions/{number:int}", service.advise, _Advice),
        action("DELETE", "/api/questions/{number:int}", inbox.decline, _Decline),
        action("POST", "/api/questions/{number:int}/reopen", inbox.reopen),
        Route("/api/unreviewed", unreviewed),
        action("POST", "/api/unreviewed/share", share),
        action("POST", "/v1/feedback", feedback, _Feedback),
        *page("apprentice.serving"),
    ]


def _card(asking: Asking) -> Json:
    return {
        "user": user_of(asking.caller),
        "messages": asking.messages,
        "task": {name: v for name, v in asking.task.items() if (name, v) != ("answer", "")},
        "recalled": [_entry(entry) | {"similarity": alike} for entry, alike in asking.recalled],
        "draft": asking.draft,
        "confidence": asking.confidence,
        "acts": asking.acts,
        "disputed": asking.disputed and _entry(asking.disputed) | {"proposed": asking.proposed},
    }


def _entry(entry: Entry) -> Json:
    shown = {name: getattr(entry, name) for name in ("id", "kind", "question", "text")}
    return shown | {"shared": entry.audience == EVERYONE}
