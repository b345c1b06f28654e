"""The work of a step, and what it leaves in memory and on disk, follow what is new in it."""

import asyncio
import inspect
import json
import pickle
from collections import Counter
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from types import MappingProxyType, SimpleNamespace
from typing import Literal

import pytest
import scripted
from families import FAMILIES, chat_of
from hypothesis import given
from hypothesis import strategies as st

from apprentice import PolicyWrapper, Recipe, Reply, Step, Tool, ToolCall, ToolEnv
from apprentice.chat import loops, normalising
from apprentice.chat.length import SMALL
from apprentice.chat.messages import assistant_message, tool_schema
from apprentice.chat.normalising import Normalizer, normalized
from apprentice.chat.prompts import Prompts
from apprentice.chat.template import QUESTION
from apprentice.envs import DialogueEnv
from apprentice.rollouts.episode import run_episode
from apprentice.rollouts.scripts import demonstrating
from apprentice.runs.episode_files import read_episodes, write_episodes
from apprentice.tasks import Task

POLICY = "Be kind. " * 200


def find(name: str, limit: int) -> str:
    """Find a record."""
    return "nothing"


def with_tools(task):
    return ToolEnv("Who?", [find], system=POLICY, outcome=len)


async def chatting(policy, task):
    messages = [{"role": "system", "content": POLICY}, {"role": "user", "content": "Who?"}]
    while True:
        reply = await policy.act(messages, tools=[find])
        messages += [reply.message, reply.calls[0].result("nothing")]


def play(steps, chat=scripted.CHAT, call=FAMILIES["smollm2"][2], **code):
    code = code or {"env": with_tools}
    played = scripted.episode([call], chat=chat, room=50_000, max_turns=steps, **code)
    assert len(played.steps) == steps and played.error is None
    return played


