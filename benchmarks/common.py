"""What the benchmarks share."""

import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import torch

from apprentice import launch
from apprentice.training.sources.rollouts import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_fresh_process(function, *arguments):
    """So that no side inherits another's memory, or its warm caches."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb():
    """Of the card, if one is in use, or else of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def machine():
    processor = (
        f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"
    )
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


@contextmanager
def loop_for(recipe):
    """The real loop of RL, after imitation. Without that, no reply stops before its limit."""
    splits = recipe.split_tasks()
    with launch.trainer_for(recipe, splits) as trainer:
        rollouts = Rollouts(trainer.player, trainer.sync, splits.train)
        if trainer.recipe.imitates:
            imitating = trainer.imitation(rollouts)
            for _ in range(imitating.stage.updates):
                imitating.update()
        else:
            trainer.player.backend.sampler.stop_ids = ()
        yield trainer.reinforcement(rollouts)


@contextmanager
def serving(run, *options):
    """The base URL of `apprentice serve`, in a process of its own."""
    serve = [sys.executable, "-m", "apprentice", "serve", run, "--port", "0", *options]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
