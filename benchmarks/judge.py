"""A local judge scores 32 texts, against plain Transformers with a pass for each question."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
from common import MODEL, in_fresh_process, machine, now, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from apprentice.helper_models import HelperModel
from apprentice.rewards import Judge

TASK = "Write a short note to a customer whose parcel is late."
RUBRIC = ["It apologises.", "It names a new date.", "It is polite.", "It offers help."]
WORDS = "we are sorry your parcel is late it will arrive on Monday please call us if so".split()


class Plain(HelperModel):
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def say(self, messages):
        raise TypeError("a judge only chooses")

    @torch.inference_mode()
    def choose(self, messages, options, count):
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        logits = self.network(prompt["input_ids"], logits_to_keep=1).logits[0, -1]
        return sorted(options, key=lambda option: -logits[self.tokenizer.encode(option)[0]])[:count]


def seconds(is_plain, words, rules, callers):
    judge, draw = Judge(Plain() if is_plain else MODEL, RUBRIC[:rules]), random.Random(0)
    judge.score("A warm-up.", "Hello.")
    texts = [" ".join(draw.choices(WORDS, k=words)) for _ in range(32)]
    started = now()
    with ThreadPoolExecutor(callers) as pool:
        scores = list(pool.map(lambda text: judge.score(TASK, text), texts))
    return now() - started, scores


if __name__ == "__main__":
    rows = []
    for words, rules in ((20, 4), (120, 4), (20, 1)):
        plain, expected = in_fresh_process(seconds, True, words, rules, 1)
        row = {"Words": words, "Rubric": rules, "Transformers, s": f"{plain:.1f}"}
        for callers in (32, 1):
            ours, scores = in_fresh_process(seconds, False, words, rules, callers)
            assert scores == expected
            row[f"{callers} at once"] = f"{ours:.1f} s, {plain / ours:.1f} times"
        rows.append(row)
    print(machine())
    print_table(rows)
