"""Whether a long run and a large task file stay cheap: 1,000 updates, and 1,000,000 tasks."""

import json
import resource
import tempfile
import time
from pathlib import Path

import torch
from common import in_fresh_process, peak_gb, print_table
from gpu import TINY, save_model, words

import apprentice
from apprentice import Recipe, ToolEnv
from apprentice.checks.overlap import overlap
from apprentice.runs.writer import RunWriter


def env(task):
    return ToolEnv(task["question"], outcome=len)


def long_run(folder):
    torch.set_num_threads(1)
    save_model(folder / "model", TINY, "cpu")
    rows, prune = [], RunWriter.prune_checkpoints

    def measured(writer):
        prune(writer)
        if (update := max(saved := writer.run.checkpoints())) in (100, 250, 500, 1000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            memory = f"{pages * resource.getpagesize() / 1e6:.0f}"
            rows.append({"Update": update, "Memory, MB": memory, "Checkpoints": len(saved)})

    RunWriter.prune_checkpoints = measured
    tasks = [{"question": words(12)} for _ in range(100)]
    sizes = {"updates": 1000, "tasks_per_update": 2, "group_size": 4, "max_turn_tokens": 4}
    apprentice.train(Recipe(model=folder / "model", env=env, tasks=tasks, **sizes), folder / "run")
    return rows


def loading(folder, count):
    """All that `train` does with the tasks before it loads a model."""
    with (folder / "tasks.jsonl").open("w") as file:
        for number in range(count):
            print(
                json.dumps({"question": f"What follows {number}?", "answer": number + 1}), file=file
            )
    started = time.perf_counter()
    splits = Recipe(model="unused", env=env, tasks=folder / "tasks.jsonl").split_tasks()
    splits.fingerprints()
    overlap(splits)
    seconds = time.perf_counter() - started
    return {"Tasks": count, "Seconds": f"{seconds:.1f}", "Peak GB": f"{peak_gb():.1f}"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print_table(in_fresh_process(long_run, Path(name)))
        print_table([in_fresh_process(loading, Path(name), n) for n in (100_000, 1_000_000)])
