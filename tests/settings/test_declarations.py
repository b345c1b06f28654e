"""What a setting's declaration says decides how it is checked."""

import pytest

from apprentice import Recipe, UserError, settings
from apprentice.algorithms import losses
from apprentice.recipe.recipe import SOURCE_SETTINGS
from apprentice.settings.declaration import Idle, declared


def made(**changes):
    return Recipe(**{"model": "m", "env": print, "tasks": [{}]} | changes)


def test_the_marks_give_the_lists():
    assert settings.MODEL_SETTINGS == ("model", "memory_encoder")
    assert set(settings.PATH_SETTINGS) == {"model", "memory_encoder", "start_from", "start_memory"}
    assert set(settings.FIXED_BY_TRAINING) == set(
        "lora_rank role_adapters thinking quantize asking".split()
    )
    assert SOURCE_SETTINGS == ("tasks", "eval_tasks", "demonstrations")
    assert {"updates", "workers"} < settings.FREE_ON_RESUME
    assert not {"seed", "learning_rate", *settings.FIXED_BY_TRAINING} & settings.FREE_ON_RESUME
    assert {*settings.FIXED_BY_TRAINING} < settings.READ_BY_SERVING
    assert {"advice_budget"} == settings.READ_BY_SERVING - settings.READ_BY_EVALUATION


NO_EXPERT, NO_MEMORY = "there is no expert", "memory is off"
NO_DEMONSTRATIONS = "there is nothing to imitate"
ADVISED = {"expert": "dataset", "memory": True}
SAMPLED = ADVISED | {"asking": "sampled"}

# A value, what makes it idle, the reason given, and what gives it an effect.
CAUTIONED = {
    "eval_share": (0.2, {"eval_tasks": [{}]}, "there are eval_tasks", {}),
    "validation_share": (
        0.2,
        {},
        "eval_every is 0 and no confidence is calibrated",
        {"eval_every": 1},
    ),
    "validate_on": (
        "eval_tasks",
        {"eval_every": 1},
        "there are no eval_tasks",
        {"eval_every": 1, "eval_tasks": [{}]},
    ),
    "imitation_epochs": (2, {}, NO_DEMONSTRATIONS, {"demonstrator": print}),
    "imitation_batch_size": (2, {}, NO_DEMONSTRATIONS, {"demonstrations": "shown.jsonl"}),
    "imitation_learning_rate": (0.1, {}, NO_DEMONSTRATIONS, {"demonstrator": print}),
    "curriculum_field": ("level", {}, "curriculum is off", {"curriculum": True}),
    "importance_cap": (
        3,
        {"device": "cpu"},
        "every sample is fresh and in float32",
        {"max_staleness": 1},
    ),
    "advice_cost": (0.1, {}, NO_EXPERT, {"expert": "dataset"}),
    "asking": ("sampled", {}, NO_EXPERT, ADVISED),
    "advice_budget": (0.2, SAMPLED, "asking is sampled", ADVISED),
    "ask_before": (("refund",), SAMPLED, "asking is sampled", ADVISED),
    "calibration_limit": (10, {}, NO_EXPERT, ADVISED),
    "calibrate_every": (10, SAMPLED, "asking is sampled", ADVISED),
    "advice_cost_range": ((0.1, 0.5), ADVISED, "asking is not sampled", SAMPLED),
    "memory": (True, {}, "no expert or start_memory fills it", {"start_from": "run"}),
    "memory_bonus": (0.2, {"memory": True, "start_memory": "run"}, NO_EXPERT, SAMPLED),
    "reflection": (False, {}, NO_MEMORY, ADVISED),
    "memory_scope": ("customer", {}, NO_MEMORY, ADVISED),
    "share_lessons": (True, {}, NO_MEMORY, ADVISED),
    "memory_entries": (2, {}, NO_MEMORY, ADVISED),
    "memory_similarity": (0.9, {}, NO_MEMORY, ADVISED),
    "memory_encoder": ("other", {}, NO_MEMORY, ADVISED),
    "start_memory": ("run", {}, NO_MEMORY, ADVISED),
    "eval_memory": ("trained", {}, NO_MEMORY, ADVISED),
    "stream_batch": (2, {}, NO_MEMORY, ADVISED),
}
RLOO, WITH_RLOO = {"algorithm": "rloo"}, "with algorithm=rloo"
REFUSED = {
    "context_turns": (2, {}, "with context=append", {"context": "window"}),
    "kl_in": ("reward", {}, "while kl_weight is 0", {"kl_weight": 0.1}),
    "kl_estimator": ("k1", {}, "while kl_weight is 0", {"kl_weight": 0.1, "kl_in": "reward"}),
    "gamma": (0.9, RLOO, WITH_RLOO, {}),
    "gae_lambda": (0.9, RLOO, WITH_RLOO, RLOO | {"advantage": print}),
    "scale_advantages": (False, RLOO, WITH_RLOO, {}),
    "clip_low": (0.1, RLOO | {"loss": losses.cispo}, WITH_RLOO, RLOO),
    "critic_learning_rate": (0.1, RLOO, WITH_RLOO, {"algorithm": "ppo"}),
    "critic_warmup": (1, RLOO | {"advantage": print}, WITH_RLOO, {"algorithm": "pspo"}),
    "max_refills": (1, RLOO, WITH_RLOO, {"algorithm": "dapo"}),
    "length_buffer": (0.1, RLOO, WITH_RLOO, {"algorithm": "dapo"}),
}


@pytest.mark.parametrize("name", dict(declared(Recipe, Idle)) | CAUTIONED | REFUSED)
def test_a_setting_without_effect_is_pointed_out_or_refused(name):
    value, idle, reason, in_use = (CAUTIONED | REFUSED)[name]
    assert list(made(**idle).cautions()) == list(made(**in_use, **{name: value}).cautions()) == []
    if name in CAUTIONED:
        cautions = made(**idle, **{name: value}).cautions()
        assert list(cautions) == [f"{name} has no effect, since {reason}."]
    else:
        with pytest.raises(UserError, match=f"^{name} has no effect {reason}.$"):
            made(**idle, **{name: value})


def test_a_setting_that_is_idle_twice_over_gets_one_caution():
    expected = "memory_bonus has no effect, since memory is off."
    assert list(made(memory_bonus=0.2).cautions()) == [expected]


@pytest.mark.parametrize(
    ("changes", "caution"),
    [
        (SAMPLED | {"scale_advantages": True}, "would hide the cost of advice"),
        (SAMPLED | {"advice_cost_range": (0.4, 0.5)}, "lies outside advice_cost_range"),
        ({"algorithm": "ppo", "critic_warmup": 100}, "takes up all the updates"),
        ({"group_size": 1}, "gigpo has nothing to compare"),
    ],
)
def test_settings_that_defeat_each_other_are_pointed_out(changes, caution):
    (found,) = made(**changes).cautions()
    assert caution in found
