"""Every command and interface on a small and a large input, beside a floor or a peer.

A command is timed as a process, from its start to its exit. Large inputs use a tiny random model,
so that the time is what is spent outside the model. Each part yields rows: what was timed, its
input and its seconds, and then perhaps a peer and the peer's seconds.
"""

import argparse
import compileall
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median

import command_inputs as inputs
import httpx2
from common import MODEL, machine, print_table
from huggingface_hub import hf_hub_download

import apprentice
from apprentice import Recipe, Run, launch
from apprentice.evaluation.evaluate import evaluate
from apprentice.server.endpoint import over_http
from apprentice.tools import Sandbox
from apprentice.training.sources.rollouts import Rollouts

SIZES = {False: "135M model, 20 tasks", True: "100,000 tasks"}
LOADING = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = (a.from_pretrained({MODEL!r}) for a in (AutoModelForCausalLM, AutoTokenizer))
model.float().generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1)
"""


def timed(work, *arguments, times=1):
    def once():
        started = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - started

    return median(once() for _ in range(times))


def python(*arguments, times=1, typed=b""):
    line = [sys.executable, *map(str, arguments)]

    def run():
        done = subprocess.run(line, input=typed, capture_output=True)
        if done.returncode:
            sys.exit(done.stdout.decode() + done.stderr.decode())

    return timed(run, times=times)


command = partial(python, "-m", "apprentice")


@cache
def loading():
    return "Transformers loads the 135M model and samples a token", python("-c", LOADING)


@cache
def trained(is_large):
    """The run, the seconds until its first reply, and those after its last update."""
    file, run = inputs.recipe_file(is_large), Run(Path(f"run-{is_large}").resolve())
    Path("first_reply").unlink(missing_ok=True)
    started = time.time()
    ended = started + command("train", file, "--out", run.path)
    first_reply = float(Path("first_reply").read_text())
    return run, first_reply - started, ended - run.metrics_file.stat().st_mtime


@cache
def having_served(replies):
    return inputs.with_journal(trained(True)[0], replies)


@cache
def history(episodes, steps=1):
    size = f"{episodes:,} episodes" + f" of {steps} steps" * (steps > 1)
    run = trained(True)[0]
    return inputs.with_history(run, episodes) if steps == 1 else inputs.with_long_episodes(
        run, episodes, steps
    ), size


def tiny_recipe(**settings):
    tasks = [{"question": inputs.text(10)} for _ in range(17)]
    model, held_out = inputs.tiny_model(), tasks[1:]
    return Recipe(model=model, tasks=tasks[:1], eval_tasks=held_out, device="cpu", **settings)


def encoding(template, messages, tools):
    encode = partial(inputs.tokenizer().apply_chat_template, chat_template=template)
    return timed(lambda: encode(messages, tools=tools), times=3)


@contextmanager
def server(*arguments):
    """Yields a client, and the seconds that the server took to start."""
    started = time.perf_counter()
    line = [sys.executable, "-m", "apprentice", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/v1")
            seconds, hooks = time.perf_counter() - started, [httpx2.Response.raise_for_status]
            with httpx2.Client(base_url=url, timeout=60, event_hooks={"response": hooks}) as client:
                yield client, seconds
        finally:
            process.terminate()


def start_up():
    floor = python("-c", "import pydantic.main, typer", times=3)
    peer = "Python imports Pydantic and Typer", floor
    yield "import apprentice", "", python("-c", "import apprentice", times=3), *peer
    for word in ("--help", "recipes", "settings"):
        yield word, "", command(word, times=3), *peer
    yield "new", "", command("new", "mine"), *peer


def train():
    for is_large, size in SIZES.items():
        _, first_reply, ending = trained(is_large)
        yield "train, to its first reply", size, first_reply, *loading()
        yield "train, after its last update", size, ending


def check():
    reading = f"import transformers; transformers.AutoTokenizer.from_pretrained({MODEL!r})"
    peer = "Transformers loads the tokenizer", python("-c", reading)
    for is_large, size in SIZES.items():
        yield "check", size, command("check", inputs.recipe_file(is_large)), *peer
    seconds = command("check", inputs.with_many_tools(), "--sample", 3)
    yield "check --sample 3", "30 tools, 2,000 words of rules", seconds, *peer


def imitation():
    for count, turns, tools in ((200, 1, []), (10, 30, inputs.tools(15))):
        shown = [inputs.conversation(turns + 1)[:-1] for _ in range(count)]
        file = inputs.json_lines("shown.jsonl", ({"messages": m, "tools": tools} for m in shown))
        recipe = tiny_recipe(agent=print, demonstrations=file)
        with launch.trainer_for(recipe, splits := recipe.split_tasks()) as trainer:
            seconds = timed(trainer.imitation, Rollouts(trainer.player, trainer.sync, splits.train))
            once = sum(encoding(trainer.player.chat.template.source, m, tools) for m in shown)
        size = f"{count} conversations of {2 * turns} messages, {len(tools)} tools"
        yield "imitation, preparing", size, seconds, "Transformers encodes each once", once


def evaluation():
    yield "eval", SIZES[False], command("eval", trained(False)[0].path), *loading()
    runs = [(run := trained(True)[0].path), shutil.copytree(run, "other")]
    yield "eval", "2 runs of 100,000 tasks", command("eval", *runs), *loading()


def endpoint():
    async def direct(policy, task):
        for _ in range(4):
            await policy.act([*earlier, {"role": "user", "content": task["question"]}], tools=tools)
        return 0.0

    def posting(endpoint, task):
        messages = [*earlier, {"role": "user", "content": task["question"]}]
        body = {"model": endpoint.model, "messages": messages, "tools": tools}
        key = {"authorization": f"Bearer {endpoint.api_key}"}
        for _ in range(4):
            client.post(f"{endpoint.base_url}/chat/completions", json=body, headers=key)
        return 0.0

    def playing(agent):
        recipe = tiny_recipe(agent=agent, max_turn_tokens=1)
        with launch.evaluator_for(recipe, splits := recipe.split_tasks()) as player:
            return timed(evaluate, player, splits.evaluation, 0)

    with httpx2.Client(timeout=60) as client:
        for turns, tools in ((1, []), (20, inputs.tools(30))):
            earlier = inputs.conversation(turns)[:-1]
            peer = "The agent calls `policy.act`", playing(direct)
            size = f"{len(earlier) + 1} messages, {len(tools)} tools"
            yield "training endpoint, 64 requests", size, playing(over_http(posting)), *peer


def serve():
    with server("serve", trained(False)[0].path) as (_, seconds):
        yield "serve, starting", "135M model", seconds, *loading()
    run, size = having_served(20_000), "20,000 replies on record"
    yield "chat, one message", size, command("chat", run.path, typed=b"Hello\n"), *loading()
    with server("serve", run.path) as (client, seconds):
        yield "serve, starting", size, seconds, *loading()
        yield "serve, the inbox", size, timed(client.get, "/api/questions", times=5)

        def post(body):
            client.post("/v1/chat/completions", json={"model": run.path.name} | body)

        agent = {"model": f"{run.path.name}-agent"}
        for turns, count, who in ((1, 0, {}), (100, 0, {}), (1, 100, {}), (100, 0, agent)):
            body = {"messages": inputs.conversation(turns), "tools": inputs.tools(count)}
            peer = "Transformers encodes it", encoding(run.template, **body)
            seconds = timed(post, body | who | {"max_tokens": 1}, times=9)
            size = f"{2 * turns - 1} messages, {count} tools"
            yield f"serve, a token of the {'agent' if who else 'model'}", size, seconds, *peer
        body = {"messages": inputs.conversation(1), "tools": inputs.tools(1), "temperature": 1}
        for tokens in (100, 3000):
            # Each has its own seed, since the sampler guesses ahead in a reply that it has seen.
            seconds = timed(post, body | {"max_tokens": tokens, "seed": tokens, "stream": True})
            peer = timed(post, body | {"max_tokens": tokens, "seed": tokens + 1})
            yield "serve, streaming", f"{tokens:,} tokens", seconds, "Not streamed", peer


def harvest():
    for replies in (100, 20_000):
        seconds = command("harvest", having_served(replies).path, f"harvest-{replies}")
        yield "harvest", f"{replies:,} replies", seconds


def export():
    seconds = command("export", trained(False)[0].path, "exported")
    yield "export", "135M model", seconds, *loading()


def memory():
    for entries in (10, 50_000):
        file = inputs.memory_file(entries)
        yield "memory list", f"{entries:,} entries", command("memory", "list", file)
        yield "memory delete", f"{entries:,} entries", command("memory", "delete", file, 1)
    for run, size in (history(800), history(64, 100)):
        yield "memory erase", size, command("memory", "erase", run.path, "absent words")


def view():
    def search_in_vain(client, episodes):
        rest = ""
        while rest is not None:
            query = {"text": "absent words", "start": ",".join(map(str, rest))}
            rest = client.get(episodes, params=query).json()["rest"]

    for run, size in (history(800), history(100_000), history(64, 100)):
        with server("view", run.path) as (client, seconds):
            yield "view, starting", size, seconds
            episodes = f"/api/runs/{client.get('/api/runs').json()['runs'][0]['key']}/episodes"
            paths = {"curves": "/api/runs", "a page": episodes, "a group": f"{episodes}/1/0"}
            for name, path in paths.items():
                yield f"view, {name}", size, timed(client.get, path, times=3)
            yield "view, searching all text", size, timed(search_in_vain, client, episodes)


def sandbox():
    if shutil.which("bwrap"):
        peer = "Python runs it unconfined", python("-I", "-S", "-c", "print(1)", times=21)
        yield "Sandbox.run", "print(1)", timed(Sandbox().run, "print(1)", times=21), *peer


if __name__ == "__main__":
    parts = """start_up train check imitation evaluation endpoint serve harvest export memory view
        sandbox""".split()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen, rows = parser.parse_args().only, []
    compileall.compile_dir(Path(apprentice.__file__).parent, quiet=1)  # as an installer does
    hf_hub_download(MODEL, "model.safetensors")
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for what, size, seconds, *peer in (row for name in chosen for row in globals()[name]()):
            rows.append({"What": what, "Input": size, "Seconds": f"{seconds:.3f}"})
            if peer:
                rows[-1] |= {"Floor or peer": peer[0], "Ratio to it": f"{seconds / peer[1]:.2f}"}
    print(machine())
    print_table(rows)
