import asyncio
from contextlib import suppress

import pytest
import scripted
from scripted import CHAT, CutOff, episode

from apprentice import Ending, Env, Recipe, Transition
from apprentice.rollouts.episode import run_episode
from apprentice.tasks import Task


def user(text):
    return [{"role": "user", "content": text}]


class Scripted(Env):
    def __init__(self, *transitions):
        self.transitions, self.closed = list(transitions), 0

    def reset(self):
        return user("start")

    async def step(self, reply):
        transition = self.transitions.pop(0)
        return await asyncio.sleep(60) if transition == "hang" else transition

    def close(self):
        self.closed += 1


def test_step_rewards_and_the_outcome_add_up_and_the_context_may_be_rewritten():
    env = Scripted(
        Transition(user("rewritten"), {"a": 0.1}),
        Transition([], {"b": 0.2}, terminated=True, outcome=1),
    )
    played = episode(["go"], env=lambda _: env)
    assert played.reward == pytest.approx(1.3)
    assert played.steps[1].prompt_ids == CHAT.template.encode(user("rewritten"))
    assert env.closed == 1


@pytest.mark.parametrize(
    ("transitions", "ending", "outcome"),
    [
        ([], Ending.ERROR, None),
        (["hang"], Ending.TIMEOUT, None),
        ([Transition([], truncated=True)], Ending.TRUNCATED, 0),
        ([Transition(user("on"), outcome=0.4)] * 2, Ending.OUT_OF_TURNS, 0.4),
    ],
)
def test_close_runs_once_however_the_episode_ends(transitions, ending, outcome):
    env = Scripted(*transitions)
    played = episode(["go"], env=lambda _: env, episode_timeout=0.5, max_turns=2)
    assert (played.ending, played.outcome, env.closed) == (ending, outcome, 1)


def test_an_agent_gets_only_the_rewards_that_it_gives():
    async def agent(policy, task):
        draft = await policy.act(user("q"), state="opening")
        draft.reward(0.1, name="drafted")
        final = await policy.act([*user("q"), draft.message, *user("Check it.")], role="checker")
        return float(draft.cut_off and final.text == "b")

    played = episode([CutOff("a"), "b"], agent=agent)
    assert [(step.role, step.rewards) for step in played.steps] == [
        ("agent", {"drafted": 0.1}),
        ("checker", {}),
    ]
    assert played.reward == 1.1


async def retrying(policy, task):
    for _ in range(100):
        with suppress(Exception):
            await policy.act(user("again"))
    return 1


async def fanning_out(policy, task):
    for _ in range(100):
        async with asyncio.TaskGroup() as group:
            group.create_task(policy.act(user("again")))


@pytest.mark.parametrize("agent", [retrying, fanning_out])
def test_an_agent_that_does_not_stop_is_stopped_at_max_turns(agent):
    played = episode(["a"], agent=agent, max_turns=3)
    assert (len(played.steps), played.ending, played.reward) == (3, Ending.OUT_OF_TURNS, 0)


def test_concurrent_turns_keep_their_order_and_the_models_time_is_not_the_episodes():
    async def agent(policy, task):
        await asyncio.gather(policy.act(user("slow")), policy.act(user("quick")))
        return 1

    async def speak(turn):
        await asyncio.sleep(0.8 if turn.index == 0 else 0)
        return await scripted.speaker(["first", "second"])(turn)

    recipe = Recipe(model="unused", tasks=[{}], agent=agent, episode_timeout=0.5)
    played = asyncio.run(run_episode(recipe, CHAT, 1000, Task(0, {}), speak))
    assert ([step.text for step in played.steps], played.outcome) == (["first", "second"], 1)
