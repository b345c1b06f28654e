"""Training an unchanged agent: each episode gets an OpenAI-compatible endpoint of its own."""

from __future__ import annotations

import asyncio
import contextvars
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast, overload

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from apprentice.agents.calling import call
from apprentice.agents.policy import Policy
from apprentice.core.seeds import digest
from apprentice.episode import Outcome
from apprentice.errors import InfrastructureError, StopRun, UserError
from apprentice.server.commands import output_of
from apprentice.server.hosting import Server, on_loop
from apprentice.server.neutral import Answer, ModelRequest, Protocol
from apprentice.server.other_models import POLICY, Models
from apprentice.server.protocols import PROTOCOLS
from apprentice.server.responding import model_routes, respond
from apprentice.server.session import Session, overruled
from apprentice.server.web import ApiError, application, body_of, check_key, parsed

Task = dict[str, Any]
HttpAgent = Callable[["Endpoint", Task], Outcome | Awaitable[Outcome]]
Agent = Callable[[Policy, Task], Coroutine[Any, Any, Outcome]]

_BLOCKED_AFTER = 3.0
_PREFIX = "/episodes/{name}/v1"
_UNSUPPORTED = {
    "/responses": "The Responses API is not supported. Set the client to chat completions.",
    "/embeddings": "The policy gives no embeddings. Name that model in over_http's other_models.",
}
_open: dict[str, Endpoint] = {}
_starting = threading.Lock()


class _AnyRequest(BaseModel, extra="allow"):
    model: str = ""


def final_answer(policy: Policy, text: str) -> str:
    """Name the agent's answer. A served episode ends here, and any other gets `text` back."""
    if not isinstance(text, str):
        raise TypeError(f"final_answer takes text, not {type(text).__name__}")
    if end_with := getattr(policy, "end_with", None):  # only a served agent's policy has it
        end_with(text)
    return text


class Endpoint:
    """Where one episode's agent finds its model. Any one model name will do."""

    model = POLICY

    def __init__(self, policy: Policy, models: Models):
        self._name, self._session = secrets.token_hex(8), Session(policy)
        self._models, self._names_used = models, set[str]()
        with _starting:
            self.base_url = _server().url + _PREFIX.format(name=self._name)
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._context = contextvars.copy_context()  # it holds the episode's deadlines

    def reward(self, value: float, name: str = "process") -> None:
        """Add a process reward to the latest reply."""
        if not (step := self._session.policy.episode.last_action):
            raise UserError("There is no reply to reward yet.")
        step.add_reward(value, name)

    def final_answer(self, text: str) -> str:
        """Name the agent's answer. A served episode ends here, and any other gets `text` back."""
        return final_answer(self._session.policy, text)

    async def run(self, command: Sequence[str | os.PathLike[str]], input: str = "") -> str:
        """Run an agent in another process, and return what it prints. No shell is involved."""
        exempt = (os.environ.get("NO_PROXY"), os.environ.get("no_proxy"), "127.0.0.1")
        variables = dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, exempt)))
        for protocol in PROTOCOLS:
            variables |= protocol.variables(self.base_url, self.api_key)
        return await output_of(command, input, os.environ | variables)

    async def _answer(self, asked: ModelRequest, key: str, may_repeat: bool) -> Answer:
        started = threading.Event()

        async def answer() -> Answer:
            started.set()
            return await self._session.answer(asked, key, may_repeat)

        work = self._context.copy().run(on_loop, self._loop, answer())
        try:
            while not (await asyncio.wait([work], timeout=_BLOCKED_AFTER))[0]:
                if not started.is_set() and asyncio.current_task(self._loop) is self._task:
                    raise UserError(
                        "An async agent is waiting on a blocking client, which stalls every "
                        "episode. Await an async client, or make the agent a plain function."
                    )
            return work.result()
        finally:
            work.cancel()


