"""Whole runs of a tiny model."""

import asyncio
import json
import threading
import time
from contextlib import suppress
from statistics import fmean

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

import apprentice
from apprentice import Ending, Env, Run, Score, ToolCall, ToolEnv, UserError


def weights(run, **options):
    return load_file(run.checkpoint(**options) / "weights.safetensors")


def graded_by(recipe, grade, **settings):
    def env(task):
        return ToolEnv(task["question"], outcome=lambda answer: grade(task, answer))

    return recipe.with_settings(env=env, **settings)


def test_a_run_records_what_plain_transformers_computes(recipe, out, tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    GenerationConfig(do_sample=True, top_k=2, temperature=0.1).save_pretrained(folder)
    run = apprentice.train(recipe.with_settings(model=folder, temperature=0.8), out)
    episodes, plain = list(run.episodes(update=1)), AutoModelForCausalLM.from_pretrained(folder)
    assert len(episodes) == 8
    for step in (step for episode in episodes for step in episode.steps):
        assert step.logprobs == pytest.approx(
            tiny.row_logprobs(plain, step, 0.8).tolist(), abs=1e-4
        )
        assert (len(step.advantages), step.version) == (len(step.action_ids), 0)
    first, second = run.metrics
    assert first["reward"] == pytest.approx(fmean(episode.reward for episode in episodes))
    assert 0 < first["tokens_computed"] < first["tokens_flat"]
    assert second["logprob_gap"] < 1e-4
    assert {e.steps[0].version for e in run.episodes(update=2)} == {1}
    assert sorted(e.task_id for e in run.evaluation("after")) == list(range(10, 17))
    assert run.plot_file.read_bytes().startswith(b"\x89PNG")


def test_an_update_is_one_adamw_step_on_the_policy_gradient(recipe, out):
    run = apprentice.train(recipe.with_settings(updates=1, lora_rank=0, learning_rate=1e-4), out)
    plain = AutoModelForCausalLM.from_pretrained(recipe.model)
    steps = [step for episode in run.episodes() for step in episode.steps]
    total = sum(tiny.row_logprobs(plain, step) @ torch.tensor(step.advantages) for step in steps)
    (-total / sum(len(step.action_ids) for step in steps)).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), lr=1e-4, weight_decay=0).step()
    for name, expected in plain.named_parameters():
        clear = expected.grad.abs() > 1e-6  # nearer zero, Adam makes a step of the rounding
        assert clear.any()
        torch.testing.assert_close(weights(run)[name][clear], expected[clear], atol=1e-5, rtol=0)


def test_episodes_of_a_slow_tool_overlap(recipe, out):
    everyone = threading.Barrier(7)
    run = apprentice.train(graded_by(recipe, lambda *_: everyone.wait(20) >= 0, updates=0), out)
    assert run.summary["before"]["outcome"] == 1


def test_tool_timing_and_concurrency_do_not_change_the_weights(recipe, tmp_path):
    def slowly(task, answer):
        time.sleep(len(answer) % 3 * 0.05)
        return len(answer)

    quick = apprentice.train(graded_by(recipe, lambda _, answer: len(answer)), tmp_path / "a")
    slow = apprentice.train(graded_by(recipe, slowly, max_concurrent_episodes=3), tmp_path / "b")
    torch.testing.assert_close(weights(quick), weights(slow), atol=0, rtol=0)


def test_a_hung_episode_is_left_out_and_the_batch_returns(recipe, out):
    async def agent(policy, task):
        await policy.act([{"role": "user", "content": task["question"]}])
        return await asyncio.sleep(1000 * (task["id"] == 10), 1.0)

    settings = {"env": None, "agent": agent, "episode_timeout": 1, "updates": 0}
    run = apprentice.train(recipe.with_settings(**settings), out)
    assert (run.summary["before"]["n"], run.summary["before"]["unscored"]) == (6, 1)
    assert run.evaluation("before")[0].ending == Ending.TIMEOUT


