"""An answer as an HTTP response, whole or streamed. A caller that leaves cancels the work."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from apprentice.chat.openai_layout import to_openai
from apprentice.server.protocols.chat_completions import Answer, ChatRequest
from apprentice.server.web import ApiError

Listener = Callable[[str], None]
"""Takes the next piece of an answer's content, on any thread."""
Json = dict[str, Any]


def model_list(names: Sequence[str]) -> Response:
    models = [{"id": n, "object": "model", "created": 0, "owned_by": "apprentice"} for n in names]
    return JSONResponse({"object": "list", "data": models})


def new_id() -> str:
    return f"chatcmpl-{uuid.uuid4().hex}"


async def respond(
    request: Request,
    asked: ChatRequest,
    answer: Callable[[Listener], Awaitable[Answer]],
    reply_id: str | None = None,
) -> Response:
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def hear(piece: str) -> None:
        loop.call_soon_threadsafe(pieces.put_nowait, piece)

    async def cancel_when_gone() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    def finish(_: object) -> None:
        watcher.cancel()
        pieces.put_nowait(None)

    work = asyncio.ensure_future(answer(hear))
    watcher = asyncio.ensure_future(cancel_when_gone())
    work.add_done_callback(finish)
    # The response waits for its first text, so that an error before it gets a status of its own.
    first = await pieces.get()
    head = {"id": reply_id or new_id(), "created": int(time.time()), "model": asked.model}
    if first is None:
        whole = _result(work)
        if not asked.stream:
            choice = _choice(finish_reason=_finish_reason(whole), message=to_openai(whole.message))
            body = {"object": "chat.completion", "choices": [choice], "usage": _usage(whole)}
            return JSONResponse(head | body)

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in _chunks(asked, first, pieces, work):
                yield f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        finally:
            work.cancel()
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def _chunks(
    asked: ChatRequest,
    piece: str | None,
    pieces: asyncio.Queue[str | None],
    work: asyncio.Future[Answer],
) -> AsyncIterator[Json]:
    yield {"choices": [_choice(delta={"role": "assistant", "content": ""})]}
    sent = 0
    while piece is not None:
        yield {"choices": [_choice(delta={"content": piece})]}
        sent, piece = sent + len(piece), await pieces.get()
    answer = _result(work)
    rest: Json = to_openai(answer.message) | {
        "role": None,
        "content": answer.message["content"][sent:],
    }
    for index, call in enumerate(rest.get("tool_calls", [])):
        call["index"] = index
    yield {"choices": [_choice(delta={key: value for key, value in rest.items() if value})]}
    yield {"choices": [_choice(delta={}, finish_reason=_finish_reason(answer))]}
    if asked.stream_options and asked.stream_options.include_usage:
        yield {"choices": [], "usage": _usage(answer)}


def _result(work: asyncio.Future[Answer]) -> Answer:
    if work.cancelled():
        raise ApiError(503, "The request was stopped before it had an answer.")
    return work.result()


def _choice(**fields: Any) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": None} | fields


def _finish_reason(answer: Answer) -> str:
    if answer.cut_off:  # also between two calls, where those before it are whole
        return "length"
    return "tool_calls" if "tool_calls" in answer.message else "stop"


def _usage(answer: Answer) -> Json:
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