@overload
def over_http(
    agent: HttpAgent, *, policy_models: Collection[str] = (), other_models: Mapping[str, Any] = ...
) -> Agent: ...
@overload
def over_http(
    *, policy_models: Collection[str] = (), other_models: Mapping[str, Any] = ...
) -> Callable[[HttpAgent], Agent]: ...
def over_http(
    agent: HttpAgent | None = None,
    *,
    policy_models: Collection[str] = (),
    other_models: Mapping[str, Any] | None = None,
) -> Agent | Callable[[HttpAgent], Agent]:
    """Make `agent(endpoint, task)`, sync or async, into a recipe's `agent`.

    Args:
        policy_models: All the model names that mean the policy, if the agent uses several.
        other_models: For each other name, such as a judge's, `openai:NAME` or an OpenAI client.
    """
    models = Models(policy_models, other_models or {})

    def wrap(agent: HttpAgent) -> Agent:
        async def play(policy: Policy, task: Task) -> Outcome:
            return await _play(agent, Endpoint(policy, models), task)

        return play

    return wrap(agent) if agent else wrap


async def _play(agent: HttpAgent, endpoint: Endpoint, task: Task) -> Outcome:
    _open[endpoint._name], session = endpoint, endpoint._session
    try:
        outcome: Outcome = await call(agent, endpoint, task)
    except InfrastructureError:
        raise
    except Exception:
        # A client's exception says only that a request failed, and not whose doing that was.
        if cause := session.fault or session.limit:
            raise cause from cause.__cause__
        raise
    finally:
        del _open[endpoint._name]
        session.close()
        if isinstance(session.failure, StopRun):  # however the agent has ended
            raise session.failure
    if fault := session.fault:
        raise fault
    if session.limit:
        session.policy.episode.ending = session.limit.ending
    elif not session.policy.episode.steps:
        raise UserError("The agent never called its endpoint: is base_url set?")
    return outcome


@cache
def _server() -> Server:
    routes = model_routes(_PREFIX, lambda request: _of(request)._models.names, _take)
    routes += [Route(_PREFIX + p, partial(_take, None), methods=["POST"]) for p in _UNSUPPORTED]
    server = Server()
    server.start(application(routes, None))  # each episode has a key of its own
    return server


def _of(request: Request) -> Endpoint:
    if not (endpoint := _open.get(request.path_params["name"])):
        raise ApiError(404, "This episode has ended.")
    check_key(request, endpoint.api_key)
    return endpoint


async def _take(protocol: type[Protocol] | None, request: Request) -> Response:
    """The model's name is read first, so that a judge is found whatever else it asks for."""
    endpoint, path = _of(request), request.url.path.partition("/v1")[2]
    session, models = endpoint._session, endpoint._models
    try:
        try:
            given = parsed(body := await body_of(request), _AnyRequest)
            if not (other := models.others.get(given.model)):
                if path != "/embeddings":  # that is never the policy's work
                    endpoint._names_used.add(given.model)
                    models.check(endpoint._names_used)
                if not protocol:
                    raise ApiError(404, _UNSUPPORTED[path])
                exchange = protocol(body)
        except ApiError as error:
            session.refusal = error
            raise
        if other:
            return cast(Response, await call(other.forward, path, given.model_dump()))
        return await _complete(endpoint, request, exchange, digest(path, body))
    except (UserError, InfrastructureError) as error:
        session.fail(error)
        raise ApiError(400 if isinstance(error, UserError) else 502, str(error)) from None


async def _complete(endpoint: Endpoint, request: Request, exchange: Protocol, key: str) -> Response:
    own_key = request.headers.get("idempotency-key")
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients' mark
    answer = partial(endpoint._answer, exchange.asked, own_key or key, bool(own_key) or is_retry)
    # No text streams out before its step is recorded, so an agent cannot act on an untrained one.
    response = await respond(request, exchange, lambda _: answer())
    if names := overruled(exchange.asked):
        response.headers["x-apprentice-ignored"] = ", ".join(names)
    return response