def test_async_code_that_spins_is_interrupted_and_delays_no_other_episode(recipe, out, monkeypatch):
    async def agent(policy, task):
        await policy.act([{"role": "user", "content": task["question"]}])
        await asyncio.sleep(0.05 if task["id"] == 10 else 0.2)
        while task["id"] == 10:
            with suppress(Exception):
                sum(range(1000))
        return await asyncio.sleep(0.05, 1.0)

    monkeypatch.setattr("apprentice.rollouts.agent_loop._SHORTEST_BLOCK", 0)
    recipe = recipe.with_settings(env=None, agent=agent, episode_timeout=1.5, updates=0)
    spun, *others = apprentice.train(recipe, out).evaluation("before")
    assert spun.ending == Ending.TIMEOUT and "without awaiting" in spun.error
    assert [episode.outcome for episode in others] == [1] * 6


def test_async_code_that_cannot_be_interrupted_stops_the_run_and_is_shown(recipe, out, monkeypatch):
    release = threading.Event()

    async def agent(policy, task):
        release.wait(60)

    monkeypatch.setattr("apprentice.rollouts.agent_loop._SHORTEST_BLOCK", 0)
    recipe = recipe.with_settings(env=None, agent=agent, episode_timeout=0.3, eval_limit=1)
    with pytest.raises(UserError, match=r"(?s)blocked every episode.*release\.wait"):
        apprentice.train(recipe, out)
    release.set()


def test_tasks_shared_with_evaluation_are_named_and_stop_nothing(recipe, out, caplog):
    assert apprentice.train(recipe.with_settings(eval_tasks=recipe.tasks[:2]), out).metrics
    assert "2 of 2 held-out tasks are shared" in caplog.text


def test_a_grader_that_always_raises_stops_the_run_with_its_traceback(recipe, out):
    with pytest.raises(UserError, match=r"(?s)7 of 7 episodes.*test_loop.py.*ZeroDivisionError"):
        apprentice.train(graded_by(recipe, lambda *_: 1 / 0), out)
    assert apprentice.train(recipe.with_settings(seed=3), out).metrics  # the folder is not spoiled


def test_a_grader_that_breaks_during_training_stops_it(recipe, out):
    with pytest.raises(UserError, match="8 of 8 episodes"):
        apprentice.train(graded_by(recipe, lambda task, _: 1 if task["id"] >= 10 else None), out)


def test_a_group_can_be_scored_together(recipe, out):
    def rank(task, episodes):
        return [Score(place, {"size": len(episodes)}) for place in range(len(episodes))]

    run = apprentice.train(graded_by(recipe, lambda *_: None, score_group=rank, updates=1), out)
    assert [episode.outcome for episode in run.episodes()] == [0, 1, 2, 3] * 2
    assert run.metrics[0]["metrics"] == {"size": 4}


def test_validation_alone_picks_the_best_checkpoint_which_is_kept(recipe, out):
    (held_out,) = recipe.with_settings(eval_every=1).split_tasks().validation
    scores = iter([0.1, 0.2, 0.6, 0, 0, 0])

    def grade(task, answer):
        return next(scores) if task["id"] == held_out.id else len(answer)

    run = apprentice.train(graded_by(recipe, grade, updates=5, eval_every=1), out)
    assert (run.best_update(), list(run.checkpoints())) == (2, [0, 2, 4, 5])
    assert held_out.id not in {episode.task_id for episode in run.episodes()}


def test_a_task_that_cannot_fit_or_start_is_named_before_anything_is_written(recipe, out):
    for task, cause in [
        ({"id": "huge", "question": "x" * 1900}, "'huge' does not fit.*tools included"),
        ({"id": "odd", "Question": "x"}, r"(?s)'odd' cannot start.*'question'.*id, Question"),
    ]:
        with pytest.raises(UserError, match=cause):
            apprentice.train(recipe.with_settings(tasks=[task]), out)
    assert not out.exists()


def test_it_trains_inside_a_running_event_loop_as_in_a_notebook(recipe, out):
    async def cell():
        return apprentice.train(recipe, out)

    assert len(asyncio.run(cell()).metrics) == 2


