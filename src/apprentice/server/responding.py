"""The routes of every protocol, whole or streamed. A caller that leaves cancels the work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from apprentice.server.neutral import Answer, Listener, Protocol
from apprentice.server.protocols import PROTOCOLS
from apprentice.server.web import ApiError


def model_routes(
    prefix: str,
    names: Callable[[Request], Sequence[str]],
    take: Callable[[type[Protocol], Request], Awaitable[Response]],
) -> list[Route]:
    def models(request: Request) -> Response:
        about = {"object": "model", "created": 0, "owned_by": "apprentice"}
        return JSONResponse({"object": "list", "data": [{"id": n} | about for n in names(request)]})

    async def posted(protocol: type[Protocol], request: Request) -> Response:
        request.state.refusal = protocol.refusal
        return await take(protocol, request)

    posts = (Route(prefix + p.path, partial(posted, p), methods=["POST"]) for p in PROTOCOLS)
    return [Route(f"{prefix}/models", models), *posts]


async def respond(
    request: Request, exchange: Protocol, answer: Callable[[Listener], Awaitable[Answer]]
) -> Response:
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def hear(piece: str) -> None:
        loop.call_soon_threadsafe(pieces.put_nowait, piece)

    async def cancel_when_gone() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    async def next_part() -> str | Answer:
        piece = await pieces.get()
        if work.cancelled():
            raise ApiError(503, "The request was stopped before it had an answer.")
        return work.result() if piece is None else piece

    async def parts(part: str | Answer) -> AsyncIterator[str | Answer]:
        try:
            yield part
            while isinstance(part, str):
                yield (part := await next_part())
        finally:
            work.cancel()

    work = asyncio.ensure_future(answer(hear))
    watcher = asyncio.ensure_future(cancel_when_gone())
    work.add_done_callback(lambda _: watcher.cancel())
    work.add_done_callback(lambda _: pieces.put_nowait(None))
    # The response waits for its first part, so that an error before it gets a status of its own.
    first = await next_part()
    if isinstance(first, Answer) and not exchange.asked.stream:
        return JSONResponse(exchange.whole(first))
    return StreamingResponse(exchange.streamed(parts(first)), media_type="text/event-stream")
