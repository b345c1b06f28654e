"""A mistake is refused with its cause."""

import json

import pytest
from stored import stored_run

import apprentice
from apprentice import Recipe, Run, UserError
from apprentice.tasks import read_records
from apprentice.tools import BM25Index, Passage


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"imitation_examples": 4}, "needs a demonstrator"),
        ({"max_context_tokens": 256}, "must be larger than max_turn_tokens"),
        ({"role_adapters": ["agent"]}, "has the first adapter"),
        ({"role_adapters": ["a"], "lora_rank": 0}, "role_adapters needs LoRA"),
        ({"quantize": True, "lora_rank": 0}, "quantize needs LoRA"),
        ({"quantize": True, "workers": 2}, "several workers"),
        ({"curriculum": True, "group_size": 1}, "needs groups to compare"),
        ({"curriculum": True, "memory": True}, "needs groups to compare"),
        ({"expert": "dataset", "advice_cost_range": (0.5, 0.1)}, "lowest, highest"),
        ({"expert": "oracle"}, "No expert 'oracle'"),
        ({"expert": "terminal", "rollout_workers": 1}, "cannot ask at the terminal"),
        ({"rollout_workers": 3, "max_concurrent_episodes": 2}, "less than one for each"),
        ({"kl_weight": 0.1, "kl_estimator": "k1"}, "no gradient on average"),
        ({"minibatches": 9}, "a group stays whole"),
        ({"env": None, "agent": print, "context": "window"}, "context is for an env"),
        ({"tasks": {"a": 1}}, "give a list of JSON objects"),
        ({"tasks": [{}, 7]}, "A task must be a JSON object, not 7"),
        ({"tasks": []}, "list of tasks is empty"),
        ({"tasks": [{}]}, "too few different tasks"),
    ],
)
def test_a_recipe_that_cannot_work(settings, cause):
    with pytest.raises(UserError, match=cause):
        Recipe(
            **{"model": "m", "env": print, "tasks": [{"a": 1}, {"a": 2}]} | settings
        ).split_tasks()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "openai:gpt"}, "is a hosted model"),
        ({"loss": lambda actions, _: actions.logprobs.sum()}, "a value for each token"),
        ({"score_group": lambda *_: []}, "gave 0 outcomes for 1 episodes"),
        ({"env": lambda _: "text"}, "must return an Env"),
    ],
)
def test_code_that_cannot_work(recipe, out, settings, cause):
    with pytest.raises(UserError, match=cause):
        apprentice.train(recipe.with_settings(**settings), out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval openai:gpt", "needs tasks"),
        ("eval nothing", "neither a recipe file nor a built-in"),
        ("eval quickstart --best", "need a run folder"),
        ("eval RUN --costs 0.1 --k 2", "takes one run"),
        ("eval RUN --costs 0.1", "for a run with an expert"),
        ("eval RUN --costs cheap", "numbers with commas"),
        ("eval RUN --set lora_rank=2", "lora_rank cannot change"),
        ("eval RUN --set tasks=t.jsonl", "tasks have changed since training"),
        ("export RUN out --set seed=1", "only --set model"),
        ("export RUN out --role critic", "no role to choose"),
        ("chat RUN --task x", "NAME=VALUE"),
        ("serve RUN --port 0 --own-expert", "no expert that could answer"),
        ("serve RUN --port 0 --set lora_rank=2", "cannot change when a run is served"),
        ("harvest RUN out", "has not been served"),
        ("memory list RUN", "no memory in"),
    ],
)
def test_a_command_that_cannot_work(command, tmp_path, arguments, cause):
    run = stored_run("stopped", tmp_path)
    (tmp_path / "t.jsonl").write_text("".join(f'{{"question": "{n}"}}\n' for n in range(20)))
    code, _, error = command(*(run.path if word == "RUN" else word for word in arguments.split()))
    assert code == 1 and cause in error


def test_a_run_named_like_a_built_in_recipe_says_which_is_scored(command, tmp_path):
    run = stored_run("critic", tmp_path)
    recipe = ["--recipe", run.info["recipe"]]
    assert "not the built-in" not in command("eval", run.path)[2]
    run.path.rename(tmp_path / "quickstart")
    assert "not the built-in" in command("eval", "quickstart", *recipe)[2]


def test_deleting_from_a_run_points_to_erase(command, tmp_path):
    assert "memory erase" in command("memory", "delete", stored_run("served", tmp_path).path, 1)[1]


def test_what_a_run_lacks_is_named(tmp_path):
    run = stored_run("served", tmp_path)
    with pytest.raises(UserError, match="has no adapter"):
        run.export(tmp_path / "adapter", adapter=True)
    with pytest.raises(UserError, match="no evaluation called 'later'"):
        run.evaluation("later")
    with pytest.raises(UserError, match="no update 9"):
        next(run.episodes(9))
    with pytest.raises(UserError, match="no checkpoint yet"):
        Run(tmp_path).checkpoint()


def test_reordered_tasks_do_not_resume_a_run_of_format_1(recipe, out):
    recipe = recipe.with_settings(eval_every=1, updates=3)
    run = apprentice.train(recipe, out)
    info = json.loads(run.info_file.read_text()) | {"format": 1}
    del info["fingerprints"]["order"]
    run.info_file.write_text(json.dumps(info))
    run.split_file.unlink()
    trained = {episode.task_id for episode in run.episodes()}
    for tasks in (recipe.tasks, recipe.tasks[::-1]):
        changed = recipe.with_settings(tasks=tasks, updates=4)
        if changed.of_run(out).split_tasks().validation[0].id in trained:
            break
    with pytest.raises(UserError, match="in another order"):
        apprentice.train(changed, out)


@pytest.mark.parametrize(
    ("content", "cause"), [("7", "must hold a JSON array"), ('{"a": 1}', "must hold a JSON array")]
)
def test_a_json_file_without_records(tmp_path, content, cause):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(UserError, match=cause):
        list(read_records(tmp_path / "t.json"))


def test_sources_without_records_or_words(tmp_path):
    for source, cause in ((tmp_path, "holds no file"), ("hf:name", "hf:NAME:SPLIT")):
        with pytest.raises(UserError, match=cause):
            list(read_records(source))
    for passages, cause in (([], "no passages"), ([Passage("", "?!")], "no words")):
        with pytest.raises(UserError, match=cause):
            BM25Index(passages)
