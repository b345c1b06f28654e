"""What all our servers share: who may call them, how requests are read, and how they fail."""

import base64
import hmac
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from apprentice.errors import UserError

Json = dict[str, Any]

MAX_REQUEST_BYTES = 4 * 2**20
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def api_key() -> str | None:
    return os.environ.get("APPRENTICE_API_KEY") or None


class ApiError(Exception):
    """An error in OpenAI's shape, unless the request's protocol has another."""

    def __init__(self, status: int, reason: str, code: str | None = None, param: str | None = None):
        super().__init__(reason)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": reason, "type": kind, "param": param, "code": code}}

    def response(self, request: Request) -> Response:
        headers = {"x-should-retry": "false"}  # another try would fail again, or run tools twice
        if self.status == 401:  # a browser then asks for the key, as the password
            headers["www-authenticate"] = 'Basic realm="Apprentice", charset="UTF-8"'
        refusal = getattr(request.state, "refusal", None)
        return JSONResponse(refusal(self) if refusal else self.body, self.status, headers)


async def body_of(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise ApiError(413, f"A request may have {MAX_REQUEST_BYTES // 2**20} MB at most.")
    return bytes(body)


def parsed[Body: BaseModel](body: bytes, model: type[Body]) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place}: {cause}" if place else cause, param=place or None) from None


def check_key(request: Request, key: str) -> None:
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    given = text.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    if not hmac.compare_digest(given, key.encode()):
        raise ApiError(401, "The API key is wrong or missing.", "invalid_api_key")


def page(package: str) -> list[BaseRoute]:
    """The routes of a package's page at /, and of its own and the shared scripts and styles."""
    folders = StaticFiles(packages=[(package, "pages"), ("apprentice.server", "pages")])
    index = str(files(package) / "pages" / "index.html")
    return [Route("/", lambda _: FileResponse(index)), Mount("/pages", folders)]


def application(routes: Sequence[BaseRoute], key: str | None) -> Starlette:
    def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, UserError | ClientDisconnect):
            error = ApiError(400, str(error))
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"{type(error).__name__}: the server's log has the cause.")
        return error.response(request)

    # Starlette logs only the errors that fall through to the handler for `Exception`.
    kinds = (ApiError, UserError, HTTPException, ClientDisconnect, Exception)
    handlers: dict[Any, Any] = dict.fromkeys(kinds, explain)
    guard = Middleware(_Guard, key)
    return Starlette(routes=routes, middleware=[guard], exception_handlers=handlers)


class _Guard:
    def __init__(self, app: ASGIApp, key: str | None):
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app, request = self.app, Request(scope)
        try:
            self._check(request)
        except ApiError as error:
            app = error.response(request)
        await app(scope, receive, with_headers)

    def _check(self, request: Request) -> None:
        headers = request.headers
        # A foreign page can point its own name at this machine. With a key, that gains it nothing.
        own_names = (*_LOOPBACK_NAMES, request.scope["server"][0])
        if not self.key and request.url.hostname not in own_names:
            raise ApiError(403, "Without APPRENTICE_API_KEY, only localhost is served.")
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        origin = headers.get("origin")
        has_other_origin = origin and origin.partition("://")[2] != headers.get("host")
        if (is_foreign and not is_link) or has_other_origin:
            raise ApiError(403, "Other web pages may not call this server.")
        if self.key:
            check_key(request, self.key)
