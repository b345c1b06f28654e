"""An OpenAI-compatible server on loopback, whose responses a test writes."""

from contextlib import closing, contextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from apprentice.server.hosting import Server


def reply(content, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return JSONResponse({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})


def error(status, message="no", headers=None, **fields):
    return JSONResponse({"error": {"message": message, "code": status, **fields}}, status, headers)


@contextmanager
def serving(respond):
    """`respond` takes every request so far. This gives the base URL, and that list."""
    requests = []

    async def handle(request):
        requests.append(await request.json())
        return respond(requests)

    with closing(Server()) as server:
        server.start(Starlette(routes=[Route("/v1/chat/completions", handle, methods=["POST"])]))
        yield f"{server.url}/v1", requests
