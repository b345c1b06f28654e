import asyncio
import math
import threading

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import token_mean
from transformers import AutoModelForCausalLM

import apprentice
from apprentice import ToolEnv
from apprentice.algorithms.losses import likelihood
from apprentice.core.files import remove
from apprentice.engine.learning.learner import Learner


def tasks_of(run):
    return [[e.task_id for e in run.episodes(row["update"])] for row in run.metrics]


def with_a_slow_task(task):
    async def grade(answer):
        await asyncio.sleep(0.3 * (task["id"] == 2))
        return sum(map(str.isalpha, answer))

    return ToolEnv(task["question"], outcome=grade)


@pytest.fixture
def recipe(recipe):
    return recipe.with_settings(env=with_a_slow_task, updates=6, max_staleness=2)


def test_batches_have_the_synchronous_tasks_also_after_a_resume(recipe, tmp_path):
    expected = tasks_of(apprentice.train(recipe.with_settings(max_staleness=0), tmp_path / "sync"))
    run = apprentice.train(recipe.with_settings(checkpoint_every=3), tmp_path / "async")
    assert tasks_of(run) == expected
    remove(run.checkpoint())  # groups for updates 4 and 5 were under way
    assert tasks_of(apprentice.train(recipe, run.path)) == expected


@pytest.mark.parametrize("algorithm", ["gigpo", "dapo"])
def test_no_sample_is_older_than_the_bound(recipe, out, algorithm):
    def grade(task, group):  # even tasks have no signal, which dapo replaces
        return [task["id"] % 2 * place for place in range(len(group))]

    changes = {"length_buffer": 0} if algorithm == "dapo" else {}
    run = apprentice.train(
        recipe.with_settings(algorithm=algorithm, score_group=grade, eval_every=2, **changes), out
    )
    for done, row in enumerate(run.metrics):
        ages = {done - s.version for e in run.episodes(done + 1) for s in e.steps}
        assert ages <= {0, 1, 2} and row["staleness"] == max(ages) and row["logprob_gap"] < 1e-4
    assert max(row["staleness"] for row in run.metrics) > 0


def test_a_steps_log_probs_are_those_of_the_version_that_it_names(recipe, out, monkeypatch):
    monkeypatch.setattr("apprentice.runs.writer.RunWriter.prune_checkpoints", lambda _: None)
    run = apprentice.train(recipe.with_settings(lora_rank=0, checkpoint_every=1), out)
    plain = AutoModelForCausalLM.from_pretrained(recipe.model)
    for step in (step for episode in run.episodes() for step in episode.steps):
        plain.load_state_dict(
            load_file(run.checkpoint_folder(step.version) / "weights.safetensors")
        )
        assert tiny.row_logprobs(plain, step).tolist() == pytest.approx(step.logprobs, abs=1e-4)
    assert step.version >= 3


def test_episodes_go_on_during_an_update(recipe, out):
    learning, graded = threading.Event(), threading.Event()
    held = tasks_of(apprentice.train(recipe.with_settings(updates=2), out / "order"))[1][0]

    def grade(task, group):
        if task["id"] == held:
            assert learning.wait(20)
            graded.set()
        return list(range(len(group)))

    def loss(actions, settings):
        learning.set()
        assert graded.wait(20)
        return likelihood(actions)

    run = apprentice.train(
        recipe.with_settings(updates=2, score_group=grade, loss=loss), out / "run"
    )
    assert [row["unscored"] for row in run.metrics] == [0, 0]


def test_the_limit_on_episodes_at_once_holds_across_batches(recipe, out):
    running, most = [], []

    async def agent(policy, task):
        running.append(task)
        most.append(len(running))
        await policy.act([{"role": "user", "content": "q"}])
        return len(running.pop())

    apprentice.train(recipe.with_settings(env=None, agent=agent, max_concurrent_episodes=5), out)
    assert max(most) == 5


def test_a_sampler_that_fails_in_the_background_stops_the_run(recipe, out, monkeypatch):
    monkeypatch.setattr("apprentice.engine.sampling.sampler.Sampler._step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        apprentice.train(recipe, out)


def test_the_correction_is_the_capped_ratio_of_learner_to_sampler():
    model, plain, steps = tiny.model(), tiny.network(), tiny.forked_steps()
    count, ratios = sum(len(step.action_ids) for step in steps), [0.5, 1.5, 9.0]
    for number, step in enumerate(steps):
        logprobs = tiny.row_logprobs(plain, step)
        step.logprobs = (logprobs - math.log(ratios[number % 3])).tolist()
        (-min(ratios[number % 3], 2) * logprobs @ torch.tensor(step.advantages) / count).backward()
    Learner(model, 30).backward(token_mean(steps), likelihood, 1.0, importance_cap=2)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(model.trainable[name].grad, parameter.grad, atol=1e-5, rtol=1e-3)
