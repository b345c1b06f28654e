"""Long shared prompts and bf16 on a real model: tokens computed, memory, and the gradient."""

import argparse
import random
from concurrent.futures import Future, wait
from threading import Thread

import torch
import torch.nn.functional as F
from common import MODEL, in_fresh_process, machine, now, peak_gb, print_table
from peers import lora
from peft import get_peft_model
from support_agent import policy
from transformers import AutoModelForCausalLM

from apprentice.algorithms.losses import likelihood
from apprentice.engine.budgets import budgets_for
from apprentice.engine.learning.batch import sequence_of
from apprentice.engine.learning.learner import Learner, Sample
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.sampler import Sampler
from apprentice.engine.tree import TokenTree
from apprentice.engine.weights import loading
from apprentice.models.local import load_model
from apprentice.settings import Settings


def model_in(dtype):
    """With an adapter that is not zero, so that both of its halves have a gradient."""
    chat = loading.load_chat(MODEL, loading.load_config(MODEL))
    model = load_model(Settings(model=MODEL, device="cpu", dtype=dtype), chat)
    torch.manual_seed(0)
    model.load_weights({n: w + torch.randn_like(w) / 300 for n, w in model.weights().items()})
    return model, chat.template.tokenizer


def sampled(model, tokenizer, prompt_tokens, group):
    opening = tokenizer.encode("\nIn other words,")  # or every reply would recite the policy
    prompt = (tokenizer.encode(policy()) * 9)[: prompt_tokens - len(opening)] + opening
    sampler, done = Sampler(model, (), 40_000, 2048), Future()
    replies = [sampler.submit(prompt, SamplingParams(16, seed=seed)) for seed in range(group)]
    Thread(target=lambda: done.set_result(wait(replies))).start()
    sampler.serve(until=done)
    steps, signs = [reply.result() for reply in replies], random.Random(0)
    for step in steps:
        step.advantages = [signs.gauss()] * len(step.action_ids)
    return steps


def gradient(model, steps):
    model.network.zero_grad()
    learner = Learner(model, budgets_for(model, 3).batch_tokens)
    report = learner.backward([Sample(step, 1.0) for step in steps], likelihood, 1.0)
    return torch.cat([weight.grad.flatten() for weight in model.trainable.values()]), report


def plain_gradient(model, steps):
    """Transformers and PEFT, a row a step. Its layers are recomputed, or it would not fit."""
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base.activation_checkpointing_enable()
    base = get_peft_model(base, lora()).get_base_model().train()
    base.load_state_dict(model.weights(), strict=False)
    for step in steps:
        ids, count = torch.tensor([step.prompt_ids + step.action_ids[:-1]]), len(step.action_ids)
        logits = base(ids, logits_to_keep=count, use_cache=False).logits[0]
        losses = F.cross_entropy(logits, torch.tensor(step.action_ids), reduction="none")
        (losses @ torch.tensor(step.advantages)).backward()
    return torch.cat([base.get_parameter(name).grad.flatten() for name in model.trainable])


def long_prompt(prompt_tokens, group):
    model, tokenizer = model_in("float32")
    started = now()
    steps = sampled(model, tokenizer, prompt_tokens, group)
    computed = gradient(model, steps)[1].tokens_computed
    seconds, memory = now() - started, peak_gb()
    ours, expected = gradient(model, steps[:2])[0], plain_gradient(model, steps[:2])
    return {
        "Prompt": prompt_tokens,
        "Replies": group,
        "Distinct tokens": TokenTree([sequence_of(model, step) for step in steps]).size,
        "Computed": computed,
        "Seconds": f"{seconds:.0f}",
        "Peak GB": f"{memory:.1f}",
        "Error of two replies' gradient": f"{(ours - expected).norm() / expected.norm():.0e}",
    }


def bf16():
    model, tokenizer = model_in("bfloat16")
    steps = sampled(model, tokenizer, 500, 32)
    (rounded, report), exact = gradient(model, steps), gradient(model_in("float32")[0], steps)[0]
    cosine = F.cosine_similarity(rounded.double(), exact.double(), 0)
    return {"logprob_gap": f"{report.logprob_gap:.3f}", "Cosine to fp32's": f"{cosine:.4f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["prompts", "bf16"])
    only = parser.parse_args().only
    print(machine())
    if only != "bf16":
        shapes = (1000, 8), (4000, 8), (8000, 8), (1000, 512)
        print_table([in_fresh_process(long_prompt, *shape) for shape in shapes])
    if only != "prompts":
        print_table([in_fresh_process(bf16)])
