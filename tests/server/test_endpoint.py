"""Agents that reach their model over HTTP, through real clients."""

import asyncio
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import openai
import pytest
import scripted
import tiny
from clients import send, user

import apprentice
from apprentice import Ending, Recipe, ToolCall
from apprentice.chat.format import ChatFormat
from apprentice.chat.steering import Steering
from apprentice.rollouts.episode import run_episode
from apprentice.server import over_http
from apprentice.tasks import Task

EXAMPLES = Path(__file__).parents[2] / "examples"
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]
CALL = '<call>f {"n": 1}'


def client_of(endpoint, kind=openai.OpenAI, **options):
    return kind(**{"base_url": endpoint.base_url, "api_key": endpoint.api_key} | options)


def play(replies, script, **settings):
    """`script` gets the client's `create`, and the endpoint."""

    def agent(endpoint, task):
        def create(messages, **options):
            completions = client_of(endpoint).chat.completions
            return completions.create(model="any", messages=messages, **options)

        script(create, endpoint)
        return 1.0

    episode = scripted.episode(replies, agent=over_http(agent), **settings)
    assert episode.error is None, episode.error
    return episode


def by_place(task, episodes):
    return list(range(len(episodes)))


@pytest.mark.parametrize(
    ("example", "needs"),
    [("openai", "openai"), ("agents_sdk", "agents.run"), ("langgraph", "langchain_openai")],
)
def test_an_example_makes_a_real_update_on_the_sampled_ids(example, needs, model_folder, out):
    """A tiny model first learns, through the example, to make one lookup and then to answer."""
    pytest.importorskip(needs)
    recipe = apprentice.load_recipe(EXAMPLES / f"with_{example}.py")
    call = ToolCall("lookup", {"name": "Al", "field": "city"})
    recipe = recipe.with_settings(
        model=model_folder,
        tasks=[recipe.tasks[0] | {"id": city} for city in ("Rome", "Oslo")],
        demonstrator=lambda task: [call, task["id"]],
        score_group=lambda _, group: [sum(e.steps[-1].action_ids) / 100 for e in group],
        lora_rank=0,
        imitation_epochs=120,
        imitation_learning_rate=1e-2,
        eval_limit=1,
        updates=1,
        tasks_per_update=2,
        group_size=6,
        temperature=0.5,
        max_turn_tokens=48,
    )
    run = apprentice.train(recipe, out)
    (row,) = run.metrics
    assert row["unscored"] == 0 and row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4
    calling = [e.steps for e in run.episodes() if e.steps[0].called]
    assert calling
    for first, second, *_ in calling:
        said = first.prompt_ids + first.action_ids
        assert second.prompt_ids[: len(said)] == said


def test_history_keeps_the_sampled_ids_and_branches_where_it_was_edited():
    a, b, merged = scripted.CHAT.template.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])

    async def speak(turn):
        return apprentice.Step(
            turn.prompt_ids, [a, b, scripted.CHAT.template.tokenizer.eos_token_id]
        )

    @over_http
    def agent(endpoint, task):
        create = client_of(endpoint).chat.completions.create
        text = create(model="m", messages=user("q")).choices[0].message.content
        for content in ([{"type": "text", "text": piece} for piece in text], f"{text}!"):
            earlier = {"role": "assistant", "content": content}
            create(model="m", messages=[*user("q"), earlier, *user("more")])
        return 1

    recipe = Recipe(model="unused", tasks=[{}], agent=agent)
    first, kept, edited = asyncio.run(
        run_episode(recipe, scripted.CHAT, 999, Task(0, {}), speak)
    ).steps
    start = len(first.prompt_ids)
    assert (kept.prompt_ids[start : start + 2], edited.prompt_ids[start]) == ([a, b], merged)


