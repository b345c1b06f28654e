import random

import advised
import pytest

import apprentice
from apprentice import Episode, Recipe, ToolEnv
from apprentice.advice.sampled.ability import SampledAsking
from apprentice.training.watch import Watch

HEALTHY = {
    "outcome": (0.5, 1.0),
    "process": (0.2, 0.3),
    "signal": (0.8, 0.0),
    "entropy": (0.2, 0.001),
    "tool_use": (1.0, 1.0),
    "cut_off": (0.0, 0.0),
    "logprob_gap": (2e-5, 6e-5),
}
STUCK = HEALTHY | {
    "outcome": (0.4, 0.4),
    "process": (0, 0),
    "signal": (0.6, 0.6),
    "entropy": (1, 1),
}


def said(trends, seed=0):
    """Each metric moves from its first value to its second between updates 5 and 15."""
    recipe = Recipe(model="m", tasks=[{}], env=print)
    watch, noise, kinds = Watch(recipe, [SampledAsking(recipe)]), random.Random(seed), []
    for update in range(1, 41):
        progress = min(1, max(0, (update - 5) / 10))
        row = {
            name: (first + progress * (last - first)) * noise.uniform(0.93, 1.07)
            for name, (first, last) in trends.items()
        }
        row |= {"rewards": {"process": row["process"]}, "endings": {"finished": 8}}
        row["metrics"] = {"advice_rate": row.get("advice_rate")}
        kinds += [finding["kind"] for finding in watch.see(row, [Episode(0, outcome=0.0)])]
    return kinds


@pytest.mark.parametrize("trends", [HEALTHY, STUCK, HEALTHY | {"tool_use": (1, 0)}])
def test_it_is_quiet_through_learning_and_through_noise(trends):
    assert [kind for seed in range(20) for kind in said(trends, seed)] == []


def test_it_seldom_mistakes_slow_and_noisy_learning_for_a_hack():
    def cries_wolf(noise):
        watch, findings = Watch(Recipe(model="m", tasks=[{}], env=print)), []
        for update in range(60):
            row = {
                "outcome": noise.gauss(0.3 + update / 120, 0.1),
                "rewards": {"format": min(0.2, 0.03 * update)},
                "endings": {"finished": 8},
            }
            findings += watch.see(row, [Episode(0, outcome=0.0)])
        return bool(findings)

    assert sum(cries_wolf(random.Random(seed)) for seed in range(100)) <= 10


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("reward_hacking", {"process": (0.2, 0.8), "outcome": (0.4, 0.35)}),
        ("reward_hacking", {"process": (0.3, 0.3), "outcome": (0.6, 0)}),
        ("no_signal", {"signal": (0, 0)}),
        ("entropy_collapse", {"entropy": (1, 0.05)}),
        ("tool_use_dying", {"tool_use": (0.7, 0.05)}),
        ("always_asking", {"advice_rate": (0.6, 1)}),
        ("cut_offs", {"cut_off": (0.02, 0.4)}),
        ("logprob_gap", {"logprob_gap": (1e-4, 0.5)}),
    ],
)
def test_each_sign_is_reported_once(kind, change):
    assert said(STUCK | change) == [kind]


def test_a_run_shows_and_keeps_the_episodes_that_stall(recipe, out, monkeypatch, capsys):
    def double(number: int) -> int:
        return 2 * number

    def env(task):
        return ToolEnv(
            "Go.", [double], outcome=lambda _: 1, process=lambda *_: 0.2, unfinished_cost=0
        )

    def stalls_from_update_6(prompt, seed):
        calls = prompt.count("Result")
        stalls = len(apprentice.Run(out).metrics) >= 5
        return f'<call>double {{"number": {calls}}}' if stalls or not calls else "done"

    advised.reply_with(monkeypatch, stalls_from_update_6)
    recipe = recipe.with_settings(env=env, max_turns=3, group_size=1, algorithm="reinforce++")
    apprentice.train(recipe.with_settings(updates=7), out)
    run = apprentice.train(recipe.with_settings(updates=12), out)
    (finding,) = run.findings
    assert finding["kind"] == "reward_hacking" and "100% of episodes run out" in finding["message"]
    example = list(run.episodes(finding["update"]))[finding["episodes"][0]]
    assert (example.ending, example.outcome) == ("out_of_turns", 0)
    assert "out_of_turns, outcome 0, process +0.6" in capsys.readouterr().err
