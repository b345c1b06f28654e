"""Where the viewer puts each step. The agents here sign the messages that they keep."""

import asyncio
from dataclasses import replace

import pytest
import scripted
from advised import ASK
from hypothesis import given
from hypothesis import strategies as st

from apprentice import Env, Recipe, ToolEnv, Transition
from apprentice.advice.briefing import Briefing
from apprentice.advice.sampled.ability import SampledAsking
from apprentice.agents.ability import Briefed
from apprentice.rollouts.episode import run_episode
from apprentice.viewer.transcripts import transcript

QUESTION = {"role": "user", "content": "Which way?"}
CALL, BROKEN = '<call>look {"side": "left"}', '<call>look {"side'
both_formats = pytest.mark.parametrize("is_format_1", [False, True], ids=["current", "format 1"])


def look(side: str) -> str:
    """Look."""
    return "a wall"


class Walk(Env):
    """It goes on for as long as the limit on turns allows."""

    tools = (look,)

    def __init__(self, *examples):
        self.messages = [*examples, QUESTION]

    def reset(self):
        return self.messages

    def step(self, reply):
        results = [call.result("a wall") for call in reply.calls]
        results = results or [{"role": "user", "content": "Go on."}]
        self.messages = [*self.messages, signed(reply), *results]
        return Transition(self.messages)


def walking(context, kept, turns, *examples):
    limit = {} if context == "append" else {"context_turns": kept}
    return {"env": lambda _: Walk(*examples), "max_turns": turns, "context": context, **limit}


def signed(reply):
    return reply.message | {"by": id(reply.step)}


def play(replies, expert=None, **settings):
    recipe = Recipe(model="unused", tasks=[{}], **settings)
    task = Briefed(0, {}, {"advice": Briefing({}, expert=expert, reflects=True)})
    speaker, abilities = scripted.speaker(replies), [SampledAsking(recipe)]
    return asyncio.run(run_episode(recipe, scripted.CHAT, 4000, task, speaker, abilities))


def turns(episode, is_format_1, context="append", kept=1):
    """Each turn as its label, its text and its step's number."""
    if is_format_1:
        episode = replace(episode, steps=[replace(s, message=None, place=0) for s in episode.steps])
    settings = {"model": "unused", "context": context, "context_turns": kept}
    shown = transcript(episode, settings)["turns"]
    found = [(t["role"], t["text"], t["step"] and t["step"]["number"]) for t in shown]
    assert [n for *_, n in found if n is not None] == list(range(len(episode.steps)))
    return found


def assert_placed_as_signed(episode, is_format_1, context="append", kept=1):
    numbers = {id(step): n for n, step in enumerate(episode.steps)}
    expected = [numbers.get(message.get("by")) for message in episode.messages[:-1]]
    shown = turns(episode, is_format_1, context, kept)
    placed = [n for role, _, n in shown if "another context" not in role]
    assert placed == [*expected, len(episode.steps) - 1]


@both_formats
@given(
    replies=st.lists(st.sampled_from(["left", "left!", "", CALL, BROKEN]), min_size=1, max_size=9),
    context=st.sampled_from(["append", "window", "summarize"]),
    kept=st.integers(1, 3),
)
def test_credit_stands_beside_its_own_reply_in_every_context(is_format_1, replies, context, kept):
    if is_format_1 and context == "summarize":  # in that format every summary was used
        replies = [reply if n % (kept + 1) else "left" for n, reply in enumerate(replies * 12)]
    episode = play(replies, **walking(context, kept, 6))
    assert_placed_as_signed(episode, is_format_1, context, kept)


@both_formats
def test_the_asking_gets_the_credit_and_the_answer_is_the_experts(is_format_1):
    def env(task):
        return ToolEnv("Which way?", outcome=lambda answer: 1)

    episode = play([ASK, "north"], lambda question: "north", env=env)
    assert turns(episode, is_format_1)[1:] == [
        ("assistant", "", 0),
        ("tool", "north", None),
        ("expert", "north", None),
        ("reflection, in another context", "north", 1),
    ]


@both_formats
def test_an_earlier_answer_of_the_expert_is_not_taken_for_an_equal_reply(is_format_1):
    replies = ["north", ASK, "north", "north", "south"]
    episode = play(replies, lambda question: "north", env=lambda _: Walk(), max_turns=4)
    assert [(role, n) for role, _, n in turns(episode, is_format_1) if role != "user"] == [
        ("assistant", 0),
        ("agent, in another context", 1),
        ("expert", None),
        ("reflection, in another context", 2),
        ("assistant", 3),
        ("assistant", 4),
    ]


@both_formats
def test_an_answer_that_left_the_window_still_follows_its_asking(is_format_1):
    episode = play([ASK, "a lesson", "left"], lambda question: "north", **walking("window", 1, 4))
    assert turns(episode, is_format_1, "window")[1:5] == [
        ("agent, in another context", "", 0),
        ("expert", "north", None),
        ("reflection, in another context", "a lesson", 1),
        ("agent, in another context", "left", 2),
    ]


@pytest.mark.parametrize(("context", "is_format_1"), [("append", True), ("window", False)])
def test_an_example_in_the_prompt_gets_no_credit(context, is_format_1):
    examples = QUESTION, {"role": "assistant", "content": "left"}
    episode = play(["left"], **walking(context, 1, 4, *examples))
    assert_placed_as_signed(episode, is_format_1, context)


@both_formats
@pytest.mark.parametrize(
    ("role", "aside"),
    [
        ("critic", lambda said: said[:1]),
        ("critic", lambda said: [*said, {"role": "user", "content": "Check it."}]),
        ("agent", lambda said: [{"role": "user", "content": "Another matter."}]),
    ],
    ids=["the same prompt", "the whole conversation", "the same role"],
)
def test_an_equal_reply_in_another_conversation_stands_apart(is_format_1, role, aside):
    async def agent(policy, task):
        said = [QUESTION, signed(await policy.act([QUESTION]))]
        await policy.act(aside(said), role=role)
        await policy.act([*said, QUESTION])

    assert_placed_as_signed(play(["Yes"], agent=agent), is_format_1)


@both_formats
def test_roles_that_share_a_conversation_each_keep_their_reply(is_format_1):
    async def agent(policy, task):
        said = []
        for role in ("buyer", "seller", "buyer", "buyer", "seller"):
            said += [QUESTION, signed(await policy.act([*said, QUESTION], role=role))]

    episode = play(["Yes"], agent=agent)
    assert_placed_as_signed(episode, is_format_1)
    assert [role for role, *_ in turns(episode, is_format_1)][1:4] == ["buyer", "user", "seller"]


def test_of_several_equal_calls_the_one_that_was_kept_is_placed():
    async def agent(policy, task):
        first, _ = [await policy.act([QUESTION], tools=[look]) for _ in range(2)]
        await policy.act([QUESTION, signed(first), first.calls[0].result("a wall")], tools=[look])

    assert_placed_as_signed(play([CALL], agent=agent), is_format_1=False)


@both_formats
def test_a_reply_that_the_agent_keeps_without_its_reasoning_is_placed(is_format_1):
    async def agent(policy, task):
        reply = await policy.act([QUESTION])
        await policy.act([QUESTION, signed(reply) | {"content": reply.text.strip()}, QUESTION])

    assert_placed_as_signed(play(["<think>Hm.</think> left\n"], agent=agent), is_format_1)
