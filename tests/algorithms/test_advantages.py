"""Values worked out from the formulas."""

from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apprentice import Episode, Recipe, Step, UserError
from apprentice.algorithms.catalogue import ALGORITHMS
from apprentice.algorithms.credit import assign_credit, charge_for_length, whiten
from apprentice.algorithms.schedules import rate_factor


def recipe(**settings):
    return Recipe(model="m", tasks=[{}], env=print, **settings)


def step(reward=0.0, values=(0.0,), **fields):
    return Step([0], [0] * len(values), rewards={"r": reward}, values=list(values), **fields)


def episode(outcome, *steps, **fields):
    return Episode(0, list(steps) or [step()], outcome, **fields)


def credit(episodes, **settings):
    chosen = recipe(**settings)
    assign_credit(episodes, chosen.chosen_algorithm, chosen)
    return [value for e in episodes for s in e.steps for value in s.advantages]


def close_to(values):
    return pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "winner", "loser"),
    [("grpo", 1.499997, -0.499999), ("dr-grpo", 0.75, -0.25), ("rloo", 1, -1 / 3)],
)
def test_one_winner_among_four(algorithm, winner, loser):
    episodes = [episode(outcome) for outcome in (1, 0, 0, 0)]
    assert credit(episodes, algorithm=algorithm) == close_to([winner, loser, loser, loser])


def test_token_gae_skips_the_environments_tokens():
    played = episode(1, step(0.2, [0.5, 0.4]), step(0, [0.6, 0.8]))
    got = credit([played], algorithm="ppo", gamma=0.9, gae_lambda=0.8)
    assert got == close_to([0.2416576, 0.53008, 0.264, 0.2])


def test_step_gae_is_whitened_over_steps_and_copied_to_tokens():
    steps = [step(0.1, [0.3, 9]), step(0, [0.5]), step(0, [0.7]), step(0, [0.4])]
    episodes = [episode(1, *steps[:3]), episode(0, steps[3])]
    raw = credit(episodes, algorithm="pspo", gamma=0.9, gae_lambda=0.8)
    assert raw == close_to([0.49912, 0.49912, 0.346, 0.3, -0.4])
    whiten(steps, "step")
    whitened = [value for s in steps for value in s.advantages]
    assert whitened == close_to([0.782071, 0.782071, 0.399285, 0.284289, -1.465645])


@pytest.mark.parametrize("algorithm", ["ppo", "pspo"])
def test_a_critic_bootstraps_from_the_next_value(algorithm):
    played = episode(0, step(0.1, [0.3]), next_value=0.5)
    assert credit([played], algorithm=algorithm, gamma=0.9) == close_to([0.1 + 0.45 - 0.3])


def test_reinforce_plus_plus_discounts_over_tokens_across_steps():
    first, second = step(0.2 - 0.1, [0, 0], token_rewards=[-0.1, 0]), step(0, [0])
    raw = [-0.1 + 0.5 * 0.7, 0.2 + 0.5, 1]
    assert credit([episode(1, first, second)], algorithm="reinforce++", gamma=0.5) == close_to(raw)
    whiten([first, second], "token")
    expected = [(value - fmean(raw)) / stdev(raw) for value in raw]
    assert first.advantages + second.advantages == close_to(expected)


def test_gigpo_adds_the_standing_among_steps_with_the_same_state():
    episodes = [
        episode(1, step(0.2, state="a"), step(state="b")),
        episode(0, step(0.2, state="a"), step(state="b")),
        episode(0, step(state="a")),
    ]
    expected = [1.466667, 1.233333, -0.533333, -0.766667, -0.933333]
    assert credit(episodes, scale_advantages=False) == close_to(expected)


def test_by_default_a_process_reward_is_credited_to_the_step_that_earned_it():
    def episodes():
        return [episode(0, step(r, state="start"), step(state="same")) for r in (0.2, 0)]

    earned, later, *_ = credit(episodes())
    assert earned > later
    assert len(set(credit(episodes(), algorithm="grpo")[:2])) == 1


