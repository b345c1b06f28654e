"""How long the viewer takes to answer on 100,000 episodes: a run's own, repeated."""

import argparse
import json
import shutil
import tempfile
import time
from itertools import cycle
from pathlib import Path
from urllib.request import urlopen

from apprentice import Run
from apprentice.server.hosting import Server
from apprentice.viewer.routes import viewer


def enlarged(run, folder):
    large, count = Run(Path(folder)), 0
    shutil.copy(run.info_file, large.info_file)
    large.episodes_file(1).parent.mkdir()
    with large.metrics_file.open("w") as metrics:
        for update, row in enumerate(cycle(run.metrics), 1):
            shutil.copy(run.episodes_file(row["update"]), large.episodes_file(update))
            metrics.write(json.dumps(row | {"update": update}) + "\n")
            if (count := count + row["episodes"]) >= 100_000:
                return large


def time_requests(name, run):
    server = Server()
    server.start(viewer([run]))

    def get(path):
        return json.load(urlopen(f"{server.url}/api/runs{path}"))

    episodes = f"/{get('')['runs'][0]['key']}/episodes"

    def search_in_vain():
        rest = ""
        while rest is not None:
            rest = get(f"{episodes}?text=absent+words&start={','.join(map(str, rest))}")["rest"]

    get(f"{episodes}/1/0")  # it loads the tokenizer
    for request, work in {
        "curves": lambda: get(""),
        "a page of episodes": lambda: get(episodes),
        "a group": lambda: get(f"{episodes}/1/0"),
        "a search of all text": search_in_vain,
    }.items():
        started = time.perf_counter()
        work()
        print(f"{name}, {request}: {time.perf_counter() - started:.3f} s")
    server.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run folder.")
    given = Run.open(parser.parse_args().run)
    time_requests("As it is", given)
    with tempfile.TemporaryDirectory() as folder:
        time_requests("100,000 episodes", enlarged(given, folder))