@pytest.mark.parametrize("attempt", range(5))  # it is a race
def test_an_interrupt_closes_every_open_environment(recipe, out, monkeypatch, attempt):
    counts = {"reset": [], "close": []}

    class Counting(Env):
        def reset(self):
            counts["reset"].append(self)
            return [{"role": "user", "content": "q"}]

        def step(self, reply):
            raise AssertionError("no reply was ever sampled")

        def close(self):
            counts["close"].append(self)

    def interrupt(*_):
        while len(counts["reset"]) < 14:  # 7 to measure the prompts, and 7 to evaluate
            time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr("apprentice.engine.sampling.sampler.Sampler._step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        apprentice.train(recipe.with_settings(env=lambda _: Counting(), updates=0), out)
    assert sorted(map(id, counts["reset"])) == sorted(map(id, counts["close"]))


def test_a_script_and_a_file_of_the_same_conversations_teach_the_same(recipe, tmp_path):
    recipe = recipe.with_settings(
        tasks=[{"id": 4, "question": "Double 4."}],
        eval_tasks=[{"id": 4, "question": "Double 4."}],
        imitation_examples=1,
        imitation_epochs=60,
        imitation_learning_rate=1e-2,
        lora_rank=0,
        max_turn_tokens=40,
        updates=0,
    )
    call = {"type": "function", "function": {"name": "double", "arguments": '{"number": 4}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Double 4."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "8"},
        {"role": "assistant", "content": "8"},
    ]
    tools = [tool.schema for tool in recipe.env(recipe.tasks[0]).tools]
    (tmp_path / "d.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    from_file = recipe.with_settings(demonstrator=None, demonstrations=tmp_path / "d.jsonl")
    runs = [apprentice.train(r, tmp_path / name) for r, name in ((recipe, "a"), (from_file, "b"))]
    torch.testing.assert_close(weights(runs[0]), weights(runs[1]), atol=0, rtol=0)
    (imitated,) = runs[0].evaluation("before")
    assert [message["content"] for message in imitated.messages[-2:]] == ["8", "8"]
    assert runs[0].evaluation("untrained")[0].steps[0].action_ids != imitated.steps[0].action_ids


def test_a_run_can_start_from_another(recipe, tmp_path):
    first = apprentice.train(recipe, tmp_path / "a")
    second = apprentice.train(
        recipe.with_settings(start_from=first.path, updates=0), tmp_path / "b"
    )
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def test_a_half_written_line_of_metrics_is_not_read(recipe, out):
    run = apprentice.train(recipe, out)
    with run.metrics_file.open("a") as file:
        file.write('{"update": 3, "out')
    assert len(list(Run.open(out).episodes())) == 16


DOUBLE = ToolCall("double", {"number": 1})


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ([ToolCall("duble"), "2"], {}, "no tool 'duble'"),
        ([DOUBLE, "2"], {"max_turns": 1}, "out_of_turns"),
        ([DOUBLE], {}, "ran out of replies"),
        ([0], {}, "text, a ToolCall"),
        ([DOUBLE] * 3 + ["2"], {"context": "summarize", "context_turns": 1}, "a summary is due"),
    ],
)
def test_a_broken_demonstration_is_not_imitated(recipe, out, script, settings, cause):
    recipe = recipe.with_settings(demonstrator=lambda _: script, imitation_examples=2, **settings)
    with pytest.raises(UserError, match=cause):
        apprentice.train(recipe, out)


def test_an_environment_that_never_opens_stops_the_run(recipe, out):
    recipe = recipe.with_settings(env=lambda _: time.sleep(30), episode_timeout=0.1)
    with pytest.raises(UserError, match="passed episode_timeout"):
        apprentice.train(recipe, out)


def test_settings_and_roles_that_do_nothing_are_pointed_out(recipe, out, caplog):
    def grade(task, answer):
        return Score(0, roles={"agnet": 1})

    apprentice.train(graded_by(recipe, grade, group_size=1, eval_share=0.5), out)
    assert all(text in caplog.text for text in ("learns nothing", "eval_share", "'agnet'"))


def test_a_recipe_without_a_memory_keeps_none(recipe, out):
    assert not list(apprentice.train(recipe, out).path.rglob("*.sqlite"))
