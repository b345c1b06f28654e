"""One update in plain Transformers and in TRL, on the tokens that Apprentice sampled.

They get our allocator setting, LoRA 16 on every linear layer, no KL, and a short warm-up.
"""

import random
import tempfile
from typing import NamedTuple

import torch
from common import now, peak_gb
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TrainerCallback

from apprentice import Step
from apprentice.engine.budgets import reuse_freed_memory

TOKENS_AT_ONCE = {"cpu": (512, 2048), "cuda": (6144, 12_288)}
"""The micro-batches that the plain loop is timed at."""


class Setup(NamedTuple):
    model: str
    device: str
    dtype: torch.dtype
    group_size: int


def lora():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def padded(rows, device, side="right"):
    """Ids and their mask."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


def replay(network, episodes, device):
    """`generate` on all unfinished episodes, with the cache kept from turn to turn.

    It does all the work of sampling, but only the recorded token is left for it to draw.
    """
    cache = DynamicCache()
    ids = mask = torch.zeros(len(episodes), 0, dtype=torch.long, device=device)
    for turn in range(max(map(len, episodes))):
        live = [number for number, steps in enumerate(episodes) if len(steps) > turn]
        if len(live) < len(episodes):
            cache.batch_select_indices(torch.tensor(live, device=device))
            episodes, ids, mask = [episodes[number] for number in live], ids[live], mask[live]
        seen = mask.sum(1).tolist()
        news = [steps[turn].prompt_ids[n:] or [0] for steps, n in zip(episodes, seen, strict=True)]
        new, new_mask = padded(news, device, "left")
        replies, reply_mask = padded([steps[turn].action_ids for steps in episodes], device)
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, new_mask], 1)

        def recorded(so_far, scores, replies=replies, start=ids.shape[1]):
            return scores.scatter_(1, replies[:, so_far.shape[1] - start, None], 1e4)

        ids = network.generate(
            input_ids=ids,
            attention_mask=mask,
            cache=cache,
            do_sample=True,
            top_k=0,
            eos_token_id=None,
            max_new_tokens=replies.shape[1],
            logits_processor=[recorded],
        )
        mask = torch.cat([mask, reply_mask], 1)


def learn(network, rows, device, tokens_at_once):
    """A row is an episode, whose last step holds the others. Like lengths go together."""
    base, batches = network.get_base_model(), [[]]
    for steps in sorted(rows, key=lambda steps: len(steps[-1].prompt_ids + steps[-1].action_ids)):
        ids = steps[-1].prompt_ids + steps[-1].action_ids
        if batches[-1] and (len(batches[-1]) + 1) * len(ids) > tokens_at_once:
            batches.append([])
        places = [len(s.prompt_ids) + n for s in steps for n in range(len(s.action_ids))]
        batches[-1].append((ids, [place for place in places if place < len(ids)]))
    for batch in batches:
        ids, _ = padded([ids for ids, _ in batch], device)
        targets = [(row, place) for row, (_, places) in enumerate(batch) for place in places]
        row, place = torch.tensor(targets, device=device).T
        hidden = base.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
        logits = base.get_output_embeddings()(hidden[row, place - 1]).float()
        logprobs = logits.log_softmax(-1).gather(1, ids[row, place, None])
        (torch.randn_like(logprobs) * logprobs).mean().backward()


def plain(setup, episodes, times):
    """Seconds and peak memory, with a row for each episode as in verl."""
    reuse_freed_memory()
    model, device, dtype, _ = setup
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    network = get_peft_model(base, lora())
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], fused=True)

    def seconds(work, rows, *options):
        started = now()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            work(network, rows, device, *options)
        optimizer.step()  # without gradients, as after sampling, it does nothing
        optimizer.zero_grad()
        return times * (now() - started)

    *smaller, largest = TOKENS_AT_ONCE[device]
    shortest = min(len(steps[-1].prompt_ids) for steps in episodes)
    seconds(replay, [steps[:1] for steps in episodes[:2]])
    seconds(learn, [[Step([5] * (largest // 8 - 8), [6] * 8)]] * 8, largest)
    sampling = seconds(replay, episodes)
    name = "Transformers" + f", {len(episodes)} episodes times {times}" * (times > 1)
    return {
        f"{name}, micro-batch {size}": (sampling + seconds(learn, episodes, size), peak_gb())
        for size in [*smaller * (2 * shortest <= largest), largest]  # or each row goes alone in all
    }


def trl(setup, episodes, rows, continuous_batching):
    """`GRPOTrainer` samples for itself, from the same prompts and to the same length."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = now()

        def on_step_end(self, *args, **kwargs):
            self.seconds = now() - self.started

    def reward(completion_ids, **_):
        assert {len(ids) for ids in completion_ids} == {length}
        return [random.random() for _ in completion_ids]

    reuse_freed_memory()
    model, device, dtype, group_size = setup
    clock, tokenizer = Clock(), AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = [tokenizer.decode(steps[0].prompt_ids) for steps in episodes[::group_size]]
    length = len(episodes[0][0].action_ids)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=device == "cpu",
            bf16=dtype == torch.bfloat16,
            model_init_kwargs={"dtype": dtype, "use_kernels": False},
            num_generations=group_size,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=len(episodes) // rows,
            gradient_checkpointing=False,
            use_transformers_continuous_batching=continuous_batching,
            transformers_continuous_batching_config={"max_memory_percent": 0.15},
            max_completion_length=length,
            generation_kwargs={"eos_token_id": -1}
            if continuous_batching
            else {"min_new_tokens": length},
            beta=0.0,
            max_steps=2,
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
        )
        GRPOTrainer(
            model,
            reward,
            config,
            train_dataset=Dataset.from_dict({"prompt": ["Hi."] * len(prompts) + prompts}),
            processing_class=tokenizer,
            peft_config=lora(),
            callbacks=[clock],
        ).train()
    name = f"TRL, micro-batch {rows}" + ", continuous batching" * continuous_batching
    return {name: (clock.seconds, peak_gb())}
