"""Kernels, merged adapters and the standard layer, against PEFT on plain Transformers."""

import json
from concurrent.futures import Future
from copy import deepcopy
from unittest.mock import Mock

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import token_mean
from transformers import AutoModelForCausalLM, GPTNeoXConfig

import apprentice
from apprentice import Step
from apprentice.algorithms.losses import likelihood
from apprentice.engine.cpu import kernels, network, one_token
from apprentice.engine.learning import head
from apprentice.engine.learning.learner import Learner
from apprentice.engine.model import Model
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.sampler import Sampler

USABLE = [name for name in kernels.KERNELS if kernels.is_usable(name, torch.float32)]
STANDARD = ["llama", "qwen2", "qwen3", "sliding", "scaled-logits", "shared-mlp"]


def with_oracle(family, rank):
    """With no norm at one and no bias at zero, as a new network has them."""

    def base():
        made = tiny.network(family)
        for weight in (p for p in made.parameters() if p.ndim == 1):
            weight.data += torch.randn_like(weight) / 4
        return made

    model, plain = Model(base(), range(40), lora_rank=rank), base()
    if rank:
        model.load_weights({name: torch.randn_like(p) / 10 for name, p in model.trainable.items()})
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        plain = get_peft_model(plain, config).get_base_model()
        plain.load_state_dict(model.weights(), strict=False)
    return model, plain


def assert_samples_like(model, plain, count, error=1e-4):
    sampler = Sampler(model, (), 5000, 1000)
    prompt = torch.randint(40, (170,)).tolist()
    replies = [sampler.submit(prompt[: 170 - n], SamplingParams(6, seed=n)) for n in range(count)]
    sampler.serve(until=replies[-1])
    for step in map(Future.result, replies):
        assert step.logprobs == pytest.approx(tiny.row_logprobs(plain, step).tolist(), abs=error)


def assert_learns_like(model, plain):
    steps = tiny.forked_steps()
    count = sum(len(step.action_ids) for step in steps)
    for step in steps:
        (-tiny.row_logprobs(plain, step) @ torch.tensor(step.advantages) / count).backward()
    Learner(model, 30).backward(token_mean(steps), likelihood, 1.0)
    for name, weight in model.trainable.items():
        torch.testing.assert_close(
            weight.grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", STANDARD)
def test_the_standard_layer_is_used_and_changes_nothing(family, rank, monkeypatch):
    model, plain = with_oracle(family, rank)
    assert len(model.cpu.standard) == 2
    assert_learns_like(model, plain)
    assert_samples_like(model, plain, 3)
    for keys in (0, 1000):
        monkeypatch.setattr(one_token, "_MOST_KEYS", keys)
        assert_samples_like(model, plain, 1)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["llama", "sliding-and-full"])
