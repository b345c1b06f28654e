"""A served run's routes, and the thread that its model works on."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from apprentice.server.hosting import on_loop
from apprentice.server.neutral import Protocol
from apprentice.server.responding import model_routes, respond
from apprentice.server.web import api_key, application, body_of
from apprentice.serving.inbox_routes import inbox_routes
from apprentice.serving.service import Service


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
    return application([*routes, *inbox_routes(service)], api_key())