@pytest.fixture
def work(monkeypatch):
    done = Counter()

    def count(owner, name, size):
        def counted(*arguments, **options):
            done[name] += size(*arguments)
            return original(*arguments, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(type(scripted.CHAT.template.tokenizer), "encode", lambda _, text: len(text))
    count(type(scripted.CHAT.template.tokenizer), "decode", lambda _, ids: len(ids))
    count(loops, "_place", lambda *_: 1)  # once for each turn of a template's loop
    count(normalising, "_message", lambda *_: 1)
    return done


@pytest.mark.parametrize("code", [{"env": with_tools}, {"agent": chatting}], ids=["env", "agent"])
@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_ten_times_the_steps_are_ten_times_the_work(family, code, work):
    chat, totals = chat_of(family), []
    for steps in (1, 8, 80):
        work.clear()
        play(steps, chat, FAMILIES[family][2], **code)
        totals.append(dict(work))
    assert len(totals[2]) == 4
    assert all(totals[2][name] <= 12 * totals[1][name] for name in totals[2])


def test_a_function_becomes_a_tool_once_unless_it_changes(monkeypatch):
    made, original = [], Tool.__init__
    monkeypatch.setattr(Tool, "__init__", lambda *given: made.append(1) or original(*given))
    play(5, agent=chatting)
    assert len(made) == 1

    async def agent(policy, task):
        doors = ["north"]

        def go(to: list = doors): ...
        def wait(): ...

        for word in ("south", "west"):
            wait.__doc__ = f"Wait {word}."
            doors.append(word)
            await policy.act([{"role": "user", "content": "Go."}], tools=[go, wait])

    shown = scripted.CHAT.template.decode(play(2, agent=agent).steps[1].prompt_ids)
    assert "Wait west." in shown and '"south", "west"' in shown


def test_a_policy_that_episodes_share_is_encoded_once(work):
    play(1, chat := chat_of("qwen3"))
    assert work.pop("encode") > len(POLICY)
    scripted.episode(
        ["x"], chat=chat, env=lambda _: ToolEnv("Why?", [find], system=POLICY, outcome=len)
    )
    assert 0 < work["encode"] < 100


def test_ten_times_the_steps_take_ten_times_the_bytes_to_ship_and_to_store(tmp_path):
    def sizes(steps):
        write_episodes(file := tmp_path / "episodes.jsonl", [played := play(steps)])
        assert [*read_episodes(file)] == [played] == [pickle.loads(pickle.dumps(played))]
        return file.stat().st_size, *(len(pickle.dumps(e)) for e in (played, *read_episodes(file)))

    assert all(long < 10 * short for short, long in zip(sizes(8), sizes(80), strict=True))


def test_what_episodes_share_is_stored_once(tmp_path):
    def asked(question, system):
        env = {"env": lambda _: ToolEnv(question, system=system, outcome=len)}
        played = scripted.episode([str(len(episodes))], room=50_000, **env)
        played.next_prompt_ids = [*played.steps[0].prompt_ids, 7]
        return played

    episodes, document = [], "A long text. " * 100
    for system in (POLICY, "Be brief. " * 200):
        for question in ("Who?", document, document, "Why?"):
            episodes.append(asked(question, system))
    write_episodes(file := tmp_path / "episodes.jsonl", episodes)
    assert [*read_episodes(file)] == episodes
    assert [file.read_text().count(text) for text in (POLICY, "Be brief. " * 200)] == [1, 1]
    lines = file.read_bytes().splitlines()
    assert [len(line) > 1000 for line in lines] == [True, True, False, False] * 2


def test_the_ids_of_a_prompt_are_a_list_to_those_who_use_them():
    first, step = play(3).steps[1:]
    ids = step.prompt_ids
    assert type(ids) is list and ids[: len(first.prompt_ids)] == first.prompt_ids
    assert json.loads(json.dumps(asdict(step)))["prompt_ids"] == ids
    assert replace(step) == deepcopy(step) == step != replace(step, prompt_ids=[1])
    before = first.prompt_ids
    step.prompt_ids = [7, *ids[1:]]
    step.prompt_ids += [8]
    assert step.prompt_ids == [7, *ids[1:], 8] and first.prompt_ids == before
    with pytest.raises(TypeError, match="prompt_ids"):
        Step()


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 1), max_size=3)), max_size=12))
def test_prompts_read_back_whole_and_only_equal_ones_share_a_state(changes):
    prompts, ids, held = Prompts(), [], []
    for dropped, added in changes:
        ids = ids[: max(0, len(ids) - dropped)] + added
        held.append((ids, prompts.digest(ids), prompts.add(ids)))
    for ids, state, shared in held:
        assert shared.whole() == ids and state == Prompts().digest(ids)
        assert all((state == other) == (ids == own) for own, other, _ in held)


def test_calls_lead_to_one_state_whether_they_come_together_or_apart():
    one, two = (f'<call>find {{"name": "{name}", "limit": 1}}' for name in "ab")
    ways = [[f"{one}\n{two}"], [one, two], [two, one], [two]]
    states = [scripted.episode([*way, "x"], env=with_tools).steps[-1].state for way in ways]
    assert states[0] == states[1] and len(set(states)) == 3


def test_a_wrapper_may_change_the_messages_that_it_is_given():
    class Shouting(PolicyWrapper):
        def shown(self, messages, tools):
            messages[1]["content"] += "!"
            for call in (call for m in messages for call in m.get("tool_calls", [])):
                call["function"]["name"] += "!"
            return messages, tools

    played = play(4, agent=lambda policy, task: chatting(Shouting(policy), task))
    shown = scripted.CHAT.template.decode(played.steps[-1].prompt_ids)
    assert shown.count("!") == 4 and "!!" not in shown


def test_what_a_wrapper_changes_in_one_call_stays_out_of_another_that_is_waiting():
    class Shouting(PolicyWrapper):
        def shown(self, messages, tools):
            messages[-1]["content"] += "!"
            return messages, tools

    async def agent(policy, task):
        long = [QUESTION | {"content": "x" * (SMALL + 1)}]  # the others wait while it is encoded
        prompts = (long, [QUESTION, assistant_message("No."), QUESTION], [QUESTION])
        await asyncio.gather(*map(Shouting(policy).act, prompts))

    shown = [scripted.CHAT.template.decode(step.prompt_ids) for step in play(3, agent=agent).steps]
    assert [text.count("!") for text in shown] == [1, 1, 1]


