"""The work of a step, and what it leaves in memory and on disk, follow what is new in it."""

import json
import pickle
from collections import Counter
from copy import deepcopy
from dataclasses import asdict, replace

import pytest
import scripted
from families import FAMILIES, chat_of
from hypothesis import given
from hypothesis import strategies as st

from apprentice import PolicyWrapper, Step, Tool, ToolCall, ToolEnv
from apprentice.chat import loops, normalising
from apprentice.chat.messages import assistant_message
from apprentice.chat.normalising import Normalizer, normalized
from apprentice.chat.prompts import Prompts
from apprentice.runs.episode_files import read_episodes, write_episodes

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


def test_a_result_takes_its_name_from_a_call_that_is_still_there():
    normalizer, result = Normalizer(), {"role": "tool", "tool_call_id": "1", "content": "r"}
    f, g = (assistant_message("", [ToolCall(name, id="1")]) for name in "fg")
    for messages in ([f], [f, result], [f, g, result], [f, result], [result]):
        assert normalizer(messages) == normalized(messages)