def test_calls_usage_and_rewards_arrive_whole_or_streamed():
    def script(create, endpoint):
        whole = create(user("q"), tools=TOOLS)
        endpoint.reward(0.25, "called")
        stream = client_of(endpoint).chat.completions.stream
        options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
        with stream(model="any", messages=user("q"), **options) as events:
            streamed = events.get_final_completion()
        for completion in (whole, streamed):
            (choice,) = completion.choices
            calls = [
                (c.function.name, json.loads(c.function.arguments))
                for c in choice.message.tool_calls
            ]
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "So")
            assert calls == [("f", {"n": 1})] * 2 and completion.usage.completion_tokens == 37
        assert (
            len(
                create(user("q"), tools=TOOLS, parallel_tool_calls=False)
                .choices[0]
                .message.tool_calls
            )
            == 1
        )
        assert (
            create(user("q"), tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
        )

    steps = play([f"So\n{CALL}\n{CALL}"], script).steps
    assert [step.rewards for step in steps] == [{"called": 0.25}, {}, {}, {}]


def test_a_reply_that_is_cut_off_between_two_calls_has_not_finished():
    def script(create, _):
        (whole,) = create(user("q"), tools=TOOLS).choices
        *_, last = create(user("q"), tools=TOOLS, stream=True)
        assert whole.message.tool_calls
        assert whole.finish_reason == last.choices[0].finish_reason == "length"

    play([scripted.CutOff(f"{CALL}\n")], script)


def test_a_malformed_call_comes_back_as_its_text():
    def script(create, _):
        assert create(user("q"), tools=TOOLS).choices[0].message.content == "<call>f {"

    play(["<call>f {"], script)


def test_only_a_marked_retry_is_not_a_new_step():
    def script(create, _):
        retry, keyed = {"x-stainless-retry-count": "1"}, {"Idempotency-Key": "k"}
        replies = [create(user("q"), extra_headers=h) for h in ({}, retry, {}, keyed, keyed)]
        assert [reply.choices[0].message.content for reply in replies] == list("11233")

    assert len(play(list("1234"), script).steps) == 3


def test_a_request_that_times_out_is_cancelled_and_its_retry_counts_once():
    speak, cancelled = scripted.speaker(["late", "prompt"]), []

    async def slow_at_first(turn):
        try:
            await asyncio.sleep(0 if turn.index else 60)
        except asyncio.CancelledError:
            cancelled.append(turn.index)
            raise
        return await speak(turn)

    @over_http
    def agent(endpoint, task):
        client_of(endpoint, timeout=1).chat.completions.create(model="m", messages=user("q"))
        return 1

    recipe = Recipe(model="unused", tasks=[{}], agent=agent, max_turns=1)
    episode = asyncio.run(run_episode(recipe, scripted.CHAT, 999, Task(0, {}), slow_at_first))
    assert ([step.text for step in episode.steps], episode.outcome, cancelled) == (
        ["prompt"],
        1,
        [0],
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, "n=2 is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "only text"),
        ({"messages": user("x" * 5000)}, "too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_as_openai_would(options, cause):
    def script(create, _):
        with pytest.raises(openai.BadRequestError, match=cause) as refused:
            create(**{"messages": user("q")} | options)
        assert refused.value.type == "invalid_request_error"
        create(user("q"))

    assert len(play(["a"], script).steps) == 1


def test_an_endpoint_takes_only_its_own_key_and_closes_with_its_episode():
    seen = []

    def script(create, endpoint):
        with pytest.raises(openai.AuthenticationError):
            client_of(endpoint, api_key="other").models.list()
        seen.append(endpoint)
        create(user("q"))

    play(["a"], script)
    with pytest.raises(openai.NotFoundError, match="has ended"):
        client_of(seen[0]).models.list()


def test_running_out_of_turns_is_scored_though_the_client_raises():
    episode = play(["a"], lambda create, _: [create(user("q")) for _ in range(3)], max_turns=2)
    assert (episode.outcome, episode.ending, len(episode.steps)) == (0, Ending.OUT_OF_TURNS, 2)


def test_an_agent_that_shortens_its_history_goes_on():
    def script(create, _):
        create(user("q"))
        with pytest.raises(openai.BadRequestError) as refused:
            create(user("x" * 5000))
        assert refused.value.code == "context_length_exceeded"
        create(user("q"))

    assert play(["a"], script).ending is Ending.FINISHED


def test_a_helper_that_a_command_leaves_behind_holds_nothing_up():
    @over_http
    async def agent(endpoint, task):
        raise ValueError(await endpoint.run(["sh", "-c", "sleep 99 & echo done"]))

    assert "ValueError: done" in scripted.episode(["a"], agent=agent, episode_timeout=9).error


def test_an_agent_that_never_calls_is_not_scored():
    episode = scripted.episode(["a"], agent=over_http(lambda *_: 1.0))
    assert "never called" in episode.error and episode.error_type == "UserError"


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize(
    "refused",
    [
        lambda client: client.chat.completions.create(model="m", messages=user("q"), n=2),
        lambda client: client.responses.create(model="m", input="q"),
        lambda client: client.embeddings.create(model="other", input="q"),
    ],
)
def test_a_request_that_we_do_not_support_is_not_the_models_fault(refused, swallows):
    @over_http
    def agent(endpoint, task):
        client_of(endpoint).chat.completions.create(model="m", messages=user("q"))
        with suppress(*[openai.APIError] * swallows):
            refused(client_of(endpoint))
        return 0

    episode = scripted.episode(["a"], agent=agent)
    assert (episode.outcome, episode.error_type) == (None, "UserError")
    assert "refused a request" in episode.error


def test_a_command_that_cannot_start_is_the_recipes_fault():
    @over_http
    async def agent(endpoint, task):
        await endpoint.run(["./no-such-agent"])

    assert "UserError: Cannot start ./no-such" in scripted.episode(["a"], agent=agent).error


def test_a_blocking_client_in_an_async_agent_is_named(monkeypatch):
    monkeypatch.setattr("apprentice.server.endpoint._BLOCKED_AFTER", 0.1)

    @over_http
    async def agent(endpoint, task):
        client_of(endpoint).chat.completions.create(model="m", messages=user("q"))

    assert "blocking client" in scripted.episode(["a"], agent=agent).error


def test_steered_and_overruled_replies_train_exactly(recipe, out, caplog):
    seen = []

    @over_http
    def agent(endpoint, task):
        url, key = (
            f"{endpoint.base_url}/chat/completions",
            {"Authorization": f"Bearer {endpoint.api_key}"},
        )
        named = {"type": "function", "function": {"name": "g"}}
        for options in (
            {"stop": list("abcdefghijklmnop"), "temperature": 0, "top_p": 0.1},
            {"tools": TOOLS, "tool_choice": named, "max_tokens": 3},
        ):
            seen.append(send(url, {"messages": user("q"), **options}, key)[1]["choices"][0])
        return 0

    recipe = recipe.with_settings(env=None, agent=agent, score_group=by_place, max_turn_tokens=60)
    run = apprentice.train(recipe.with_settings(updates=1), out)
    decode = scripted.CHAT.template.decode
    stopped, forced = zip(*(episode.steps for episode in run.episodes()), strict=True)
    assert run.metrics[0]["logprob_gap"] < 1e-4 and "set temperature" in caplog.text
    assert len({tuple(step.action_ids) for step in stopped}) == 8
    for step in stopped:
        assert not set(decode(step.action_ids[:-1]) + step.text) & set("abcdefghijklmnop")
    assert any(decode(s.action_ids[-1:]).isalpha() and not s.cut_off for s in stopped)
    assert all(
        decode(s.prompt_ids).endswith('<call>g {"') and len(s.action_ids) <= 3 for s in forced
    )
    assert any(choice["finish_reason"] == "length" for choice in seen)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
@pytest.mark.parametrize("names", [["f"], ["f", "g"]])
def test_a_forced_call_opens_as_the_template_writes_it(template, names):
    special = (
        ("<|eot_id|>", "<|start_header_id|>")
        if "llama" in template
        else ("<|im_end|>", "<|im_start|>")
    )
    chat = ChatFormat.of(tiny.tokenizer(tiny.real_template(template), special))
    opening = chat.template.decode(Steering(must_call=names).opening(chat, TOOLS))
    assert '{"name": "' in opening and ('"f"' in opening) == (len(names) == 1)


NODE = """
const content = require("fs").readFileSync(0, "utf8");
fetch(process.env.OPENAI_BASE_URL + "/chat/completions", {
  method: "POST",
  headers: {authorization: "Bearer " + process.env.OPENAI_API_KEY},
  body: JSON.stringify({messages: [{role: "user", content}]}),
}).then(r => r.json()).then(r => console.log(r.choices[0].message.content))
"""


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_an_agent_in_another_language_is_recorded():
    @over_http
    async def agent(endpoint, task):
        return await endpoint.run(["node", "-e", NODE], input="$(date); é") == "Rome"

    episode = scripted.episode(["Rome"], agent=agent)
    assert (episode.outcome, episode.messages[0]["content"]) == (1, "$(date); é")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("exit('no way')", "exited with 1:\nno way"),
        ("__import__('time').sleep(99)", "episode_timeout"),
    ],
)
def test_a_command_that_fails_or_hangs_leaves_its_episode_unscored(code, cause):
    @over_http
    async def agent(endpoint, task):
        await endpoint.run([sys.executable, "-c", code])

    episode = scripted.episode(["a"], agent=agent, episode_timeout=2)
    assert episode.outcome is None and cause in episode.error
