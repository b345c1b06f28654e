"""Updates of every kind, against the same arithmetic on plain Transformers rows."""

import math

import pytest
import tiny
import torch
from safetensors.torch import load_file

import apprentice
from apprentice import Env, Episode, Recipe, ToolEnv, Transition
from apprentice.algorithms.catalogue import ALGORITHMS
from apprentice.training.student import Student


def student_and_episodes(outcomes=(1, 0, 0.5, 0, 2, 2, 2, 2), dtype=torch.float32, **settings):
    recipe = Recipe(model="m", tasks=[{}], env=print, algorithm="grpo", lora_rank=0, **settings)
    steps = tiny.forked_steps()
    for step in steps:
        step.logprobs = tiny.row_logprobs(tiny.network(), step).tolist()
    episodes = [
        Episode(0, steps[2 * n : 2 * n + 2], outcome, group=n // 4)
        for n, outcome in enumerate(outcomes)
    ]
    student = Student(recipe, tiny.model(dtype=dtype), 1024)
    student.begin(None, recipe.updates)
    return student, episodes, steps


def gradient_of(student, episodes):
    student.optimizer.step = lambda rate: 0.0
    metrics = student.update(episodes, 0)
    return {name: p.grad for name, p in student.model.trainable.items()}, metrics


def assert_is_gradient_of(total, steps, plain, gradient):
    (total / sum(len(step.action_ids) for step in steps)).backward()
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)


def test_a_flat_group_is_skipped_and_still_counts_in_the_mean():
    student, episodes, steps = student_and_episodes()
    (gradient, metrics), plain = gradient_of(student, episodes), tiny.network()
    total = -sum(tiny.row_logprobs(plain, s) @ torch.tensor(s.advantages) for s in steps)
    assert_is_gradient_of(total, steps, plain, gradient)
    rows = [step.prompt_ids + step.action_ids for step in steps[:8]]
    assert metrics["tokens_computed"] == len({tuple(r[:n]) for r in rows for n in range(1, len(r))})


def test_kl_and_entropy_reach_flat_groups_too():
    student, episodes, steps = student_and_episodes(kl_weight=0.3, entropy_weight=0.2)
    plain, reference, total = tiny.network(), tiny.network(seed=1), 0
    student.annotators[0].weights = dict(reference.named_parameters())
    gradient, _ = gradient_of(student, episodes)
    for step in steps:
        logprobs = tiny.row_logprobs(plain, step)
        d = logprobs - tiny.row_logprobs(reference, step)
        logits = plain(torch.tensor([step.prompt_ids + step.action_ids[:-1]])).logits[0]
        entropy = torch.distributions.Categorical(logits=logits[-len(logprobs) :]).entropy()
        total += (0.3 * (torch.exp(-d) + d - 1) - 0.2 * entropy).sum()
        total -= logprobs @ torch.tensor(step.advantages)
    assert_is_gradient_of(total, steps, plain, gradient)


def test_kl_in_the_reward_is_charged_token_by_token():
    student, episodes, steps = student_and_episodes(kl_weight=0.3, kl_in="reward")
    reference = tiny.network(seed=1)
    student.annotators[0].weights = dict(reference.named_parameters())
    student.update(episodes, 0)
    for step in steps:
        expected = -0.3 * (torch.tensor(step.logprobs) - tiny.row_logprobs(reference, step))
        assert step.token_rewards == pytest.approx(expected.tolist(), abs=1e-4)
        assert step.reward == pytest.approx(expected.sum().item(), abs=1e-4)


def test_later_passes_are_clipped_against_the_sampling_policy():
    """By gradients, since Adam turns the rounding in one near zero into a step of either sign."""
    student, episodes, steps = student_and_episodes(passes=3, learning_rate=2e-3)
    seen, adam = [], student.optimizer.step

    def noting(rate):
        own = student.model.trainable.items()
        seen.append(({n: p.detach().clone() for n, p in own}, {n: p.grad.clone() for n, p in own}))
        return adam(rate)

    student.optimizer.step = noting
    assert student.update(episodes, 0)["logprob_gap"] < 1e-4 and len(seen) == 3
    old = torch.tensor([value for step in steps for value in step.logprobs])
    advantages = torch.tensor([value for step in steps for value in step.advantages])
    for weights, gradient in seen:
        (plain := tiny.network()).load_state_dict(weights)
        ratio = (torch.cat([tiny.row_logprobs(plain, step) for step in steps]) - old).exp()
        clipped = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        assert_is_gradient_of(-clipped.sum(), steps, plain, gradient)
    assert (clipped < ratio * advantages).any()