def test_a_result_takes_its_name_from_a_call_that_is_still_there():
    normalizer, result = Normalizer(), {"role": "tool", "tool_call_id": "1", "content": "r"}
    f, g = (assistant_message("", [ToolCall(name, id="1")]) for name in "fg")
    for messages in ([f], [f, result], [f, g, result], [f, result], [result]):
        assert normalizer(messages) == normalized(messages)


TOOL_CHANGES = {
    "name": lambda tool: setattr(tool, "__name__", "walk"),
    "choices": lambda tool: tool.__annotations__.update(door=Literal["b", "a"]),
    "default": lambda tool: setattr(tool, "__defaults__", (True,)),
    "named default": lambda tool: tool.__kwdefaults__.update(pace=1.0),
    "signature": lambda tool: setattr(tool, "__signature__", inspect.signature(find)),
}


@pytest.mark.parametrize("change", TOOL_CHANGES)
def test_a_function_that_is_changed_in_place_is_shown_as_it_is(change):
    def go(door: Literal["a", "b"], times=1, *, pace=1): ...

    async def agent(policy, task):
        await policy.act([QUESTION], tools=[go])
        TOOL_CHANGES[change](go)
        await policy.act([QUESTION], tools=[go])

    first, second = (step.prompt_ids for step in play(2, agent=agent).steps)
    assert first != second == scripted.CHAT.template.encode([QUESTION], [Tool(go).schema])


def test_a_schema_that_cannot_be_pickled_is_shown_as_it_is():
    parameters = {"type": "object", "properties": (properties := {})}
    schema = tool_schema("find", "Find.", MappingProxyType(parameters))

    async def agent(policy, task):
        for name in ("name", "limit"):
            properties[name] = {"type": "string"}
            await policy.act([QUESTION], tools=[schema])

    shown = play(2, agent=agent, call="No.").steps[1].prompt_ids
    assert shown == scripted.CHAT.template.encode([QUESTION], [schema])


def test_a_demonstrator_may_change_the_messages_that_it_is_sent():
    seen = []

    def demonstrator(task, messages):
        while True:
            seen.append(deepcopy(messages))
            messages[1]["content"] += " Think."
            for call in (call for m in messages for call in m.get("tool_calls", [])):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            messages = yield ToolCall("find", {"name": "a", "limit": 1})

    recipe = Recipe(model="any", tasks=[{}], env=with_tools, demonstrator=demonstrator, max_turns=3)
    speaker = demonstrating(recipe, scripted.CHAT, task := Task(0, {}))
    asyncio.run(run_episode(recipe, scripted.CHAT, 50_000, task, speaker))
    assert [messages[1]["content"] for messages in seen] == ["Who?"] * 3
    assert seen[2][:4] == seen[1]


def test_a_dialogue_has_a_short_state_that_tells_apart_what_the_user_said():
    def states(*lines):
        said = iter(lines)
        env = DialogueEnv(SimpleNamespace(respond=lambda _: next(said)), outcome=lambda: 1)
        reply = Reply("Yes?", [], assistant_message("Yes?"), Step([], []))
        return [asyncio.run(env.step(reply)).state for _ in lines]

    one, other = states("a", POLICY, "c"), states("a", "b", "c")
    assert one[0] == other[0] and len({*one, *other}) == 5
    assert len(repr(one[-1])) == len(repr(one[0]))


def test_a_method_that_caches_its_results_is_a_tool():
    class Shop:
        @cache  # noqa: B019
        def price(self, item: str): ...

    async def agent(policy, task):
        await policy.act([QUESTION], tools=[Shop().price])

    assert "price" in scripted.CHAT.template.decode(play(1, agent=agent).steps[0].prompt_ids)
