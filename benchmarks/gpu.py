"""Time one GRPO update on a GPU, with random weights of Qwen2.5-1.5B's architecture.

Every side gets 8 tasks x 8 episodes of fixed lengths, LoRA 16 over a bf16 base, no KL and random
rewards. A random model's episodes part at their first token, so they share only their prompt.
The peers sample with plain `generate`: no vLLM, static cache or continuous batching.
"""

import argparse
import random
import tempfile
import time
from dataclasses import dataclass
from itertools import count, islice, product
from statistics import median
from string import ascii_lowercase as LETTERS

import torch
from common import in_fresh_process, trainer_for
from one_turn import lora
from peft import get_peft_model
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    Qwen2Config,
    Qwen2Tokenizer,
    TrainerCallback,
)

from apprentice import Env, Recipe, Transition
from apprentice.tasks import Task

TASKS, SAMPLES, REPEATS = 8, 8, 2
ROW_TOKENS_AT_ONCE = 12_288
QWEN = Qwen2Config(
    vocab_size=151_936,
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
TINY = Qwen2Config(
    vocab_size=999,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
)


@dataclass(frozen=True)
class Shape:
    """In tokens. Each prompt and result has one more, which ends it."""

    prompt: int
    reply: int
    turns: int = 1
    result: int = 0

    def task(self, number):
        return Task(number, {"prompt": words(self.prompt), "shape": vars(self)})


WORKLOADS = {
    "One turn, long prompt": Shape(1024, 32),
    "One turn, long reply": Shape(256, 128),
    "Agent, 4 turns": Shape(256, 32, turns=4, result=128),
}


def words(number):
    return "".join(f" {random.choice(LETTERS)}{random.choice(LETTERS)}" for _ in range(number))


def save_model(folder, config, device):
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # Bytes, and then words of up to four letters that are one token each.
    single = ["<end>", "<pad>", *sorted(ByteLevel.alphabet())]
    spellings = (letters for length in count(1) for letters in product(LETTERS, repeat=length))
    merged = ["Ġ" + "".join(s) for s in islice(spellings, config.vocab_size - len(single))]
    tokenizer = Qwen2Tokenizer(
        vocab={token: number for number, token in enumerate(single + merged)},
        merges=[(word[:-1], word[-1]) for word in merged],
        eos_token="<end>",
        pad_token="<pad>",
        unk_token=None,
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peak():
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def typical(update):
    """The median seconds of sampling and of learning, after a warm-up, and the peak memory."""
    update()
    reset_peak()
    times = [update() for _ in range(REPEATS)]
    return *map(median, zip(*times, strict=True)), torch.cuda.max_memory_allocated() / 1e9


class Scripted(Env):
    def __init__(self, task):
        self.shape, self.left = Shape(**task["shape"]), task["shape"]["turns"]
        self.messages = [{"role": "user", "content": task["prompt"]}]

    def reset(self):
        return self.messages

    def step(self, reply):
        self.left -= 1
        result = {"role": "user", "content": words(self.shape.result)}
        self.messages = [*self.messages, reply.message, result]
        return Transition(self.messages, terminated=not self.left, outcome=random.random())


def ours(folder, device):
    recipe = Recipe(model=folder, env=Scripted, tasks=[{}, {}], algorithm="grpo", device=device)
    results = {}
    with trainer_for(recipe) as trainer:

        def update():
            started = now()
            metrics, _ = trainer.update()
            print({k: metrics[k] for k in ("tokens_computed", "tokens_flat", "logprob_gap")})
            return metrics["seconds_sampling"], now() - started - metrics["seconds_sampling"]

        for name, shape in WORKLOADS.items():
            trainer.rollouts.recipe = recipe.with_settings(max_turn_tokens=shape.reply)
            trainer.tasks = map(shape.task, count())
            results[name, "Apprentice"] = typical(update)
        assert device == "cpu" or trainer.rollouts.sampler.graphs.can_capture
    return results


def plain(folder, device):
    """`generate` on the whole batch, keeping its cache between turns, then batches of rows."""
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    network = get_peft_model(base, lora())
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], fused=True)

    def play(shape):
        rows = torch.randint(2, 900, (TASKS, shape.prompt + 1), device=device)
        rows, cache, ends = rows.repeat_interleave(SAMPLES, 0), DynamicCache(), []
        for turn in range(shape.turns):
            if turn:
                result = torch.randint(2, 900, (len(rows), shape.result + 2), device=device)
                rows = torch.cat([rows, result], 1)
            length = {"min_new_tokens": shape.reply, "max_new_tokens": shape.reply}
            rows = network.generate(input_ids=rows, cache=cache, do_sample=True, top_k=0, **length)
            ends.append(rows.shape[1])
        return rows, ends

    def learn(rows, ends, reply):
        targets = torch.cat([torch.arange(end - reply, end, device=device) for end in ends])
        for part in rows[:, : ends[-1]].split(ROW_TOKENS_AT_ONCE // ends[-1]):
            with torch.autocast(device, torch.bfloat16):
                logits = network(part[:, :-1], logits_to_keep=targets - 1, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, part[:, targets, None])[..., 0]
            (torch.randn_like(logprobs[:, :1]) * logprobs).mean().backward()

    def update(shape, merged):
        started = now()
        with torch.autocast(device, torch.bfloat16):
            rows, ends = play(shape)
        sampled = now()
        for some in [ends] if merged else [[end] for end in ends]:
            learn(rows, some, shape.reply)
        optimizer.step()
        optimizer.zero_grad()
        return sampled - started, now() - sampled

    forms = {"Transformers, a row an episode": True, "Transformers, a row a step": False}
    return {
        (name, form): typical(lambda shape=shape, merged=merged: update(shape, merged))
        for name, shape in WORKLOADS.items()
        for form, merged in forms.items()
        if merged or shape.turns > 1
    }


def trl(folder, device):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def measure(shape):
        moments = []
        reset_peak()

        class Clock(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                moments.append([now()])

            def on_step_end(self, *args, **kwargs):
                moments[-1].append(now())

        def reward(completions, **_):
            moments[-1].append(now())
            return [random.random() for _ in completions]

        rows = 2 ** ((ROW_TOKENS_AT_ONCE // (shape.prompt + shape.reply)).bit_length() - 1)
        config = GRPOConfig(
            folder + "/trl",
            use_cpu=device == "cpu",
            model_init_kwargs={"dtype": torch.bfloat16},
            num_generations=SAMPLES,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=TASKS * SAMPLES // rows,
            gradient_checkpointing=False,
            max_completion_length=shape.reply,
            generation_kwargs={"min_new_tokens": shape.reply},
            max_steps=1 + REPEATS,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
        )
        prompts = [words(shape.prompt + 1) for _ in range(TASKS * (1 + REPEATS))]
        GRPOTrainer(
            folder,
            reward,
            config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=lora(),
            callbacks=[Clock()],
        ).train()
        times = [(sampled - start, end - sampled) for start, sampled, end in moments[1:]]
        return *map(median, zip(*times, strict=True)), torch.cuda.max_memory_allocated() / 1e9

    return {(name, "TRL"): measure(shape) for name, shape in WORKLOADS.items() if shape.turns == 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="Only check that it runs, on the CPU.")
    parser.add_argument("--peers", nargs="*", choices=["plain", "trl"], default=["plain", "trl"])
    options = parser.parse_args()
    config, device = (TINY, "cpu") if options.tiny else (QWEN, "cuda")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(save_model, folder, config, device)
        for side in [ours, *({"plain": plain, "trl": trl}[name] for name in options.peers)]:
            results |= in_fresh_process(side, folder, device)
            print(results)  # so that a peer that runs out of memory loses nothing
    print(
        f"\n{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}\n"
    )
    print("| Workload | | Sampling, s | Learning, s | Times ours | Peak GB |")
    print("|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        own = sum(results[workload, "Apprentice"][:2])
        for (name, side), (sampling, learning, memory) in results.items():
            if name == workload:
                print(
                    f"| {name} | {side} | {sampling:.2f} | {learning:.2f} "
                    f"| {(sampling + learning) / own:.1f} | {memory:.0f} |"
                )
