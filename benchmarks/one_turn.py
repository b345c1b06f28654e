"""Time one GRPO update in Apprentice, in TRL's GRPOTrainer and in a plain Transformers loop.

The work: 4 HotpotQA prompts (gold paragraphs and question) x 8 samples of exactly 24 tokens,
LoRA 16 on every linear layer, fp32, no KL, random rewards. Each side warms up on short prompts.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from itertools import islice

import torch
from common import MODEL, in_fresh_process, machine, peak_gb, trainer_for
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from apprentice import Recipe, ToolEnv
from apprentice.recipes.multihop import read_questions
from apprentice.tasks import Task

PROMPTS, SAMPLES, NEW_TOKENS, RANK = 4, 8, 24, 16
WARM_UP = [[{"role": "system", "content": "Hi."}, {"role": "user", "content": "Hi."}]] * PROMPTS


def lora():
    return LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def read_prompts(source):
    prompts = []
    for task in islice(read_questions(source), PROMPTS):
        gold = "\n".join(": ".join(task["paragraphs"][n]) for n in task["evidence"])
        prompts.append([{"role": "user", "content": f"{gold}\n\nQuestion: {task['question']}"}])
    return prompts


def apprentice(model, prompts):
    recipe = Recipe(
        model=model,
        env=lambda task: ToolEnv(task["prompt"], outcome=lambda _: random.random()),
        tasks=[{}, {}],
        algorithm="grpo",
        tasks_per_update=PROMPTS,
        group_size=SAMPLES,
        max_turn_tokens=NEW_TOKENS,
        lora_rank=RANK,
        device="cpu",
    )
    with trainer_for(recipe) as trainer:
        trainer.tasks = (Task(n, {"prompt": p}) for n, p in enumerate(WARM_UP + prompts))
        trainer.update()
        metrics, episodes = trainer.update()
    assert sum(len(e.steps[0].action_ids) for e in episodes) == PROMPTS * SAMPLES * NEW_TOKENS
    return metrics["seconds"], peak_gb()


def trl(model, prompts, **tuning):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            self.seconds = time.perf_counter() - self.started

    clock, rows = Clock(), tuning.get("per_device_train_batch_size", 8)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32},
            num_generations=SAMPLES,
            gradient_accumulation_steps=PROMPTS * SAMPLES // rows,
            max_completion_length=NEW_TOKENS,
            generation_kwargs={"min_new_tokens": NEW_TOKENS},
            beta=0.0,
            max_steps=2,
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            **tuning,
        )
        GRPOTrainer(
            model,
            lambda completions, **_: [random.random() for _ in completions],
            config,
            train_dataset=Dataset.from_dict({"prompt": WARM_UP + prompts}),
            peft_config=lora(),
            callbacks=[clock],
        ).train()
    return clock.seconds, peak_gb()


def plain(model, prompts, rows_at_once):
    """`generate` on the whole batch, then one unpadded row for each sample."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = get_peft_model(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), lora()
    )
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-4)
    for batch in (WARM_UP, prompts):
        started = time.perf_counter()
        inputs = tokenizer.apply_chat_template(
            batch, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        sampled = network.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            num_return_sequences=SAMPLES,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
        )
        for group, mask in zip(sampled.split(SAMPLES), inputs["attention_mask"], strict=True):
            group, rewards = group[:, (mask == 0).sum() :], torch.rand(SAMPLES, 1)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            for part in torch.arange(SAMPLES).split(rows_at_once):
                rows = group[part]
                logits = network(rows[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
                logprobs = logits.log_softmax(-1).gather(2, rows[:, -NEW_TOKENS:, None])[..., 0]
                (-(advantages[part] * logprobs).mean(1).sum() / len(sampled)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started, peak_gb()


SIDES = {
    "Apprentice": apprentice,
    "Plain Transformers, 8 rows at once": partial(plain, rows_at_once=8),
    "Plain Transformers, 1 row at once": partial(plain, rows_at_once=1),
    "TRL, defaults": trl,
    "TRL, no gradient checkpointing": partial(trl, gradient_checkpointing=False),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", default="hf:hotpotqa/hotpot_qa:distractor:validation")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", default="", help="Time only the peers whose name has this text.")
    options = parser.parse_args()
    prompts = read_prompts(options.tasks)
    results = {
        name: in_fresh_process(side, options.model, prompts)
        for name, side in SIDES.items()
        if side is apprentice or options.only in name
    }
    print(f"\n{machine()}\n\n| | Seconds | Times ours | Peak memory, GB |\n|---|---|---|---|")
    for name, (seconds, memory) in results.items():
        print(
            f"| {name} | {seconds:.1f} | {seconds / results['Apprentice'][0]:.1f} | {memory:.1f} |"
        )
