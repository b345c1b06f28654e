import itertools
from collections import Counter, defaultdict

import pytest
import tiny
import torch
from folders import assert_same_run
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import apprentice
from apprentice import Score, ToolEnv, UserError
from apprentice.rewards import majority_vote


async def two_roles(policy, task):
    """The same prompt for both, so that sharing it would show."""
    messages = [{"role": "user", "content": task["question"]}]
    first, second = [await policy.act(messages, role=role) for role in ("writer", "critic")]
    letters = [sum(map(str.isalpha, reply.text)) for reply in (first, second)]
    return Score(0, roles={"writer": letters[0], "critic": letters[1] * task.get("paid", 1)})


@pytest.mark.parametrize("family", ["llama", "softcapped"])
def test_each_role_samples_and_learns_as_its_own_export(recipe, out, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", family)
    recipe = recipe.with_settings(
        model=model, env=None, agent=two_roles, role_adapters=["critic"], learning_rate=0.05
    )
    run = apprentice.train(recipe, out)
    with pytest.raises(UserError, match="Choose a role: critic"):
        run.export(tmp_path / "which")
    folders = {
        "writer": run.export(tmp_path / "w", role="agent"),
        "critic": run.export(tmp_path / "c", role="critic"),
    }
    plain = {
        r: AutoModelForCausalLM.from_pretrained(f, attn_implementation="eager")
        for r, f in folders.items()
    }
    apprentice.train(recipe.with_settings(updates=3), out)
    assert run.metrics[-1]["logprob_gap"] < 1e-4
    for step in (step for episode in run.episodes(3) for step in episode.steps):
        for role, network in plain.items():
            error = (tiny.row_logprobs(network, step) - torch.tensor(step.logprobs)).abs().max()
            assert (error < 1e-3) == (role == step.role)


def test_one_roles_reward_leaves_the_others_adapter_alone(recipe, out):
    tasks = [{"question": "q", "paid": 0}]
    run = apprentice.train(
        recipe.with_settings(env=None, agent=two_roles, tasks=tasks, role_adapters=["critic"]), out
    )
    weights = load_file(run.checkpoint() / "weights.safetensors")
    for writers, critics in (w.chunk(2, 1) for name, w in weights.items() if "lora_B" in name):
        assert writers.any() and not critics.any()


def graded_by_level(task):
    return ToolEnv("q", outcome=lambda answer: sum(answer.encode()) * (task["level"] == "fair"))


def test_a_curriculum_with_batches_under_way_resumes_on_the_same_tasks(recipe, tmp_path):
    def tasks_of(run):
        return [episode.task_id for episode in run.episodes()]

    def env(task):  # whatever the model says, a fair task has signal
        return ToolEnv("q", outcome=lambda _: next(turns[task["id"]]) * (task["id"] % 2))

    turns = defaultdict(itertools.count)
    tasks = [{"id": n, "level": n % 2} for n in range(200)]
    settings = {"curriculum": True, "curriculum_field": "level", "max_staleness": 2, "updates": 5}
    recipe = recipe.with_settings(
        env=env, tasks=tasks, group_size=2, tasks_per_update=6, max_turn_tokens=1, **settings
    )
    whole = apprentice.train(recipe, tmp_path / "whole")
    apprentice.train(recipe.with_settings(updates=2), tmp_path / "parts")
    assert tasks_of(apprentice.train(recipe, tmp_path / "parts")) == tasks_of(whole)


@pytest.mark.parametrize(("field", "count"), [("level", 200), (None, 6)])
def test_a_curriculum_turns_to_tasks_with_signal_and_resumes_exactly(
    recipe, tmp_path, field, count
):
    tasks = [{"id": n, "level": ("fair", "hopeless")[n % 2]} for n in range(count)]
    recipe = recipe.with_settings(
        env=graded_by_level,
        tasks=tasks,
        eval_tasks=[{"level": "fair", "new": 1}],
        curriculum=True,
        curriculum_field=field,
        updates=12,
        tasks_per_update=6,
        group_size=2,
    )
    run = apprentice.train(recipe, tmp_path / "whole")
    late = Counter(e.task_id % 2 for update in range(7, 13) for e in run.episodes(update))
    assert late[0] > 3 * late[1]
    apprentice.train(recipe.with_settings(updates=5), tmp_path / "parts")
    assert_same_run(apprentice.train(recipe, tmp_path / "parts"), run)


def test_votes_train_without_labels_and_evaluation_keeps_its_grader(recipe, out):
    def env(task):
        return ToolEnv("q", outcome=lambda _: task.get("label"))

    def vote(task, group):
        return majority_vote(task, group, lambda text: str(sum(text.encode()) % 2))

    settings = {"tasks": [{"n": 1}], "eval_tasks": [{"label": 0.25}], "max_turn_tokens": 600}
    run = apprentice.train(
        recipe.with_settings(env=env, score_group=vote, group_size=7, updates=1, **settings), out
    )
    assert run.metrics[0]["grad_norm"] > 0 and run.summary["after"]["outcome"] == 0.25
