"""The expert's page, and the API behind it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool, StringConstraints
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from apprentice.advice.audiences import EVERYONE, user_of
from apprentice.server.hosting import on_loop
from apprentice.server.web import page, read
from apprentice.serving.journal import Asking, Record
from apprentice.serving.service import Service

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Advice(BaseModel):
    answer: Text
    explanation: str = ""
    share: StrictBool | None = None


class _Decline(BaseModel):
    undo_seconds: Annotated[float, Field(ge=0, le=60)] = 0


def inbox_routes(service: Service) -> list[BaseRoute]:
    loop, inbox = service.rollouts.agents.loop, service.inbox

    def questions(_: Request) -> Response:
        cards = [
            {"id": number, "time": time, "waiting": inbox.held[number], **_card(asking)}
            for number, time, asking in service.journal.open_questions()
        ]
        return JSONResponse(
            {
                "models": service.names,
                "asks": bool(service.recipe.expert),
                "shares_all": service.remembered.shares_all,
                "unreviewed": len(service.remembered.unreviewed),
                "questions": cards,
            }
        )

    async def answer(request: Request) -> Response:
        given = await read(request, _Advice)
        advice = given.answer, given.explanation.strip(), given.share
        await on_loop(loop, service.advise(_number(request), *advice))
        return JSONResponse({})

    async def decline(request: Request) -> Response:
        given = await read(request, _Decline, if_empty=b"{}")
        await on_loop(loop, inbox.decline(_number(request), given.undo_seconds))
        return JSONResponse({})

    async def reopen(request: Request) -> Response:
        await on_loop(loop, inbox.reopen(_number(request)))
        return JSONResponse({})

    def unreviewed(_: Request) -> Response:
        return JSONResponse({"entries": [_entry(asdict(e)) for e in service.remembered.unreviewed]})

    async def share(_: Request) -> Response:
        return JSONResponse({"shared": await on_loop(loop, service.share_unreviewed())})

    return [
        Route("/api/questions", questions),
        Route("/api/questions/{number:int}", answer, methods=["POST"]),
        Route("/api/questions/{number:int}", decline, methods=["DELETE"]),
        Route("/api/questions/{number:int}/reopen", reopen, methods=["POST"]),
        Route("/api/unreviewed", unreviewed),
        Route("/api/unreviewed/share", share, methods=["POST"]),
        *page("apprentice.serving"),
    ]


def _number(request: Request) -> int:
    return int(min(request.path_params["number"], 2**63 - 1))  # SQLite's largest


def _card(asking: Asking) -> dict[str, Any]:
    return {
        "user": user_of(asking.caller),
        "messages": asking.messages,
        "task": {name: v for name, v in asking.task.items() if (name, v) != ("answer", "")},
        "recalled": [_entry(entry) | {"similarity": alike} for entry, alike in asking.recalled],
        "disputed": asking.disputed and _entry(asking.disputed) | {"proposed": asking.proposed},
    }


def _entry(entry: Record) -> dict[str, Any]:
    shown = {name: entry[name] for name in ("id", "kind", "question", "text")}
    return shown | {"shared": entry["audience"] == EVERYONE}
