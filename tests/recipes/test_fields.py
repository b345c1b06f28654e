"""Each recipe on its real component: a solver scores, `check` passes, and an update runs."""

import json
import shutil
from statistics import fmean

import pytest

import apprentice
from apprentice.checks.probes import DEMONSTRATED
from apprentice.cli.check import audit_recipe

NEEDS = {
    "math": ("math_verify", "bwrap"),
    "code": (None, "bwrap"),
    "research": (None, None),
    "web": ("miniwob", "chromium"),
    "gridworld": ("minigrid", None),
    "support": (None, None),
    "self-play": ("pettingzoo", None),
    "writing": (None, None),
    "world-model": ("minigrid", None),
    "molecules": ("rdkit", None),
}
TOWNS = "Avon Bree Cork Dale Eden Fife Gala Hove".split()
RECORDS = {
    "math": [
        {
            "question": f"{n} boxes hold 7 pens, and 2 are lost.",
            "answer": f"<<{n}*7={n * 7}>> <<{n * 7}-2={n * 7 - 2}>>\n#### {n * 7 - 2}",
        }
        for n in range(3, 11)
    ],
    "code": [
        {
            "task_id": n,
            "text": f"Add {n}.",
            "code": f"def f(x): return x + {n}",
            "test_list": [f"assert f({x}) == {x + n}" for x in range(3)],
        }
        for n in range(8)
    ],
    "research": [
        {
            "_id": town,
            "question": f"Who rules {town}?",
            "answer": f"King{n}",
            "supporting_facts": [[town, 0]],
            "context": [[town, [f"King{n} rules {town}."]]],
        }
        for n, town in enumerate(TOWNS)
    ],
}


@pytest.fixture(params=NEEDS)
def name(request):
    module, program = NEEDS[request.param]
    if module:
        pytest.importorskip(module)
    if program and not shutil.which(program):
        pytest.skip(f"needs {program}")
    return request.param


def test_it_is_solved_passes_check_and_updates(name, model_folder, tmp_path, out):
    recipe = apprentice.load_recipe(name).with_settings(model=model_folder, eval_limit=2)
    if name == "writing":
        recipe = recipe.with_settings(judge=model_folder)
    if name in RECORDS:
        (file := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS[name])))
        recipe = recipe.with_settings(tasks=file, eval_tasks=None)
    else:
        recipe = recipe.with_settings(tasks=recipe.tasks[:24])
    result = audit_recipe(recipe, 4)
    assert [finding.message for finding in result.findings] == []
    # The judge of `writing` is here a random model, and it gives half of the outcome.
    solved = fmean(episode.outcome for episode in result.policies[DEMONSTRATED])
    assert solved >= (0.5 if name == "writing" else 0.8)

    def by_place(group, settings):  # a random model earns nothing, and so would learn nothing
        return list(range(len(group)))

    small = {"imitation_examples": 2, "updates": 1, "tasks_per_update": 2, "group_size": 2}
    (row,) = apprentice.train(recipe.with_settings(advantage=by_place, **small), out).metrics
    assert row["unscored"] == 0 and row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4


def test_a_copy_does_not_hide_a_standard_module(command, tmp_path):
    command("new", "code")
    assert [file.name for file in tmp_path.glob("*.py")] == ["code_recipe.py"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("apprentice.errors.find_spec", lambda _: None)
    with pytest.raises(apprentice.UserError, match=r'pip install "\.\[molecules\]"'):
        apprentice.load_recipe("molecules")


def test_writing_can_rank_a_group(model_folder):
    recipe = apprentice.load_recipe("writing").with_settings(judge=model_folder, ranks=True)
    task = {"words": ["lamp", "sea"], "question": "Write."}
    texts = ["A lamp shone over the dark sea.", "No.", "The sea took one more lamp away."]
    group = [apprentice.Episode(0, [apprentice.Step([], [], text=text)]) for text in texts]
    first, invalid, third = (s.outcome for s in recipe.prepare(None).score_group(task, group))
    assert invalid == 0 and {first, third} == {0.5, 1}


def test_perfect_play_beats_the_random_opponent(model_folder):
    pytest.importorskip("pettingzoo")
    recipe = apprentice.load_recipe("self-play")
    seated = recipe.with_settings(model=model_folder, tasks=recipe.eval_tasks[:60], eval_tasks=None)
    assert (
        fmean(episode.outcome for episode in audit_recipe(seated, 40).policies[DEMONSTRATED]) > 0.8
    )
