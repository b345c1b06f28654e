"""A served run inside the test's process, and the clients that call it."""

import asyncio
import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from apprentice.launch import service_for
from apprentice.server.hosting import Server
from apprentice.serving.api import api, keep_working


@contextmanager
def served(run, recipe_file=None, options=(), **settings):
    """Yields its address, and the service."""
    stop = Future()

    async def until_stopped():
        await asyncio.wrap_future(stop)

    with (
        closing(Server()) as server,
        service_for(run, settings, recipe_file, **dict(options)) as service,
    ):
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


def ask(url, text, model="run-agent", **options):
    return send(f"{url}/v1/chat/completions", {"model": model, "messages": user(text), **options})


def content(response):
    return response[1]["choices"][0]["message"]["content"]


def questions(url):
    return send(f"{url}/api/questions")[1]["questions"]


def answer(url, card, text, **options):
    assert send(f"{url}/api/questions/{card['id']}", {"answer": text, **options})[0] == 200


def give_feedback(url, response, **feedback):
    assert send(f"{url}/v1/feedback", {"id": response[1]["id"], **feedback})[0] == 200


def advised_reply(url, question, text, share=None, **options):
    """The agent must ask the expert, who answers `text`, or with None declines."""
    known = {card["id"] for card in questions(url)}
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(ask, url, question, **options)
        new = eventually(
            lambda: [c for c in questions(url) if c["id"] not in known] or caller.done()
        )
        assert not caller.done(), f"it did not ask: {caller.result()}"
        if text is None:
            send(f"{url}/api/questions/{new[0]['id']}", method="DELETE")
        else:
            answer(url, new[0], text, **({} if share is None else {"share": share}))
        return caller.result()


def has_to_ask(url, question, **options):
    return content(advised_reply(url, question, None, **options)) is not None


def left_open(url, question, **options):
    """The card of a caller that has hung up."""
    body = json.dumps({"model": "run-agent", "messages": user(question), **options})
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", body)
        eventually(lambda: any(card["waiting"] for card in questions(url)))
    eventually(lambda: not any(card["waiting"] for card in questions(url)))
    return questions(url)[-1]


def harvested(command, run, folder, *options):
    """What the command says, the tasks and the demonstrations."""
    code, said, error = command("harvest", run.path, folder, *options)
    assert code == 0, error
    files = (folder / f"{name}.jsonl" for name in ("tasks", "demonstrations"))
    return said, *([json.loads(line) for line in f.read_text().splitlines()] for f in files)
