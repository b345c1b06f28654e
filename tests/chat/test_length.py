"""Oversized input is refused at a cost that the limit bounds, and what fits never is."""

import asyncio
import threading

import pytest
import scripted
import tiny
from hypothesis import given
from hypothesis import strategies as st

import apprentice
from apprentice import Episode, Policy, ToolCall, UserError
from apprentice.agents.policy import PromptTooLong
from apprentice.chat import length
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import assistant_message

WIDE = "=" * 120
"""One token, as real vocabularies have them."""
QWEN = ChatFormat.of(tiny.tokenizer(tiny.real_template("qwen3"), added=[WIDE]))
CALL = ToolCall("f")


def user(text):
    return {"role": "user", "content": text}


def act(messages, room, tools=()):
    policy = Policy(Episode(0), QWEN, scripted.speaker(["ok"], QWEN), 2, room)
    return policy.act(messages, tools=tools)


@pytest.fixture
def encoded(monkeypatch):
    """The length of every text that reaches a tokenizer."""
    lengths, kind = [], type(QWEN.template.tokenizer)
    original = kind.encode

    def encode(self, text, **options):
        lengths.append(len(text))
        assert sum(lengths) < 1_000_000
        return original(self, text, **options)

    monkeypatch.setattr(kind, "encode", encode)
    return lengths


def test_a_huge_task_is_named_before_it_is_tokenized(recipe, out, encoded):
    huge = {"id": "huge", "question": "word " * 3_000_000}
    with pytest.raises(UserError, match=r"'huge' does not fit.* at least \d+ tokens"):
        apprentice.train(recipe.with_settings(eval_tasks=[huge]), out)
    assert max(encoded) < 1000


TEXT = "word " * 780_000
DESCRIBED = {"type": "function", "function": {"name": "f", "description": TEXT}}
OVERSIZED = {
    "text": ([user(TEXT)], []),
    "spaces": ([user(" " * len(TEXT))], []),
    "tool": ([user("go")], [DESCRIBED]),
    "arguments": ([user("go"), assistant_message("", [ToolCall("f", {"x": TEXT})])], []),
    "many messages": ([user("a"), assistant_message("b")] * 30_000, []),
    "many results": ([user("a"), *[assistant_message("", [CALL]), CALL.result("b")] * 9000], []),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_long_context_reads_no_more_of_an_oversized_prompt_than_it_holds(name, encoded):
    messages, tools = OVERSIZED[name]
    with pytest.raises(PromptTooLong, match="at least"):
        asyncio.run(act(messages, 128_000, tools))
    assert sum(encoded) < 500_000


TURNS = [
    [user(WIDE * 9)],
    [user("ab" * 40)],
    [user(" \n" * 30)],
    [{"role": "system", "content": "rule"}],
    [assistant_message(f"<think>{'dropped later ' * 200}</think>yes")],
    [assistant_message("", [CALL]), CALL.result(WIDE), CALL.result("")],
]


@given(st.lists(st.sampled_from(TURNS), min_size=1, max_size=12), st.sampled_from([3, 1000]))
def test_a_prompt_that_fits_exactly_is_never_refused(turns, block):
    messages = [user("go"), *(message for turn in turns for message in turn), user(WIDE * 50)]
    expected = QWEN.template.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(length, "SMALL", 2000)
        patch.setattr(length, "_MESSAGES_A_BLOCK", block)
        patch.setattr(length, "_USUAL_BYTES_A_TOKEN", 0)
        assert Conversation(QWEN).whole(messages, [], len(expected)).ids == expected
        assert not Conversation(QWEN).whole(messages, [], len(expected) - 1).ids


def test_a_short_prompt_is_answered_while_a_long_one_is_being_encoded(monkeypatch):
    answered, original = threading.Event(), QWEN.renderer.render

    def encode(messages, *more, **options):
        assert len(messages[0]["content"]) < 1000 or answered.wait(10)
        return original(messages, *more, **options)

    async def both():
        long = asyncio.create_task(act([user("a" * 30_000)], 128_000))
        await asyncio.sleep(0)
        short = await act([user("a")], 128_000)
        answered.set()
        return short.text, (await long).text

    monkeypatch.setattr(QWEN.renderer, "render", encode)
    assert asyncio.run(both()) == ("ok", "ok")


def test_a_short_turn_does_not_overtake_a_long_one_of_its_episode():
    async def agent(policy, task):
        await asyncio.gather(policy.act([user("a" * 30_000)]), policy.act([user("b")]))

    steps = scripted.episode(["ok"], agent=agent, room=40_000).steps
    assert len(steps[0].prompt_ids) > 30_000 > len(steps[1].prompt_ids)


def test_many_results_are_shortened_in_few_passes_and_no_further_than_needed(encoded):
    messages = [user("go"), *[assistant_message("", [CALL]), CALL.result("r" * 400)] * 100]
    prompt = asyncio.run(act(messages, 30_000)).step.prompt_ids
    assert 29_800 < len(prompt) <= 30_000
    assert sum(length > 10_000 for length in encoded) < 15
