"""A run's server, inside the test's process."""

import asyncio
import json
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from apprentice.server.hosting import Server
from apprentice.server.serving import api, keep_working, loaded


@contextmanager
def served(run, recipe_file=None, **settings):
    """Yields its address, and the service."""
    stop = Future()

    async def until_stopped():
        await asyncio.wrap_future(stop)

    with closing(Server()) as server, loaded(run, settings, recipe_file) as service:
        server.start(api(service))
        model = threading.Thread(target=keep_working, args=(service, until_stopped()))
        model.start()
        try:
            yield server.url, service
        finally:
            stop.set_result(None)
            model.join()


def send(url, body=None, headers=(), method=None):
    """The status and the JSON of the response."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        with urlopen(Request(url, data, dict(headers), method=method), timeout=30) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, json.load(error)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def user(text):
    return [{"role": "user", "content": text}]
