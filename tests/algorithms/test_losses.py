"""TRL's GRPOTrainer on the same tensors is the oracle."""

import math

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from apprentice import Episode, Recipe, Step
from apprentice.algorithms.credit import token_weights
from apprentice.algorithms.losses import Actions, kl, ppo_clip, value_loss
from apprentice.settings import Settings

TRL_SETTINGS = {
    "grpo": {"loss_type": "dapo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr-grpo": {"loss_type": "dr_grpo"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
}


@pytest.mark.parametrize("kl_weight", [0.0, 0.1])
@pytest.mark.parametrize("algorithm", TRL_SETTINGS)
def test_loss_and_gradient_equal_trls(algorithm, kl_weight, model_folder, tmp_path):
    torch.manual_seed(0)
    lengths = [5, 2, 6, 1, 4, 3, 6, 2]
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    logprobs = (-torch.rand(8, 6)).requires_grad_()
    # Wide enough to reach the clips, and short of the dual clip, which TRL lacks.
    old = logprobs.detach() + (torch.rand(8, 6) - 0.5) * (5 if algorithm == "cispo" else 1.5)
    reference, advantages = -torch.rand(8, 6), torch.randn(8)

    config = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        report_to=[],
        max_completion_length=6,
        beta=kl_weight,
        use_bias_correction_kl=False,
        **TRL_SETTINGS[algorithm],
    )
    prompts = Dataset.from_dict({"prompt": ["x"] * 8})
    trl = GRPOTrainer(model_folder, lambda **_: [0.0], config, train_dataset=prompts)
    trl.model.eval()
    trl._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.zeros(8, 6), None)
    ids = torch.zeros(8, 6, dtype=torch.long)
    inputs = {"prompt_ids": ids, "prompt_mask": ids + 1, "completion_ids": ids}
    inputs |= {"completion_mask": mask.long(), "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    expected = trl.compute_loss(trl.model, inputs | {"advantages": advantages})

    recipe = Recipe(model="m", tasks=[{}], env=print, algorithm=algorithm, max_turn_tokens=6)
    chosen, counts = recipe.chosen_algorithm, torch.tensor(lengths)
    actions = Actions(logprobs[mask], old[mask], advantages.repeat_interleave(counts), lengths)
    episodes = [Episode(0, [Step([0], [0] * length)]) for length in lengths]
    weights = torch.tensor(token_weights(episodes, chosen.mean_over, recipe))
    losses = chosen.loss(actions, recipe) + kl_weight * kl(logprobs[mask], reference[mask], "k3")
    ours = losses @ weights.repeat_interleave(counts)

    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs) for loss in (ours, expected)))


def test_the_dual_clip_caps_a_negative_advantage():
    actions = Actions(torch.tensor([2.0, 2.0]), torch.zeros(2), torch.tensor([-2.0, 1.0]), [2])
    assert ppo_clip(actions, Settings(model="m")).tolist() == pytest.approx([6, -1.2])


@pytest.mark.parametrize(("name", "value"), [("k1", 0.693147), ("k2", 0.240227), ("k3", 0.193147)])
def test_kl_estimators(name, value):
    got = kl(torch.tensor(math.log(0.5)), torch.tensor(math.log(0.25)), name)
    assert got.item() == pytest.approx(value, abs=1e-6)


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    got = value_loss(torch.tensor([0.9, -1.0]), torch.zeros(2), torch.ones(2))
    assert got.tolist() == [0.125, 2.0]
