"""Build and reopen a BM25 index of generated passages: 100 words each, by Zipf's law."""

import argparse
import tempfile
import time

import numpy as np
from common import in_fresh_process, peak_gb

from apprentice.tools import BM25Index, Passage


def passages(count):
    rng = np.random.default_rng(0)
    words = np.array([f"w{number:x}" for number in range(500_000)], dtype=object)
    odds = np.cumsum(1 / np.arange(1, len(words) + 1))
    for number in range(count):
        chosen = np.searchsorted(odds, rng.random(100) * odds[-1])
        yield Passage(f"Title {number % 100_000}", " ".join(words[chosen]))


def measure(count, cache):
    texts = list(passages(count))
    started = time.perf_counter()
    index = BM25Index(texts, cache)
    opened = time.perf_counter()
    for passage in texts[:20]:
        assert index.rank(passage.text[:100], 5)[0] == passage
    return opened - started, (time.perf_counter() - opened) / 20, peak_gb()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=1_000_000)
    count = parser.parse_args().passages
    print("| | Seconds | ms a query | Peak memory, GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("Built", "Reopened"):
            seconds, query, memory = in_fresh_process(measure, count, cache)
            print(f"| {name} | {seconds:.0f} | {query * 1e3:.0f} | {memory:.1f} |")
