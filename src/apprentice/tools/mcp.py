"""The tools of an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from threading import Lock, Thread
from typing import Any

from apprentice.agents.calling import call_with_retries
from apprentice.agents.tool import Tool
from apprentice.chat.json_schema import NAME
from apprentice.chat.parts import Part, part_of
from apprentice.core.redaction import redacted_error
from apprentice.errors import InfrastructureError, UserError, first_line, needs_extra

_SECONDS_TO_CONNECT = 60
_SECONDS_TO_CLOSE = 10


class MCPClient(AbstractContextManager["MCPClient"]):
    """One connection, made on first use and again after an outage, that all episodes share.

    Args:
        server: A URL, or the command that starts a server on stdio.
        env: Variables for the command, which gets only a few basic ones of its own accord.
        headers: HTTP headers for the URL, such as `Authorization`.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ):
        needs_extra("mcp", "mcp", "MCPClient")
        if isinstance(server, str) and not server.startswith(("http://", "https://")):
            raise UserError('An MCP server is a URL, or a command such as ["python", "server.py"].')
        if env if isinstance(server, str) else headers:
            raise UserError("env is for a command, and headers are for a URL.")
        self._server, self._env, self._headers = server, env, headers
        self._lock = Lock()
        self._connection: _Connection | None = None

    def tools(self, *names: str) -> list[Tool]:
        """The named tools, or all. Every one that is offered lengthens every prompt."""
        listed = self._connected().ready.result()
        if unknown := sorted(set(names) - listed.keys()):
            raise UserError(f"The MCP server has no tool {unknown[0]!r}, but {', '.join(listed)}.")
        return [self._tool(listed[name]) for name in names or listed]

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tool(self, listed: Any) -> Tool:
        hints = listed.annotations
        only_reads = bool(hints and hints.read_only_hint)
        is_idempotent = only_reads or bool(hints and hints.idempotent_hint)

        async def function(**arguments: Any) -> str:
            # A call that is sent only once must not be spent on a connection that died unnoticed.
            connection = self._connected() if is_idempotent else await call_with_retries(self._live)
            result = await connection.request(lambda mcp: mcp.call_tool(listed.name, arguments))
            return _as_text(result)

        name = "_".join(re.findall(NAME, listed.name))
        schema = listed.input_schema
        return Tool(
            function,
            name,
            listed.description,
            parameters=schema,
            idempotent=is_idempotent,
            read_only=only_reads,
        )

    async def _live(self) -> _Connection:
        """A connection on which the server has just answered. The protocol has no ping."""
        connection = self._connected()
        await connection.request(lambda mcp: mcp.list_tools(cache_mode="bypass"))
        return connection

    def _connected(self) -> _Connection:
        with self._lock:
            if not self._connection or self._connection.is_lost:
                self._connection = _Connection(self._open)
            return self._connection

    async def _open(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        transport: Any
        if isinstance(self._server, str):
            # A tool's own deadline is `tool_timeout`.
            timeout = httpx2.Timeout(_SECONDS_TO_CONNECT, read=None)
            hooks = {"response": [_refuse_outages]}
            http = httpx2.AsyncClient(headers=self._headers, timeout=timeout, event_hooks=hooks)
            await stack.enter_async_context(http)
            transport = streamable_http_client(self._server, http_client=http)
        else:
            command, *arguments = map(str, self._server)
            variables = dict(self._env or {})
            transport = StdioServerParameters(command=command, args=arguments, env=variables)
        return await stack.enter_async_context(Client(transport))


class _Connection:
    """It has a thread, since the SDK must be entered and left by one task, on one loop."""

    def __init__(self, open_client: Any):
        self.ready: Future[dict[str, Any]] = Future()
        self.ready.set_running_or_notify_cancel()  # so that no one episode can cancel it
        self.is_lost = False
        self._closing: Future[None] = Future()
        self._thread = Thread(target=lambda: asyncio.run(self._hold(open_client)), daemon=True)
        self._thread.start()
        atexit.register(self.close)

    async def _hold(self, open_client: Any) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_SECONDS_TO_CONNECT) as deadline, AsyncExitStack() as stack:
                self._client = await open_client(stack)
                pages = [await self._client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await self._client.list_tools(cursor=pages[-1].next_cursor))
                deadline.reschedule(None)
                self.ready.set_result({tool.name: tool for page in pages for tool in page.tools})
                await asyncio.shield(asyncio.wrap_future(self._closing))
        except Exception as error:
            self.is_lost = True
            if not self.ready.done():
                self.ready.set_exception(_outage(error))
        finally:
            self.is_lost = True
            atexit.unregister(self.close)

    async def request(self, send: Callable[[Any], Coroutine[Any, Any, Any]]) -> Any:
        """`send` gets the SDK's client."""
        from mcp.shared.exceptions import ConnectionClosedError

        await asyncio.wrap_future(self.ready)
        try:
            work = asyncio.run_coroutine_threadsafe(send(self._client), self._loop)
            return await asyncio.wrap_future(work)
        except (ConnectionClosedError, RuntimeError, asyncio.CancelledError) as error:
            is_own = (task := asyncio.current_task()) and task.cancelling()
            if is_own or not (self.is_lost or isinstance(error, ConnectionClosedError)):
                raise
            self._let_go()
            raise _outage(error) from None

    def close(self) -> None:
        self._let_go()
        self._thread.join(_SECONDS_TO_CLOSE)

    def _let_go(self) -> None:
        self.is_lost = True
        with suppress(InvalidStateError):
            self._closing.set_result(None)


async def _refuse_outages(response: Any) -> None:
    """The SDK would report these as a call's own failure, for the model to read."""
    status, request = response.status_code, response.request
    has_expired = status == 404 and "mcp-session-id" in request.headers
    if request.method == "POST" and (status in (401, 403, 429) or status > 500 or has_expired):
        response.raise_for_status()


def _outage(error: BaseException) -> InfrastructureError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return InfrastructureError(f"the MCP server cannot be reached: {first_line(error)}")


def _as_text(result: Any) -> str:
    text = "\n".join(part.text for part in map(_part, result.content))
    if not result.content and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    return redacted_error(f"Error: {text}") if result.is_error else text


def _part(block: Any) -> Part:
    """A resource is its text, and a link is its address. Other blocks are laid out as parts."""
    own = getattr(getattr(block, "resource", None), "text", None) or getattr(block, "uri", None)
    return part_of(str(own) if own else block)
