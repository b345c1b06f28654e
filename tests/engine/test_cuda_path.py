"""The CUDA path. Without a card, its logic runs on the CPU around a stand-in for the kernel."""

from concurrent.futures import Future, wait
from itertools import pairwise
from threading import Thread

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from tiny import token_mean

import apprentice
from apprentice import Step, UserError
from apprentice.algorithms.losses import likelihood
from apprentice.engine.attention import varlen as varlen_attention
from apprentice.engine.attention.varlen import VarlenPlan
from apprentice.engine.budgets import budgets_for, share_out
from apprentice.engine.learning.learner import Learner
from apprentice.engine.model import Model
from apprentice.engine.sampling.graphs import GraphedPools
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.sampler import Sampler

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def flash_by_formula(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, **options):
    """What FlashAttention documents: grouped queries, and a causal mask aligned at the end."""
    assert options["is_causal"] and not options["dropout_p"]
    assert not options.get("window_size_right")
    outputs = []
    spans = (pairwise(starts.tolist()) for starts in (cum_seq_q, cum_seq_k))
    for (q0, q1), (k0, k1) in zip(*spans, strict=True):
        assert q1 - q0 <= max_q and k1 - k0 <= max_k
        if q1 > q0:
            behind = torch.arange(k1 - k0)[q0 - q1 :, None] - torch.arange(k1 - k0)
            mask = (behind >= 0) & (behind <= options.get("window_size_left", k1))
            heads_first = (t.transpose(0, 1) for t in (query[q0:q1], key[k0:k1], value[k0:k1]))
            output = F.scaled_dot_product_attention(
                *heads_first, mask, scale=options["scale"], enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
    return (torch.cat(outputs),)


@pytest.fixture(params=DEVICES)
def make(request, monkeypatch):
    """Builds a model on this path. `make.error` is the relative error that its precision allows."""
    device = request.param
    if device == "cpu":
        monkeypatch.setattr("apprentice.engine.model.is_available", lambda *_: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_by_formula)
        monkeypatch.setattr(GraphedPools, "_capture", lambda self, run: run)

    def model(family):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        made = Model(tiny.network(family).to(device), range(40), dtype=dtype)
        assert made.plan is VarlenPlan
        return made

    model.error = 0.05 if device == "cuda" else 1e-5
    return model


def relative_error(found, expected):
    found, expected = (torch.cat([t.cpu().flatten() for t in ts]) for ts in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def sample(sampler, prompts, max_tokens=8):
    futures = [sampler.submit(p, SamplingParams(max_tokens, seed=n)) for n, p in enumerate(prompts)]
    done = Future()
    Thread(target=lambda: done.set_result(wait(futures)), daemon=True).start()
    sampler.serve(until=done)
    return [future.result() for future in futures]


def assert_sampled_from(plain, steps, error):
    for step in steps:
        expected = tiny.row_logprobs(plain, step).detach()
        assert relative_error([torch.tensor(step.logprobs)], [expected]) < error


@pytest.mark.parametrize(("keys_at_once", "budget"), [(20, 1000), (2**18, 1000), (2**18, 9)])
@pytest.mark.parametrize("family", tiny.TREE_FAMILIES)
def test_gradients_equal_separate_rows(make, family, keys_at_once, budget, monkeypatch):
    monkeypatch.setattr(varlen_attention, "KEYS_AT_ONCE", keys_at_once)
    model, plain, steps = make(family), tiny.network(family), tiny.forked_steps()
    count = sum(len(step.action_ids) for step in steps)
    for step in steps:
        (-tiny.row_logprobs(plain, step) @ torch.tensor(step.advantages) / count).backward()
    Learner(model, budget).backward(token_mean(steps), likelihood, 1.0)
    gradients = ([p.grad for p in network.parameters()] for network in (model.network, plain))
    assert relative_error(*gradients) < make.error


@pytest.mark.parametrize("family", tiny.TREE_FAMILIES)
def test_replayed_passes_equal_plain_transformers_also_with_new_weights(make, family):
    model = make(family)
    sampler = Sampler(model, {1, 2}, 2000, 20)
    long = torch.randint(40, (600,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [step.prompt_ids for step in tiny.forked_steps()] + [long, long[:300]]
    assert_sampled_from(tiny.network(family), sample(sampler, prompts), make.error)
    other = tiny.network(family, seed=1)
    model.load_weights(dict(other.named_parameters()))
    assert_sampled_from(other, sample(sampler, prompts), make.error)
    assert sampler.graphs.can_capture
    assert {shape.longest_query > 1 for shape in sampler.graphs._graphs} == {True, False}


@needs_gpu
def test_a_model_that_cannot_be_captured_still_samples_rightly(caplog):
    network = tiny.network().cuda()
    network.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.sum().item())
    sampler = Sampler(Model(network, range(40), dtype=torch.bfloat16), {1}, 2000, 100)
    assert_sampled_from(tiny.network(), sample(sampler, [[3, 4, 5], [3, 4, 6]]), 0.05)
    assert "without CUDA graphs" in caplog.text


def test_budgets_follow_the_spare_memory():
    assert share_out(8 * 2**30, 2**21) == (2, 1843)
    assert share_out(8 * 2**30, 2**21, cache_gb=5) == (5, 921)
    assert share_out(-(2**30), 2**21) == (0.25, 256)


@needs_gpu
def test_a_full_batch_fits_beside_a_full_cache(monkeypatch):
    network = tiny.network(hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
    model = Model(network.to("cuda", torch.bfloat16), range(40), lora_rank=16, dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**31, None))
    cache_gb, tokens = budgets_for(model, 3)
    steps = [Step([n, *[0] * 200], [1], advantages=[1.0]) for n in range(40)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Learner(model, tokens).backward(token_mean(steps), likelihood, 1.0)
    used = torch.cuda.max_memory_allocated() - before
    assert 2**29 < used < 2**31 - cache_gb * 2**30


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [{}, {"lora_rank": 0}, {"algorithm": "ppo", "kl_weight": 0.1}, {"dtype": "float32"}],
    ids=str,
)
def test_a_run_trains_resumes_and_exports(recipe, out, tmp_path, settings):
    recipe = recipe.with_settings(device="cuda", imitation_examples=2, **settings)
    apprentice.train(recipe, out)
    run = apprentice.train(recipe.with_settings(updates=3), out)
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 0.1 for row in run.metrics)
    assert (run.export(tmp_path / "model") / "model.safetensors").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_a_4_bit_run_exports_the_policy_that_it_sampled_from(recipe, out, tmp_path, device):
    pytest.importorskip("bitsandbytes")
    wide = tiny.network(vocabulary=len(tiny.tokenizer()), hidden_size=64, intermediate_size=128)
    wide.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    recipe = recipe.with_settings(model=tmp_path / "base", quantize=True, device=device)
    run = apprentice.train(recipe, out)
    assert run.metrics[0]["grad_norm"] > 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "merged"))
    run.export(tmp_path / "adapter", adapter=True)
    steps = [step for episode in run.evaluation("after") for step in episode.steps]
    assert_sampled_from(exported, steps, 0.1 if device == "cuda" else 1e-4)
    first = [step for episode in run.evaluation("before") for step in episode.steps]
    with pytest.raises(AssertionError):  # so the base really was rounded
        assert_sampled_from(wide, first, 0.02)


def test_4_bit_weights_cannot_be_trained(recipe):
    with pytest.raises(UserError, match="needs LoRA"):
        recipe.with_settings(quantize=True, lora_rank=0)
