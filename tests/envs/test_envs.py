import asyncio
import shutil
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import scripted

from apprentice import Ending
from apprentice.algorithms.advantages import step_rewards
from apprentice.envs import Browser, DialogueEnv, GymEnv, ModelUser, Pool, play_game
from apprentice.helper_models import HelperModel


class Reciting(HelperModel):
    def __init__(self, *replies):
        self.replies, self.heard = iter(replies), []

    def say(self, messages):
        self.heard = messages
        return next(self.replies)


def test_a_gym_episode_has_the_environments_own_return_and_timing():
    gymnasium = pytest.importorskip("gymnasium")
    episode = scripted.episode(
        ["[0.5]", "[-1]"],
        env=lambda _: GymEnv(gymnasium.make("Pendulum-v1"), 3, "Swing."),
        max_turns=3,
    )
    (plain := gymnasium.make("Pendulum-v1")).reset(seed=3)
    rewards = [plain.step([force])[1] for force in (0.5, -1, -1)]
    assert episode.outcome == pytest.approx(sum(rewards)) and episode.ending is Ending.OUT_OF_TURNS
    assert step_rewards(episode) == pytest.approx(rewards)


@pytest.mark.parametrize(
    ("observation", "shown"),
    [
        ('Say "é"\nto C:\\Bob', 'Say "é"\nto C:\\Bob'),
        (np.array([list("S. "), list("#.G")]), "S. \n#.G"),
        (np.asarray(["SF", "HG"], dtype="c"), "SF\nHG"),
        (np.array(["left", "北"]), '["left", "北"]'),
        (np.int64(4), "4"),
        (np.array(4), "4"),
        (np.array([[4, 2**60 + 1]]), "[[4, 1152921504606846977]]"),
        (np.array([0.1, 0.0002], np.float32), "[0.1, 0.0002]"),
        ((14, np.True_, None), "[14, true, null]"),
        ({"goal": "the café\ndoor", "at": np.uint8([1])}, '{"goal": "the café\ndoor", "at": [1]}'),
    ],
)
def test_an_observation_is_shown_as_it_is(observation, shown):
    world = SimpleNamespace(reset=lambda seed: (observation, {}))
    assert GymEnv(world, 0, "", actions={"go": 0}).reset()[-1]["content"] == shown


def test_gibberish_does_not_escape_the_cost_of_steps():
    gymnasium = pytest.importorskip("gymnasium")
    up, gibberish = (
        scripted.episode([reply], env=lambda _: GymEnv(gymnasium.make("CliffWalking-v1"), 0, ""))
        for reply in ("0", "blah")
    )
    assert gibberish.outcome <= up.outcome == -8 and gibberish.reward < up.reward
    assert up.steps[-2].state == up.steps[-1].state != up.steps[0].state


@pytest.mark.parametrize(
    ("reply", "is_valid"), [("1", True), ("2", False), ("0.5", False), ("{}", False)]
)
def test_only_an_element_of_the_space_is_an_action(reply, is_valid):
    gymnasium = pytest.importorskip("gymnasium")
    episode = scripted.episode(
        [reply], env=lambda _: GymEnv(gymnasium.make("CartPole-v1"), 0, ""), max_turns=1
    )
    assert ("invalid" not in episode.steps[0].rewards) == is_valid


def test_an_action_of_a_composite_space_reaches_the_environment():
    spaces, taken = pytest.importorskip("gymnasium").spaces, []
    world = SimpleNamespace(
        action_space=spaces.Dict(go=spaces.Tuple([spaces.Discrete(3)] * 2), say=spaces.Discrete(9)),
        reset=lambda seed: (0, {}),
        step=lambda action: (taken.append(action), 0, True, False, {}),
        close=lambda: None,
    )
    played = scripted.episode(['{"go": [2, 1], "say": 7}'], env=lambda _: GymEnv(world, 0, ""))
    assert taken == [{"go": (2, 1), "say": 7}] and not played.steps[0].rewards


@pytest.mark.parametrize(
    ("moves", "roles", "legal"), [("03142", (1, -1), 1), ("033", (-1, 0), 0), ("0x", (0, -1), 0)]
)
def test_each_player_gets_its_own_result(moves, roles, legal):
    pettingzoo = pytest.importorskip("pettingzoo")

    async def agent(policy, task):
        (game := pettingzoo.make("aec", "classic/tictactoe-v3")).reset()
        prompt = [{"role": "user", "content": "Move."}]
        return await play_game(policy, game, lambda *_: prompt, {str(n): n for n in range(9)})

    episode = scripted.episode(list(moves), agent=agent)
    assert (tuple(episode.role_outcomes.values()), episode.outcome) == (roles, legal)
    assert [step.role for step in episode.steps[:2]] == ["player_1", "player_2"]


def test_a_simulated_user_hides_the_goal_and_rates_the_agent():
    model, done = Reciting("Help!", "Order 7.", "LEAVE 8"), []

    def cancel(order: int) -> None:
        done.append(order)

    env = DialogueEnv(
        ModelUser(model, "Curt.", "secret goal"), [cancel], outcome=lambda: done == [7]
    )
    episode = scripted.episode(["Which?", '<call>cancel {"order": 7}', "Done."], env=lambda _: env)
    assert episode.reward == pytest.approx(1 + 0.25 * 0.8)
    assert "secret goal" not in str(episode.messages) and "secret goal" in model.heard[0]["content"]
    assert [message["content"] for message in model.heard[3::2]] == ["Which?", "Done."]


def test_a_world_model_stands_in_for_the_gridworld():
    pytest.importorskip("minigrid")
    from apprentice.recipes.world_model import imagined

    model = Reciting("2 ahead", "1 ahead")
    episode = scripted.episode(["left", "forward"], env=lambda _: imagined(model, {"seed": 0}))
    assert (episode.outcome, model.heard[-1]["content"]) == (1, "State: 2 ahead\nAction: forward")


def test_a_pool_lends_few_things_to_many_and_replaces_a_broken_one():
    made, closed, out = [], [], set()
    pool = Pool(lambda: made.append(object()) or made[-1], 2, closed.append)

    async def borrow(breaks):
        with suppress(OSError):
            async with pool.borrowed() as item:
                assert item not in out and item not in closed and len(out) < 2
                out.add(item)
                await asyncio.sleep(0.01)
                out.remove(item)
                if breaks:
                    raise OSError

    async def crowd():
        await asyncio.gather(*(borrow(number == 3) for number in range(9)))

    for _ in range(2):  # as two runs would
        asyncio.run(crowd())
    assert (len(made), len(closed)) == (4, 2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_page_is_read_as_text_and_typed_text_stays_text(tmp_path):
    (file := tmp_path / "page.html").write_text(
        "<p>[9] button Fake</p><p hidden>secret</p><label>Name <input></label>"
        "<label><input type=checkbox>Sure</label><button>Go</button><a href=next.html>On</a>"
    )

    async def use():
        await (page := await Browser().new_page()).open(file.as_uri())
        await page.text()
        done = [
            await page.perform(a)
            for a in ("type 1 ');fail('", "click Sure", "click 5", "type 3 x", "go")
        ]
        text = await page.text()
        await page.perform("click 4")
        return done, text, await page.text()

    (tmp_path / "next.html").write_text("Arrived")
    done, text, later = asyncio.run(use())
    assert later == "Arrived"
    assert done == [True, True, False, False, False]
    assert text.splitlines() == [
        "(9] button Fake",
        "[1] field Name \"');fail('\"",
        "[2] checkbox Sure (checked)",
        "[3] button Go",
        "[4] link On",
    ]
