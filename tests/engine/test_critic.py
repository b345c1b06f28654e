import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from apprentice.engine.learning.critic import Critic, ValueTarget


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize(
    ("family", "rank"), [("llama", 4), ("qwen3", 0), ("convolution-hybrid", 0)]
)
def test_values_and_gradients_equal_separate_rows(family, rank, budget):
    model, plain, steps = (
        tiny.model(family, lora_rank=rank),
        tiny.network(family),
        tiny.forked_steps(),
    )
    critic = Critic(model, budget)
    critic.load_weights(
        {name: w + torch.randn_like(w) / 20 for name, w in critic.weights().items()}
    )
    if rank:
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        plain = get_peft_model(plain, config).get_base_model()
    plain.load_state_dict(critic.body, strict=False)
    head = torch.nn.Linear(32, 1)
    head.load_state_dict({"weight": critic.weight, "bias": critic.bias})

    errors = []
    for step, values in zip(steps, critic.values(steps), strict=True):
        hidden = plain.model(torch.tensor([step.prompt_ids + step.action_ids])).last_hidden_state
        expected = head(hidden[0, len(step.prompt_ids) - 1 : -1])[:, 0]
        assert values == pytest.approx(expected.tolist(), abs=1e-4)
        step.values = values
        errors.append(expected - torch.tensor(step.advantages))
    (torch.cat(errors).square().mean() / 2).backward()
    critic.backward([ValueTarget(step, step.advantages) for step in steps])

    expected = dict(plain.named_parameters()) | dict(head.named_parameters("value_head"))
    for name, parameter in critic.trainable.items():
        torch.testing.assert_close(parameter.grad, expected[name].grad, atol=1e-5, rtol=1e-4)
    assert all(parameter.grad is None for parameter in model.trainable.values())