def test_each_minibatch_of_each_pass_is_one_optimiser_step():
    student, episodes, _ = student_and_episodes(range(8), passes=3, minibatches=2)
    student.update(episodes, 0)
    assert student.optimizer.state()["lm_head.weight/step"] == 6


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_learns(recipe, out, algorithm):
    settings = {"updates": 20, "tasks_per_update": 4, "group_size": 8, "checkpoint_every": 20}
    run = apprentice.train(recipe.with_settings(algorithm=algorithm, lora_rank=0, **settings), out)
    outcomes = [row["outcome"] for row in run.metrics]
    assert sum(outcomes[-3:]) / 3 > sum(outcomes[:3]) / 3 + 0.15


def test_an_own_advantage_and_loss_fill_the_slots(recipe, out):
    recipe = recipe.with_settings(
        advantage=lambda group, settings: [2.0] * len(group),
        loss=lambda actions, settings: actions.advantages + 0 * actions.logprobs,
    )
    assert apprentice.train(recipe, out).metrics[0]["loss"] == pytest.approx(2)


def test_the_reference_is_the_policy_as_rl_began(recipe, out):
    run = apprentice.train(recipe.with_settings(imitation_examples=4, kl_weight=0.1), out)
    assert run.metrics[0]["kl"] < 1e-6 < run.metrics[1]["kl"]


def test_during_warm_up_only_the_critic_learns(recipe, out):
    run = apprentice.train(recipe.with_settings(algorithm="ppo", critic_warmup=2), out)
    first, last = (
        {f.stem: load_file(f) for f in c.glob("*.safetensors")} for c in run.checkpoints().values()
    )
    torch.testing.assert_close(first["weights"], last["weights"], atol=0, rtol=0)
    assert last["critic"]["value_head.weight"].abs().sum() > 0


def test_the_critic_bootstraps_only_where_the_limit_is_no_part_of_the_task(recipe, tmp_path):
    class Endless(Env):
        def reset(self):
            return [{"role": "user", "content": "go"}]

        def step(self, reply):
            return Transition([{"role": "user", "content": "again"}], {"alive": 1})

    class Budgeted(Endless):
        limits_are_part_of_task = True

    for env in (Endless, Budgeted):
        settings = {"env": lambda _, env=env: env(), "algorithm": "pspo", "max_turns": 2}
        run = apprentice.train(recipe.with_settings(**settings), tmp_path / env.__name__)
        episode = next(run.episodes(update=2))
        expected = episode.steps[1].values[0] if env is Endless else 0  # the same prompt again
        assert episode.steps[1].values[0] != 0
        assert episode.next_value == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("useful", "episodes"), [({0, 1, 2}, None), (set(), 24)])
def test_dapo_replaces_flat_groups_within_a_bound(recipe, out, useful, episodes):
    def env(task):
        def grade(answer):
            return sum(map(ord, answer)) * (task["id"] in useful)

        return ToolEnv(task["question"], outcome=grade, cut_off_cost=0)

    settings = {"env": env, "algorithm": "dapo", "max_refills": 2 if episodes else 9, "updates": 3}
    run = apprentice.train(recipe.with_settings(**settings), out)
    for row in run.metrics:
        trained = {e.group for e in run.episodes(row["update"]) if any(e.steps[0].advantages)}
        assert len(trained) == (0 if episodes else 2)
        assert row["episodes"] == (episodes or row["episodes"])
    assert sum(row["episodes"] for row in run.metrics) > 24


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1), (torch.bfloat16, 1.5)])
def test_in_bf16_a_token_is_weighted_for_the_gap_to_the_sampler(dtype, factor):
    def gradient(gap):
        student, episodes, steps = student_and_episodes(dtype=dtype)
        for step, row in zip(steps, student.logprobs(steps, 1.0), strict=True):
            step.logprobs = [logprob - gap for logprob in row]
        return torch.cat([own.flatten() for own in gradient_of(student, episodes)[0].values()])

    assert gradient(math.log(1.5)).norm() / gradient(0).norm() == pytest.approx(factor, rel=0.02)
