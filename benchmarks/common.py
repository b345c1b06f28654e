"""What the benchmarks share."""

import platform
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import torch

from apprentice.training.loop import Trainer
from apprentice.training.setup import ready_to_play
from apprentice.training.update import Updater

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_fresh_process(function, *arguments):
    """So that no side inherits another's memory, or its warm caches."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def machine():
    return f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


@contextmanager
def trainer_for(recipe):
    """The real training loop's updates, with every reply running to `max_turn_tokens`."""
    splits = recipe.split_tasks()
    with ready_to_play(recipe, splits, []) as rollouts:
        rollouts.sampler.stop_ids = ()
        trainer = Trainer(rollouts, splits)
        trainer.updater = Updater(recipe, trainer.model, trainer.batch_tokens)
        yield trainer
