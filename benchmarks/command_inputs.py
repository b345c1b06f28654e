"""The inputs of commands.py. Each is made once, in the working folder."""

import json
import random
import shutil
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import MODEL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, logging

from apprentice import Episode, Run, Step
from apprentice.advice.memory import Entry, Memory
from apprentice.chat.messages import tool_schema
from apprentice.runs.episode_files import write_episodes
from apprentice.serving.journal import Asking, Journal, Served

WORDS = """the order was sent to a customer who asked about her refund and the price of two red
coats which our store in the north could not find before Monday""".split()

RECIPE = '''
import time
from pathlib import Path

from apprentice import Recipe, ToolEnv

def env(task):
    def lookup(name: str) -> str:
        """Read a field of the order."""
        return task["order"].get(name, "no such field")

    def outcome(answer):
        if not Path("first_reply").exists():
            Path("first_reply").write_text(str(time.time()))
        return float(answer == task["answer"])

    return ToolEnv(task["question"], tools=[lookup], outcome=outcome)

recipe = Recipe(
    model={model!r}, tasks={tasks!r}, env=env, device="cpu", eval_limit={limit}, updates=1,
    tasks_per_update=2, group_size=4, max_turn_tokens=2, max_turns=2,
)
'''
MANY_TOOLS = """
from apprentice import Recipe, Tool, ToolEnv

rules = {rules!r}
tools = [Tool(lambda **_: "Done.", name=f["name"], parameters=f["parameters"]) for f in {tools!r}]

def env(task):
    return ToolEnv(rules + task["question"], tools=tools, outcome=task["answer"].__eq__)

recipe = Recipe(model={model!r}, tasks={tasks!r}, env=env)
"""


def text(words):
    return " ".join(random.choices(WORDS, k=words))


def conversation(turns):
    """It ends with the user's message."""
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": text(40)} for role in roles[:-1]]


def tools(count):
    fields = {name: {"type": "string", "description": text(8)} for name in ("name", "date", "note")}
    parameters = {"type": "object", "properties": fields, "required": ["name"]}
    return [tool_schema(f"tool_{number}", text(20), parameters) for number in range(count)]


def json_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, model_max_length=2**16)


@cache
def tiny_model():
    """Random, with a real tokenizer. Its passes take almost no time."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer()), num_hidden_layers=1, max_position_embeddings=2**16, **shape
    )
    torch.manual_seed(0)
    logging.disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    return str(Path("tiny").resolve())


@cache
def recipe_file(is_large):
    name, count = ("large", 100_000) if is_large else ("small", 20)
    orders = ({field: text(5) for field in WORDS[:6]} for _ in range(count))
    tasks = ({"question": text(30), "answer": text(3), "order": order} for order in orders)
    file, model = json_lines(f"{name}.jsonl", tasks), tiny_model() if is_large else MODEL
    Path(f"{name}.py").write_text(
        RECIPE.format(model=model, tasks=file, limit=200 if is_large else 1)
    )
    return f"{name}.py"


def with_many_tools():
    tasks = [{"question": text(30), "answer": text(3)} for _ in range(100)]
    given = {"rules": text(2000), "tools": [tool["function"] for tool in tools(30)], "tasks": tasks}
    Path("many_tools.py").write_text(MANY_TOOLS.format(model=tiny_model(), **given))
    return "many_tools.py"


def with_history(run, episodes):
    """A copy in which the run's one update is repeated."""
    longer, (row,) = Run(Path(shutil.copytree(run.path, f"{episodes}-episodes"))), run.metrics
    updates, lines = range(1, episodes // 400 + 1), run.episodes_file(1).read_text().splitlines()
    played = [*map(json.loads, lines * 50)]
    groups = (episode | {"group": place // 4} for place, episode in enumerate(played))
    source = json_lines("update.jsonl", groups)
    for update in updates:
        shutil.copy(source, longer.episodes_file(update))
    json_lines(longer.metrics_file, (row | {"update": update} for update in updates))
    return longer


def with_long_episodes(run, count, steps):
    """A copy whose one update has long episodes, each under a prompt of 4,000 tokens."""
    longer, encode = Run(Path(shutil.copytree(run.path, f"{steps}-steps"))), tokenizer().encode
    rules, episodes = {"role": "system", "content": text(4000)}, []
    for number in range(count):
        episodes.append(episode := Episode(number, group=number // 8, messages=[rules]))
        ids = encode(rules["content"])
        for _ in range(steps):
            asked, reply = conversation(2)[:2]
            episode.messages += [asked, reply]
            prompt, action = ids + encode(asked["content"]), encode(reply["content"])
            place, ids = len(episode.messages) - 1, prompt + action
            episode.steps.append(Step(prompt, action, message=reply, place=place))
    write_episodes(longer.episodes_file(1), episodes)
    return longer


def with_journal(run, replies):
    """A copy that has served. One reply in ten is approved, and the expert answered as many."""
    served = Run(Path(shutil.copytree(run.path, f"{replies}-replies")))
    served.serving_folder.mkdir(exist_ok=True)
    with closing(Journal(served.journal_file)) as journal:
        journal._db.execute("BEGIN")
        for number in range(replies):
            task, messages = {"question": text(10)}, [*conversation(3), *conversation(2)[1:2]]
            journal.record(str(number), Served(task, messages, []))
            if number % 10 == 0:
                journal.rate(str(number), 1.0, None)
                journal.ask(str(number), Asking(task, messages, []))
        journal._db.execute("UPDATE questions SET answer = 'Yes.', explanation = '', learned = 1")
        journal._db.execute("COMMIT")
    return served


def memory_file(entries):
    memory, vector = Memory("unused"), np.ones(384, np.float32)
    for _ in range(entries):
        memory._write(Entry("answer", text(10), text(20)), vector)
    memory.save(file := Path(f"{entries}-entries.sqlite").resolve())
    return file