@pytest.mark.parametrize("name", USABLE)
def test_every_kernel_gives_the_same(name, family, rank, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    model, plain = with_oracle(family, rank)
    model.cpu.choices = {"torch.float32": kernels.Choice(name, name, [[name]] * 4)}
    assert_learns_like(model, plain)
    assert_samples_like(model, plain, 3)


def test_a_layer_that_only_has_a_standard_name_runs_as_it_is():
    def changed():
        made = tiny.network()
        made.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
        return made

    model = Model(changed(), range(40))
    assert model.shares_prefixes
    assert_learns_like(model, changed())


@pytest.mark.parametrize("family", ["scaled-logits", "softcapped"])
def test_a_head_in_blocks_with_a_bias_and_gaps(family, monkeypatch):
    monkeypatch.setattr(head, "_BLOCK", (5, 7))
    base = tiny.network(family, vocabulary=60)
    base.lm_head.bias = torch.nn.Parameter(torch.randn(60))
    model, steps = Model(base, [*range(40), 50], lora_rank=2), tiny.forked_steps()

    def gradient(with_entropy):  # which needs whole rows of logits
        base.zero_grad()
        learner, samples = Learner(model, 100), token_mean(steps)
        loss = learner.backward(samples, likelihood, 0.7, with_entropy=with_entropy).loss
        return torch.tensor(loss), [weight.grad for weight in model.trainable.values()]

    torch.testing.assert_close(gradient(False), gradient(True))


@pytest.fixture
def slow_but(monkeypatch, tmp_path):
    """A machine with an empty cache, on whose clock every kernel but one is slow."""
    clock, real = [0.0], dict(kernels.KERNELS)
    monkeypatch.setattr(kernels, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(kernels, "_SHAPES", ((8, 4), (4, 8)))
    monkeypatch.setattr(kernels, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(network, "_NARROWEST", 0)

    def choose(quick):
        def timed(name):
            def prepare(weight):
                product = real[name](weight)
                return lambda rows: (
                    clock.__setitem__(0, clock[0] + (name != quick)) or product(rows)
                )

            return prepare

        for name in real:
            monkeypatch.setitem(kernels.KERNELS, name, timed(name))
        kernels.fastest.cache_clear()

    yield choose
    kernels.fastest.cache_clear()


def test_the_fastest_is_measured_once_for_a_machine(slow_but, tmp_path):
    slow_but("by thread")
    choice = kernels.fastest(torch.float32, "one")
    assert {choice.forward, choice.backward, *(own[0] for own in choice.decoding)} == {"by thread"}
    slow_but("weights first")
    assert kernels.fastest(torch.float32, "one") == choice
    assert kernels.fastest(torch.float32, "another").forward == "weights first"


@pytest.mark.parametrize("fault", ["{", "[]", '{"forward": "gone"}', "no folder"])
def test_a_cache_that_cannot_be_used_stops_nothing(slow_but, tmp_path, fault):
    slow_but("by thread")
    if fault == "no folder":
        (tmp_path / "cache").touch()
    else:
        (tmp_path / "cache/kernels").mkdir(parents=True)
        (tmp_path / "cache/kernels/one-32.json").write_text(fault)
    assert kernels.fastest(torch.float32, "one").forward == "by thread"


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_run_keeps_its_kernels_on_its_own_machine(
    slow_but, recipe, out, tmp_path, monkeypatch, is_moved
):
    slow_but("weights first")
    apprentice.train(recipe.with_settings(updates=1), out)
    for file in (tmp_path / "cache").rglob("*.json"):
        file.unlink()
    slow_but("by thread")
    if is_moved:
        monkeypatch.setattr(kernels, "machine", lambda: "another")
    state = json.loads((apprentice.train(recipe, out).checkpoint() / "state.json").read_text())
    used = state["kernels"]["choices"]["torch.float32"]["forward"]
    assert (state["update"], used) == (2, "by thread" if is_moved else "weights first")


def test_in_bf16_logits_are_not_rounded():
    base = tiny.network().bfloat16()
    model, step = Model(base, range(40), lora_rank=2, dtype=torch.bfloat16), Step([1, 2], [3, 4])
    base.lm_head.weight.data += 100  # every logit moves alike, to where bf16 is coarse
    (found,) = Learner(model, 100).logprobs([step], 1.0)
    assert found == pytest.approx(tiny.row_logprobs(tiny.network(), step).tolist(), abs=0.05)
    assert_samples_like(model, tiny.network(), 2, 0.1)


def test_in_bf16_a_layer_norm_takes_the_fp32_stream():
    shape = {name: tiny.SHAPE[name] for name in ("hidden_size", "num_attention_heads")}
    config = GPTNeoXConfig(vocab_size=40, num_hidden_layers=1, intermediate_size=8, **shape)
    plain = AutoModelForCausalLM.from_config(config).eval()
    model = Model(deepcopy(plain).bfloat16(), range(40), lora_rank=2, dtype=torch.bfloat16)
    assert_samples_like(model, plain, 2, 0.05)


def test_roles_keep_the_standard_layer():
    assert len(tiny.model(lora_rank=2, roles=["judge"]).cpu.standard) == 2


@pytest.mark.skipif(kernels.COPYING not in USABLE, reason="needs oneDNN")
@pytest.mark.parametrize("has_room", [True, False])
def test_weights_are_packed_if_there_is_room_and_anew_when_they_change(has_room, monkeypatch):
    packs = Mock(wraps=kernels.KERNELS[kernels.COPYING])
    monkeypatch.setitem(kernels.KERNELS, kernels.COPYING, packs)
    monkeypatch.setattr(network, "_MOST_PACKED_BYTES", 10**9 * has_room)
    model, other = tiny.model(), tiny.network(seed=1)
    model.cpu.choices = {"torch.float32": kernels.Choice(decoding=[[kernels.COPYING, "plain"]] * 4)}
    assert_samples_like(model, tiny.network(), 3)
    model.load_weights(dict(other.named_parameters()))
    assert_samples_like(model, other, 3)
    assert packs.called == has_room
