"""Hosted models, as helpers and as the policy, when their servers refuse, stall or die."""

import socket
import time
from email.utils import formatdate

import pytest
import scripted
from fake_openai import error, reply, serving
from starlette.responses import HTMLResponse

from apprentice import Ending, InfrastructureError, Recipe, ToolEnv
from apprentice.errors import StopRun
from apprentice.helper_models import HostedModel
from apprentice.launch import evaluator_for
from apprentice.models import services
from apprentice.rewards import Judge

OVERFLOWS = [
    error(400, "This model's maximum context length is 512 tokens. However, your prompt has 600"),
    error(400, "The decoder prompt (length 600) is longer than the maximum model length of 512."),
    error(400, "the request exceeds the available context size", type="exceed_context_size_error"),
    error(400, "Too long.", code="context_length_exceeded"),
]
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
QUESTION = [{"role": "user", "content": "q"}]


def look() -> str:
    """Look."""
    return "seen"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(services, "PATIENCE", {"never answered": 0, "gone": 0, "failing": 1e9})


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr("apprentice.models.hosted.RETRY_DELAYS", (0,) * 5)

    def episodes(url, count=1, on_episode=lambda: None):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        tasks = [{"id": number} for number in range(count)]
        recipe = Recipe(
            model="openai:big",
            env=lambda task: ToolEnv(str(task["id"]), [look], outcome=lambda a: a == "Rome"),
            tasks=[{"id": -1}],
            eval_tasks=tasks,
        )
        with evaluator_for(recipe, splits := recipe.split_tasks()) as player:
            options = {"key": 0, "attempts": 1, "temperature": 0, "version": 0}
            return player.collect([splits.evaluation], **options, on_episode=on_episode)

    return episodes


@pytest.fixture
def dead_url():
    with socket.socket() as held:  # bound, so that nothing else can listen there
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"


def test_retry_after_is_read_in_each_of_its_forms():
    assert services.retry_after({"retry-after": "7"}) == 7
    assert services.retry_after({"retry-after": "7", "retry-after-ms": "250"}) == 0.25
    for date in (
        formatdate(later := time.time() + 500, usegmt=True),
        time.asctime(time.gmtime(later)),
    ):
        assert 400 < services.retry_after({"retry-after": date}) <= 500
    assert services.retry_after({"retry-after": formatdate(0, usegmt=True)}) == 0
    for nonsense in ("", "soon", "-1", "nan", "inf"):
        assert services.retry_after({"retry-after": nonsense}) is None


def limited(answer):
    """It refuses whoever comes back sooner than it asked."""
    opens = []

    def respond(requests):
        opens.append(time.monotonic() + 0.4)
        is_open = time.monotonic() >= opens[0]
        return reply(answer) if is_open else error(429, headers={"Retry-After-Ms": "400"})

    return serving(respond)


def test_a_judge_waits_for_as_long_as_its_server_asks():
    with limited("Yes") as (url, requests):
        assert Judge(HostedModel("big", url), ["Good."]).score("task", "text") == 1
    assert len(requests) == 2


def test_a_hosted_policy_waits_for_as_long_as_its_server_asks(play):
    with limited("Rome") as (url, requests):
        assert play(url)[0].outcome == 1 and len(requests) == 2


def test_a_wait_of_hours_is_an_outage(play):
    with serving(lambda _: error(429, headers={"Retry-After": "7200"})) as (url, requests):
        with pytest.raises(InfrastructureError):
            HostedModel("big", url).say(QUESTION)
        assert play(url)[0].outcome is None and len(requests) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Look first."},
        {"reasoning": "Look first.", "reasoning_details": [{"type": "sealed", "data": "x"}]},
        {"tool_calls": [CALL | {"extra_content": {"google": {"thought_signature": "x"}}}]},
    ],
)
def test_a_hosted_model_gets_its_reasoning_back(play, fields):
    first = {"tool_calls": [CALL]} | fields
    responses = [reply(None, **first, annotations=[]), reply("<think>Oslo?</think>\nRome")]
    with serving(lambda requests: responses[len(requests) - 1]) as (url, requests):
        assert play(url)[0].outcome == 1
    assert requests[1]["messages"][1] == {"role": "assistant", "content": None, **first}


@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_a_prompt_that_outgrows_the_context_is_no_outage(play, overflow):
    with serving(lambda r: overflow if r[1:] else reply("", tool_calls=[CALL])) as (url, requests):
        (episode,) = play(url)
        assert (episode.ending, episode.outcome, len(requests)) == (Ending.OUT_OF_CONTEXT, 0, 2)
        assert "PromptTooLong" in play(url)[0].error
        with pytest.raises(ValueError, match="big failed"):
            HostedModel("big", url).say(QUESTION)


def test_a_dead_endpoint_stops_the_run_and_shows_no_progress(play, dead_url, impatient):
    done = []
    with pytest.raises(StopRun, match=r"Connection error.*OPENAI_BASE_URL"):
        play(dead_url, 200, lambda: done.append(1))
    assert not done


@pytest.mark.parametrize(
    "response",
    [
        error(502),
        error(401),
        error(400, "no such parameter"),
        error(429, code="insufficient_quota"),
        HTMLResponse("<p>Log in</p>"),
    ],
)
def test_an_endpoint_that_never_gives_a_reply_stops_the_run(play, impatient, response):
    with serving(lambda _: response) as (url, _), pytest.raises(StopRun, match="big failed"):
        play(url, 20)


def test_requests_that_a_live_server_fails_stop_nothing(play, impatient):
    def respond(requests):
        is_cursed = len(requests) > 4 and int(requests[-1]["messages"][0]["content"]) % 2
        return error(500) if is_cursed else reply("Rome")

    with serving(respond) as (url, _):
        outcomes = [episode.outcome for episode in play(url, 16)]
    assert outcomes[::2] == [1] * 8 and outcomes.count(None) >= 4


def test_a_dead_judge_stops_the_run(dead_url, impatient):
    def env(task):
        judge = Judge(HostedModel("big", dead_url), ["Good."])
        return ToolEnv("q", outcome=lambda answer: judge.score("q", answer))

    assert scripted.episode(["a"], env=env).outcome is None
    with pytest.raises(StopRun, match="big failed: Connection error"):
        for _ in range(3):
            scripted.episode(["a"], env=env)


def test_a_short_outage_stops_nothing():
    service = services.Service("big")
    service.answered()
    assert {type(service.failure("reset")) for _ in range(100)} == {InfrastructureError}


def test_a_hosted_models_arguments_come_back_in_its_history(play):
    function = {"name": "look", "arguments": '{"where": "up"}'}
    calling = reply(None, tool_calls=[{"id": "a", "type": "function", "function": function}])
    with serving(lambda requests: reply("done") if requests[1:] else calling) as (url, requests):
        play(url)
    assert requests[1]["messages"][-2]["tool_calls"][0]["function"] == function
