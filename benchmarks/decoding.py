"""Tokens a second while decoding 1, 8 and 64 sequences, beside llama.cpp, both in fp32.

It needs `llama-batched-bench` on the PATH (conda-forge's llama.cpp) and `pip install gguf`.
"""

import json
import random
import subprocess
import tempfile
from statistics import median

import gguf
import torch
from common import MODEL, machine, now, print_table
from transformers import AutoModelForCausalLM

from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.sampler import Sampler
from apprentice.engine.weights import loading
from apprentice.models.local import load_model
from apprentice.settings import Settings

PROMPT = REPLY = 32
ROUNDS = {1: 15, 8: 3, 64: 3}
"""For each number of sequences. A round of one is under a second, and so varies most."""


def write_gguf(file):
    """Weights alone, which is all that the benchmark reads."""
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = network.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(file, sequences, flash_attention):
    """It is fed random tokens, so unlike ours its time has no sampling in it."""
    options = f"-t {torch.get_num_threads()} -c {sequences * 256} -ctk f32 -ctv f32"
    shape = f"-npp {PROMPT} -ntg {REPLY} -npl {sequences} -fa {flash_attention}"
    command = ["llama-batched-bench", "-m", file, *f"{options} {shape}".split()]
    run = subprocess.run([*command, "--output-format", "jsonl"], capture_output=True, check=True)
    return json.loads(run.stdout.strip().splitlines()[-1])["speed_tg"]


def ours(sampler, sequences):
    """No two prompts are alike, and no tokens are guessed ahead."""
    times = []
    for seed in range(sequences):
        watch = None if seed else lambda _: times.append(now())
        params = SamplingParams(REPLY + 1, seed=seed, watch=watch)
        reply = sampler.submit(random.sample(range(5000), PROMPT), params)
    sampler.serve(until=reply)
    return sequences * REPLY / (times[-1] - times[0])


if __name__ == "__main__":
    chat = loading.load_chat(MODEL, loading.load_config(MODEL))
    sampler = Sampler(load_model(Settings(model=MODEL, device="cpu"), chat), (), 8192, 2048)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(file := f"{folder}/model.gguf")
        for count, repeats in ROUNDS.items():
            rounds = [
                (ours(sampler, count), *(llama_cpp(file, count, flash) for flash in ("on", "off")))
                for _ in range(repeats)
            ]
            own, *theirs = map(median, zip(*rounds, strict=True))
            speeds = {"Apprentice": f"{own:.1f}", "llama.cpp": f"{max(theirs):.1f}"}
            rows.append({"Sequences": count, **speeds, "Ratio": f"{own / max(theirs):.2f}"})
    print(machine())
    print_table(rows)
