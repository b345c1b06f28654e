"""A protocol that is added from outside is spoken in training and in serving."""

import json
import sys
from functools import cache
from urllib.request import urlopen

import advised
import pytest
import scripted
from clients import send, served, user
from pydantic import BaseModel

import apprentice
from apprentice.server import endpoint, over_http
from apprentice.server.neutral import Answer, ModelRequest, Protocol
from apprentice.server.protocols import PROTOCOLS
from apprentice.server.web import parsed


class Prompt(BaseModel):
    model: str = ""
    text: str
    stream: bool = False


class Say(Protocol):
    path = "/say"

    def __init__(self, body):
        given = parsed(body, Prompt)
        self.asked = ModelRequest(given.model, user(given.text), stream=given.stream)

    def whole(self, answer):
        return {"id": self.asked.reply_id, "said": answer.message["content"]}

    async def streamed(self, parts):
        async for part in parts:
            event = self.whole(part) if isinstance(part, Answer) else part
            yield f"data: {json.dumps(event)}\n\n"

    @staticmethod
    def variables(base_url, api_key):
        return {"SAY_URL": f"{base_url}/say"}

    @staticmethod
    def refusal(error):
        return {"sorry": str(error)}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    # The endpoint's server makes its routes once, and may have been started by another test.
    monkeypatch.setattr(endpoint, "_server", own_server := cache(endpoint._server.__wrapped__))
    PROTOCOLS.append(Say)
    yield
    PROTOCOLS.remove(Say)
    own_server().close()


def test_its_replies_are_steps_and_its_refusals_have_its_own_shape():
    seen = []

    @over_http
    def agent(endpoint, task):
        url, key = f"{endpoint.base_url}/say", {"Authorization": f"Bearer {endpoint.api_key}"}
        seen.extend([send(url, {"text": "q"}), send(url, {}, key)])
        return send(url, {"text": "q"}, key)[1]["said"] == "Rome"

    episode = scripted.episode(["Rome"], agent=agent)
    assert (episode.outcome, [step.text for step in episode.steps]) == (1, ["Rome"])
    assert seen == [
        (401, {"sorry": "The API key is wrong or missing."}),
        (400, {"sorry": "text: Field required"}),
    ]


def test_an_agent_in_another_process_finds_its_variables():
    @over_http
    async def agent(endpoint, task):
        url = await endpoint.run([sys.executable, "-c", "import os; print(os.environ['SAY_URL'])"])
        raise ValueError(url.removeprefix(endpoint.base_url))

    assert "ValueError: /say" in scripted.episode(["a"], agent=agent).error


def test_a_served_run_speaks_it_whole_and_streamed(recipe, out, monkeypatch):
    run = apprentice.train(recipe.with_settings(updates=0, eval_limit=1), out)
    with served(run) as (url, _):
        asked = {"model": "run", "text": "q"}
        whole = send(f"{url}/v1/say", asked)[1]
        with urlopen(f"{url}/v1/say", json.dumps(asked | {"stream": True}).encode()) as lines:
            *pieces, last = (json.loads(line[5:]) for line in lines if line.strip())
        assert (
            pieces and last["said"] == whole["said"] and whole["said"].startswith("".join(pieces))
        )
        assert send(f"{url}/v1/feedback", {"id": whole["id"], "score": 1})[0] == 200
        assert "no model 'gpt'" in send(f"{url}/v1/say", asked | {"model": "gpt"})[1]["sorry"]
    advised.reply_with(monkeypatch, lambda *_: "Rome")
    with served(run) as (url, _):
        assert send(f"{url}/v1/say", asked | {"model": "run-agent"})[1]["said"] == "Rome"
