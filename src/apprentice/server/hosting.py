"""A web server on a thread of its own, so that neither the model nor an agent can stall it."""

import asyncio
import ipaddress
import socket
from collections.abc import Coroutine
from threading import Thread
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from apprentice.errors import UserError
from apprentice.server.web import api_key


class Server:
    """The port is taken at once, so that one in use is found before a model loads."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0):
        try:
            family, *_, address = socket.getaddrinfo(
                host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            if not (ipaddress.ip_address(address[0]).is_loopback or api_key()):
                raise UserError(f"Other machines could reach {host}: set APPRENTICE_API_KEY.")
            self._socket = socket.create_server(address, family=family, backlog=2048)
        except OSError as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        # Connections inherit it. Without it, a reply's body waits 40 ms behind its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name, port = self._socket.getsockname()[:2]
        self.url = f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
        self._server: uvicorn.Server | None = None

    def start(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=3600,  # closing an idle connection can race with its next request
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([self._socket],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._server:
            self._server.should_exit = True
            self._thread.join(5)
        self._socket.close()


def on_loop[T](loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run work on the agents' loop. Cancelling the future cancels it."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
