"""Training an unchanged agent: each episode gets an OpenAI-compatible endpoint of its own."""

from __future__ import annotations

import asyncio
import contextvars
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from apprentice.agents.calling import call
from apprentice.agents.policy import Policy
from apprentice.episode import Outcome
from apprentice.errors import InfrastructureError
from apprentice.server.commands import output_of
from apprentice.server.completions import model_list, respond
from apprentice.server.hosting import Server, on_loop
from apprentice.server.protocol import Answer, ChatRequest
from apprentice.server.session import Attempt, Session, overruled
from apprentice.server.web import ApiError, application, check_key, read

Task = dict[str, Any]

_BLOCKED_AFTER = 3.0
_open: dict[str, Endpoint] = {}
_starting = threading.Lock()


class Endpoint:
    """Where one episode's agent finds its model. Any model name will do."""

    model = "apprentice"

    def __init__(self, policy: Policy):
        self._name, self._session = secrets.token_hex(8), Session(policy)
        with _starting:
            self.base_url = f"{_server().url}/episodes/{self._name}/v1"
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._context = contextvars.copy_context()  # it holds the episode's deadlines

    def reward(self, value: float, name: str = "process") -> None:
        """Add a process reward to the latest reply."""
        if not (step := self._session.policy.episode.last_action):
            raise ValueError("there is no reply to reward yet")
        step.add_reward(value, name)

    async def run(self, command: Sequence[str | os.PathLike[str]], input: str = "") -> str:
        """Run an agent in another process, and return what it prints. No shell is involved."""
        exempt = (os.environ.get("NO_PROXY"), os.environ.get("no_proxy"), "127.0.0.1")
        variables = dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, exempt)))
        variables |= {"OPENAI_BASE_URL": self.base_url, "OPENAI_API_KEY": self.api_key}
        return await output_of(command, input, os.environ | variables)

    async def _answer(self, asked: ChatRequest, attempt: Attempt) -> Answer:
        started = threading.Event()

        async def answer() -> Answer:
            started.set()
            return await self._session.answer(asked, attempt)

        work = self._context.copy().run(on_loop, self._loop, answer())
        try:
            while not (await asyncio.wait([work], timeout=_BLOCKED_AFTER))[0]:
                if not started.is_set() and asyncio.current_task(self._loop) is self._task:
                    raise ApiError(
                        400,
                        "An async agent is waiting on a blocking client, which stalls every "
                        "episode. Await an async client, or make the agent a plain function.",
                    )
            return work.result()
        finally:
            work.cancel()


def over_http(
    agent: Callable[[Endpoint, Task], Outcome | Awaitable[Outcome]],
) -> Callable[[Policy, Task], Coroutine[Any, Any, Outcome]]:
    """Make `agent(endpoint, task)`, sync or async, into a recipe's `agent`."""

    async def play(policy: Policy, task: Task) -> Outcome:
        endpoint = Endpoint(policy)
        _open[endpoint._name], session = endpoint, endpoint._session
        try:
            outcome: Outcome = await call(agent, endpoint, task)
        except InfrastructureError:
            raise
        except Exception as error:
            # Running out of turns is the agent's doing, so it must not escape as unscored.
            if cause := session.failure or session.limit:
                raise cause from None
            raise error
        finally:
            del _open[endpoint._name]
            session.close()
        if session.failure:
            raise session.failure
        if session.limit:
            policy.episode.ending = session.limit.ending
        elif not policy.episode.steps:
            raise session.refusal or ValueError(
                "the agent never called its endpoint: is base_url set?"
            )
        return outcome

    return play


@cache
def _server() -> Server:
    routes = [
        Route("/episodes/{name}/v1/chat/completions", _complete, methods=["POST"]),
        Route("/episodes/{name}/v1/models", lambda request: model_list([_of(request).model])),
        Route("/episodes/{name}/v1/responses", _no_responses, methods=["POST"]),
    ]
    server = Server()
    server.start(application(routes, None))  # each episode has a key of its own
    return server


def _of(request: Request) -> Endpoint:
    if not (endpoint := _open.get(request.path_params["name"])):
        raise ApiError(404, "This episode has ended.")
    check_key(request, endpoint.api_key)
    return endpoint


async def _complete(request: Request) -> Response:
    endpoint, asked = _of(request), await read(request, ChatRequest)
    attempt = Attempt(
        request.headers.get("idempotency-key"),
        request.headers.get("x-stainless-retry-count", "0") != "0",  # OpenAI's clients send it
    )
    # No text streams out before its step is recorded, so an agent cannot act on an untrained one.
    response = await respond(request, asked, lambda _: endpoint._answer(asked, attempt))
    if names := overruled(asked):
        response.headers["x-apprentice-ignored"] = ", ".join(names)
    return response


def _no_responses(_: Request) -> Response:
    raise ApiError(404, "The Responses API is not supported. Set the client to chat completions.")
