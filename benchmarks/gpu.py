"""The comparison of `speed.py` on a GPU, with random weights of Qwen2.5-1.5B's architecture.

It needs no download. Each workload is 8 tasks x 8 episodes of generated words, which part at their
first token. The base is in bf16. The peers sample with Transformers, not with vLLM.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from functools import partial
from itertools import count, islice, product
from string import ascii_lowercase as LETTERS

import torch
from common import in_fresh_process
from comparison import Workload, compare
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

from apprentice import Env, Recipe, Transition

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


class Scripted(Env):
    def __init__(self, turns, task):
        self.left, self.messages = turns, [{"role": "user", "content": task["prompt"]}]

    def reset(self):
        return self.messages

    def step(self, reply):
        self.left -= 1
        self.messages = [*self.messages, reply.message, {"role": "user", "content": words(128)}]
        return Transition(self.messages, terminated=not self.left, outcome=random.random())


def shaped(folder, device, prompt, reply, turns=1):
    tasks = [{"prompt": words(prompt)} for _ in range(8)]
    return Recipe(
        model=folder,
        env=partial(Scripted, turns),
        tasks=tasks,
        eval_tasks=tasks,
        algorithm="grpo",
        max_turn_tokens=reply,
        device=device,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="Only check that it runs, on the CPU.")
    parser.add_argument("--peers", nargs="*", choices=["plain", "trl"], default=["plain", "trl"])
    options = parser.parse_args()
    config, device = (TINY, "cpu") if options.tiny else (QWEN, "cuda")
    print(f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(save_model, folder, config, device)
        recipe = partial(shaped, folder, device)
        long_prompt, long_reply = ((8, False), (16, False), (16, True)), ((32, False), (32, True))
        workloads = [
            Workload("One turn, long prompt", partial(recipe, 1024, 32), trl=long_prompt),
            Workload("One turn, long reply", partial(recipe, 256, 128), trl=long_reply),
            Workload("Agent, 4 turns", partial(recipe, 256, 32, turns=4)),
        ]
        dtype = "float32" if options.tiny else "bfloat16"
        compare([replace(workload, dtype=dtype) for workload in workloads], options.peers)
