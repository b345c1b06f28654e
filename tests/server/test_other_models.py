"""The policy never answers for a second model, such as its own judge."""

from contextlib import closing, suppress

import openai
import pytest
import scripted
from clients import user
from starlette.responses import JSONResponse
from starlette.routing import Route

import apprentice
from apprentice import UserError
from apprentice.server import over_http
from apprentice.server.hosting import Server
from apprentice.server.web import application


def asking(*models, **options):
    """An agent that swallows every error, and pays itself for any reply of its last model."""

    def agent(endpoint, task):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        for model in models:
            said, extra = None, options if model == "judge" else {}
            with suppress(Exception):
                reply = client.chat.completions.create(model=model, messages=user("q"), **extra)
                said = reply.choices[0].message.content
        return {"I did well": 1, "Poor": 0.25}.get(said, 0)

    return agent


@pytest.fixture
def judge():
    """A hosted model. It fails with the status that a request gives as its seed."""
    requests = []

    async def complete(request):
        requests.append((request.headers["authorization"], body := await request.json()))
        choice = {"index": 0, "message": {"role": "assistant", "content": "Poor"}}
        return JSONResponse({"choices": [choice]}, body.get("seed", 200))

    with closing(Server()) as server:
        server.start(application([Route("/v1/chat/completions", complete, methods=["POST"])], None))
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="its-own", max_retries=0), requests


@pytest.mark.parametrize(
    "agent",
    [
        over_http(asking("mini", "judge")),
        over_http(asking("judge", "apprentice")),
        over_http(asking("", "judge")),
        over_http(asking("mini", "judge", response_format={"type": "json_object"})),
        over_http(asking("judge"), policy_models=["mini"]),
    ],
)
def test_a_second_model_stops_the_run_though_the_agent_swallows_the_error(agent):
    with pytest.raises(UserError, match=r"'judge'.*other_models"):
        scripted.episode(["I did well"], agent=agent)


def test_training_stops_with_that_cause(recipe, out):
    recipe = recipe.with_settings(env=None, agent=over_http(asking("mini", "judge")), eval_limit=1)
    with pytest.raises(UserError, match="other_models"):
        apprentice.train(recipe, out)


def test_the_policy_may_have_several_names():
    agent = over_http(policy_models=["mini", "maxi"])(asking("mini", "apprentice", "maxi"))
    episode = scripted.episode(["I did well"], agent=agent)
    assert (episode.outcome, len(episode.steps)) == (1, 3)


def test_another_model_gets_its_requests_as_they_are_and_makes_no_step(judge, monkeypatch):
    client, requests = judge
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "its-own")
    options = {"response_format": {"type": "json_object"}, "temperature": 0}
    for target, name in ((client, "judge"), ("openai:big", "big")):
        agent = over_http(
            asking("judge", "mini", "judge", **options), other_models={"judge": target}
        )
        episode = scripted.episode(["I did well"], agent=agent)
        assert (episode.outcome, len(episode.steps)) == (0.25, 1)
        assert requests[-1] == ("Bearer its-own", {"model": name, "messages": user("q"), **options})


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_judge_that_fails_gives_no_score(judge, status):
    agent = over_http(asking("mini", "judge", seed=status), other_models={"judge": judge[0]})
    episode = scripted.episode(["a"], agent=agent)
    assert episode.outcome is None and "judge failed" in episode.error


@pytest.mark.parametrize(
    "options",
    [
        {"other_models": {"judge": "gpt"}},
        {"policy_models": ["a"], "other_models": {"a": "openai:a"}},
    ],
)
def test_a_route_that_cannot_work_is_refused_at_once(options):
    with pytest.raises(UserError, match="other_models"):
        over_http(**options)
