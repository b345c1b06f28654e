"""The tree against plain Transformers, one row per step."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import token_mean
from torch.multiprocessing.reductions import StorageWeakRef

from apprentice import Step, UserError
from apprentice.algorithms.losses import likelihood
from apprentice.engine.learning import batch, head
from apprentice.engine.learning.learner import Learner
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def backward_as_rows(plain, steps, temperature=1.0):
    total = 0
    for step in steps:
        logprobs = tiny.row_logprobs(plain, step, temperature)
        step.logprobs = logprobs.tolist()
        total -= (logprobs * torch.tensor(step.advantages)).sum()
    (total / sum(len(step.action_ids) for step in steps)).backward()


def assert_same_gradients(model, plain):
    expected = dict(plain.named_parameters())
    assert any(expected[name].grad.abs().max() > 1e-3 for name in model.trainable)
    for name, parameter in model.trainable.items():
        torch.testing.assert_close(parameter.grad.cpu(), expected[name].grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("budget", [1, 30, 1000])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradients_equal_separate_rows_in_any_split(family, budget):
    model, plain, steps = tiny.model(family), tiny.network(family), tiny.forked_steps()
    assert model.shares_prefixes == (family in tiny.TREE_FAMILIES)
    backward_as_rows(plain, steps, 0.7)
    report = Learner(model, budget).backward(token_mean(steps), likelihood, 0.7)
    assert report.logprob_gap < 1e-4
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("budget", [1, 1000])
def test_lora_gradients_equal_peft_on_separate_rows(budget, device):
    model = Model(tiny.network().to(device), range(40), lora_rank=4)
    model.load_weights({name: torch.randn_like(p) / 10 for name, p in model.trainable.items()})
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    plain, steps = get_peft_model(tiny.network(), config).get_base_model(), tiny.forked_steps()
    plain.load_state_dict(model.weights(), strict=False)
    backward_as_rows(plain, steps)
    assert Learner(model, budget).backward(token_mean(steps), likelihood, 1.0).logprob_gap < 1e-4
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("family", ["llama", "sliding-and-full"])
def test_long_branches_and_a_head_in_chunks_stay_exact(family, monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 40 * 7)
    model, plain = tiny.model(family), tiny.network(family)
    ids = torch.randint(40, (1500,)).tolist()
    steps = [
        Step(ids[:cut], ids[start : start + 230])
        for cut, start in [(500, 500), (450, 900), (3, 1200)]
    ]
    for step in steps:
        step.advantages = [1.0] * len(step.action_ids)
    backward_as_rows(plain, steps)
    assert Learner(model, 4000).backward(token_mean(steps), likelihood, 1.0).logprob_gap < 1e-4
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("family", ["llama", "sliding-and-full"])
def test_a_prompt_of_many_pieces_goes_backward_once_in_bounded_memory(family):
    model, plain = tiny.model(family), tiny.network(family)
    ids = torch.randint(40, (2000,), generator=torch.Generator().manual_seed(0)).tolist()
    tasks = [ids[:700] + ids[start : start + 90] for start in (700, 800)]
    steps = [Step(task, ids[n : n + 30]) for task in tasks for n in range(1000, 1400, 100)]
    steps.append(Step(ids[:100], ids[100:400]))  # an action that later prompts run through
    for step in steps:
        step.advantages = torch.randn(len(step.action_ids)).tolist()
    backward_as_rows(plain, steps)
    sizes = []

    def note(_, arguments, inputs):
        sizes.append(inputs["input_ids"].numel() * torch.is_grad_enabled())

    model.decoder.register_forward_pre_hook(note, with_kwargs=True)
    learner = Learner(model, 64)
    report = learner.backward(token_mean(steps), likelihood, 1.0)
    rows = [step.prompt_ids + step.action_ids for step in steps]
    distinct = len({tuple(row[:n]) for row in rows for n in range(1, len(row))})
    assert report.tokens_computed == sum(sizes) == distinct
    assert max(sizes) == 64
    assert_same_gradients(model, plain)
    for step, row in zip(steps, learner.logprobs(steps, 1.0), strict=True):
        assert row == pytest.approx(step.logprobs, abs=1e-4)


def test_a_rewritten_history_branches_and_trains_only_the_sampled_tokens():
    steps = [Step([10], [20, 21, 30]), Step([10, 30, 39], [35])]
    targets = []

    def loss(packed, hidden):
        targets.extend(packed.tokens.tolist())
        return hidden.sum()

    assert batch.backward(tiny.model(), steps, 100, loss)[1] == 5
    assert targets == [20, 21, 30, 35]


def test_no_vocabulary_wide_tensor_is_kept_for_the_backward_pass():
    model, kept = tiny.model(vocabulary=1009, lora_rank=2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        Learner(model, 1000).backward(token_mean(tiny.forked_steps()), likelihood, 1.0)
    assert kept
    assert all(shape.numel() % 1009 for shape in kept if shape.numel())


@pytest.mark.parametrize("rank", [0, 2])
def test_each_chunk_of_logits_is_freed_before_the_backward_pass(rank, monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 40 * 7)
    monkeypatch.setattr(head, "_BLOCK", (7, 20))
    model, chunks = tiny.model(lora_rank=rank), []
    logits = model.logits

    def watched(*arguments):
        result = logits(*arguments)
        if result.ndim == 2:
            chunks.append(StorageWeakRef(result.untyped_storage()))
        return result

    def loss(actions):
        assert len(chunks) > 1
        assert all(chunk.expired() for chunk in chunks)
        return likelihood(actions)

    model.logits = watched
    assert Learner(model, 1000).backward(token_mean(tiny.forked_steps()), loss, 1.0).loss


def test_empty_and_non_finite_updates_change_nothing():
    model, steps = tiny.model(), tiny.forked_steps()
    learner, optimizer = Learner(model, 1000), Optimizer(model.trainable, 1.0)
    learner.backward(token_mean(steps), likelihood, 1.0)
    optimizer.step(1e-3)
    before = {name: t.clone() for name, t in (model.weights() | optimizer.state()).items()}
    for advantage, norm in ((0.0, 0.0), (float("nan"), None)):
        for step in steps:
            step.advantages = [advantage] * len(step.action_ids)
        learner.backward(token_mean(steps), likelihood, 1.0)
        assert optimizer.step(1e-3) == norm
        torch.testing.assert_close(model.weights() | optimizer.state(), before, atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("rank", [0, 4])
def test_bf16_does_not_round_small_updates_away(rank, device):
    network = tiny.network().to(device, torch.bfloat16 if rank else torch.float32)
    model = Model(network, range(40), lora_rank=rank, dtype=torch.bfloat16)
    assert model.shares_prefixes
    model.load_weights({name: p + 0.1 for name, p in model.weights().items()})
    before = {name: weight.clone() for name, weight in model.weights().items()}
    Learner(model, 1000).backward(token_mean(tiny.forked_steps()), likelihood, 1.0)
    Optimizer(model.trainable, 1.0).step(1e-6)
    for name, weight in model.weights().items():
        assert (weight - before[name]).abs().max().item() == pytest.approx(1e-6, rel=0.2)


def test_a_model_whose_logits_we_cannot_reproduce_is_refused():
    network = tiny.network()
    network.register_forward_hook(lambda _, __, output: output.logits.mul_(3) is None or output)
    with pytest.raises(UserError, match="trained wrongly"):
        Model(network, range(40))


def test_a_model_that_a_tree_would_change_runs_as_rows(caplog):
    """Its config says nothing unusual, so only the comparison at start-up can tell."""

    def leaking(network):
        for layer in network.model.layers:
            layer.mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
        return network

    model, plain, steps = (
        Model(leaking(tiny.network()), range(40)),
        leaking(tiny.network()),
        tiny.forked_steps(),
    )
    backward_as_rows(plain, steps)
    Learner(model, 1000).backward(token_mean(steps), likelihood, 1.0)
    assert_same_gradients(model, plain)
    assert "a tree changes its outputs" in caplog.text