@pytest.mark.parametrize("algorithm", sorted(set(ALGORITHMS) - {"ppo", "pspo", "reinforce++"}))
def test_flat_and_lone_groups_give_exact_zeros(algorithm):
    flat = [episode(0.1), episode(0.1), episode(0.1)]
    rounded = [episode(0.1, step(0.2), group=1), episode(0.3, group=1)]
    assert credit([*flat, *rounded, episode(1, group=2)], algorithm=algorithm) == [0] * 6


def test_each_episode_counts_once_and_the_unscored_not_at_all():
    lengths = [episode(1), episode(0, step(), step(), step())]
    assert credit(lengths, algorithm="dr-grpo") == [0.5, -0.5, -0.5, -0.5]
    assert credit([episode(-1), episode(-3), episode(None)], algorithm="dr-grpo") == [1, -1]


def test_each_role_has_its_own_outcome_and_baseline():
    episodes = [
        episode(won, step(role="x"), step(role="o"), role_outcomes={"o": 10 - won})
        for won in (1, 0)
    ]
    assert credit(episodes, algorithm="dr-grpo") == [0.5, -0.5, -0.5, 0.5]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=8), st.integers(-9, 9))
def test_group_advantages_sum_to_zero_and_ignore_a_shift(outcomes, shift):
    for algorithm in ("grpo", "gigpo", "rloo"):
        plain = credit([episode(outcome) for outcome in outcomes], algorithm=algorithm)
        assert sum(plain) == close_to(0)
        assert credit([episode(o + shift) for o in outcomes], algorithm=algorithm) == close_to(
            plain
        )


SHARE = st.floats(0, 1)


@given(st.lists(st.tuples(SHARE, SHARE), min_size=1, max_size=8), SHARE, SHARE)
def test_token_gae_is_the_discounted_sum_of_its_errors(pairs, gamma, lam):
    rewards, values = zip(*pairs, strict=True)
    errors = [
        r + gamma * later - v for r, v, later in zip(rewards, values, [*values[1:], 0], strict=True)
    ]
    expected = [
        sum((gamma * lam) ** n * e for n, e in enumerate(errors[t:])) for t in range(len(pairs))
    ]
    played = episode(0, *(step(reward, [value]) for reward, value in pairs))
    assert credit([played], algorithm="ppo", gamma=gamma, gae_lambda=lam) == close_to(expected)


@given(
    st.lists(SHARE, min_size=2, max_size=8), st.sampled_from(["grpo", "gigpo", "rloo", "dr-grpo"])
)
def test_a_better_episode_never_gets_less_credit_whatever_the_order(outcomes, algorithm):
    given_order = credit([episode(outcome) for outcome in outcomes], algorithm=algorithm)
    ascending = credit([episode(outcome) for outcome in sorted(outcomes)], algorithm=algorithm)
    assert ascending == close_to(sorted(given_order))


def test_an_own_advantage_of_the_wrong_shape_is_refused():
    with pytest.raises(UserError, match="1 values for 2 episodes"):
        credit([episode(0), episode(1)], advantage=lambda group, settings: [1])


def test_the_length_penalty_grows_through_the_buffer():
    steps = [step(values=[0] * length) for length in (8, 9, 10)]
    charge_for_length(steps, recipe(algorithm="dapo", max_turn_tokens=10))
    assert [s.reward for s in steps] == [0, -0.5, -1]


def test_schedules():
    assert [rate_factor("linear", n, 5, warmup=1) for n in range(5)] == [0.5, 1, 0.75, 0.5, 0.25]
    assert [rate_factor("cosine", n, 3) for n in range(3)] == close_to([1, 0.75, 0.25])


@pytest.mark.parametrize(
    "settings",
    [{"gae_lambda": 0.9}, {"critic_warmup": 1}, {"kl_in": "reward"}, {"context_turns": 2}],
)
def test_a_setting_that_would_be_ignored_is_refused(settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} has no effect"):
        recipe(**settings)
