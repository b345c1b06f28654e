"""What is imitated is what was demonstrated, and only if it is worth imitating."""

import csv
import json
from contextlib import closing

import pyarrow
import pyarrow.parquet
import pytest
import scripted
import tiny

from apprentice import Env, Recipe, Score, Tool, ToolCall, ToolEnv, Transition, UserError
from apprentice.chat.format import ChatFormat
from apprentice.launch import abilities_of
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.context_length import Context
from apprentice.rollouts.player import Player
from apprentice.tasks import Splits, Task
from apprentice.training.sources.demonstrations import demonstrations

THINK, IM = ("<think>", "</think>"), ("<|im_end|>", "<|im_start|>")
R1_END = "<\uff5cend▁of▁sentence\uff5c>"
QUESTION = {"role": "user", "content": "Who?"}
TASKS = [Task(n, {"id": n, "answer": f"a{n}"}) for n in range(4)]


def chat_of(family, special=IM, **options):
    return ChatFormat.of(tiny.tokenizer(tiny.real_template(family), special, THINK), **options)


def find(name: str, limit: int = 1) -> str:
    """Find a record."""
    return name


def pay(amount: float, note: str | None, limit: float = 0.5, memo: str | None = None) -> str:
    """Pay."""
    return "paid"


def graded(outcome, **options):
    return lambda task: ToolEnv("Who?", [find], outcome=lambda a: outcome(a, task), **options)


RIGHT = graded(lambda answer, task: answer == task["answer"])


def imitated(chat=scripted.CHAT, **settings):
    settings = {"env": RIGHT} | settings
    recipe = Recipe(model="unused", tasks=[{}], **settings)
    with closing(AgentLoop(recipe)) as agents:
        context = Context.of(recipe, 4000 + recipe.max_turn_tokens)
        player = Player(recipe, chat, agents, context, abilities_of(recipe))
        return demonstrations(player, Splits(TASKS, [], [], []), lambda count: TASKS[:count])


def record(content="Bond", reply=None, **fields):
    return {
        "messages": [QUESTION, {"role": "assistant", "content": content, **(reply or {})}]
    } | fields


def calling(name, tools=(find, pay), content=None, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return record(content, {"tool_calls": [call]}, tools=[Tool(tool).schema for tool in tools])


def said(examples, chat=scripted.CHAT):
    return [chat.template.decode(step.action_ids[:-1]) for steps in examples for step in steps]


@pytest.mark.parametrize(
    ("family", "special", "expected"),
    [
        ("deepseek_r1_distill", (R1_END, "<s>"), "Hm.\n</think>\n\nBond"),
        ("qwen3_5_think", IM, "Hm.\n</think>\n\nBond"),
        ("qwen3", IM, "<think>\nHm.\n</think>\n\nBond"),
        ("smollm2", IM, "<think>\nHm.\n</think>\n\nBond"),
    ],
)
def test_demonstrated_reasoning_is_trained_however_it_is_given(family, special, expected):
    chat, inline = chat_of(family, special), "<think>\nHm.\n</think>\n\nBond"
    fields = [record(reply={name: "Hm."}) for name in ("reasoning_content", "thinking")]
    examples = imitated(
        chat,
        demonstrations=[record(inline), *fields],
        demonstrator=lambda _: inline,
        env=graded(lambda answer, _: answer == "Bond"),
    )
    assert said(examples, chat) == [expected] * 7
    close = chat.template.tokenizer.convert_tokens_to_ids("</think>")
    assert all(step.action_ids.count(close) == 1 for (step,) in examples)


@pytest.mark.parametrize(
    ("chat", "given", "cause"),
    [
        (chat_of("qwen3", thinking=False), record("<think>Hm.</think>Bond"), "thinking is off"),
        (
            chat_of("llama3_1", ("<|eot_id|>", "<s>")),
            calling("pay", content="I will look.", amount=1, note="x"),
            "its text 'I will look.' would be read as ''",
        ),
        (chat_of("qwen3_5_nothink"), calling("pay", amount=1, note=7), "would be read as"),
        (scripted.CHAT, record('<call>find {"name": "x"}', tools=[Tool(find).schema]), "as a tool"),
        (scripted.CHAT, record([{"type": "image"}]), "'image'"),
        (scripted.CHAT, record("Use k0-0123456789abcdef."), "value of SEARCH_API_KEY"),
        (scripted.CHAT, record(label="billing"), "its label must be .* not 'billing'"),
        (scripted.CHAT, record(score=4), "its score must be .* from 0 to 1"),
        (scripted.CHAT, record(tools="find"), "tools are text that is not JSON"),
        (scripted.CHAT, {"prompt": "Who?"}, "lacks 'messages'"),
    ],
)
def test_a_demonstration_that_would_be_altered_is_refused(chat, given, cause, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "k0-0123456789abcdef")
    with pytest.raises(UserError, match=f"Demonstration 2 cannot be imitated: .*{cause}"):
        imitated(chat, demonstrations=[record(), given])


def saved(records, file):
    padded = pyarrow.Table.from_pylist(records)
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(padded, file)
    elif file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, padded.to_pylist())))
    else:
        with file.open("w", newline="") as opened:
            rows = [[json.dumps(value) for value in row.values()] for row in records]
            csv.writer(opened).writerows([list(records[0]), *rows])
    return file


@pytest.mark.parametrize("name", ["d.parquet", "padded.jsonl", "d.csv"])
def test_a_table_teaches_the_calls_and_shows_the_tools_that_were_demonstrated(tmp_path, name):
    def wait(days: list[int], limit: int = 3) -> None:
        """Wait."""

    def add(amount: int) -> None:
        """Add."""

    def send(amount: float, note: str | None, default: str) -> None:
        """Send."""

    records = [
        calling("wait", [wait], days=[1], limit=2),
        calling("add", [add, wait], amount=2),
        calling("send", [send], amount=0.5, note=None, default="x"),
    ]
    chat = chat_of("qwen2_5")
    examples = imitated(chat, demonstrations=saved(records, tmp_path / name))
    for given, (step,), text in zip(records, examples, said(examples, chat), strict=True):
        function = given["messages"][1]["tool_calls"][0]["function"]
        assert text == f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
        tools = chat.template.decode(step.prompt_ids).split("<tools>\n")[1].split("\n</tools>")[0]
        assert [*map(json.loads, tools.splitlines())] == given["tools"]


def test_a_null_that_was_meant_is_kept():
    (steps,) = imitated(demonstrations=[calling("pay", amount=1.0, note=None, memo=None)])
    assert said([steps]) == ['<call>pay {"amount": 1.0, "note": null, "memo": null}']
    assert '"default": null' in scripted.CHAT.template.decode(steps[0].prompt_ids)


def test_a_sharegpt_record_keeps_its_system_prompt():
    turns = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Bond"}]
    plain = record()
    plain["messages"].insert(0, {"role": "system", "content": "Be brief."})
    one, other = imitated(demonstrations=[{"System": "Be brief.", "conversations": turns}, plain])
    assert one == other


BAD = [{"weight": -1}, {"weight": "0"}, {"label": False}, {"label": "FALSE"}, {"score": 0}]
BAD += [{"Label": False}, {"Weight": -1}]


def test_records_marked_bad_are_left_out_and_counted_and_weights_are_applied(caplog):
    bad = [record("bad", **marks) for marks in BAD] + [record("bad", marks) for marks in BAD]
    good = [
        record(weight="", label=True, score=None),
        record(weight="0.25"),
        record(reply={"weight": 0.5}, score=0.2),
    ]
    examples = imitated(demonstrations=[*bad, *good, record("more")], imitation_examples=3)
    assert said(examples) == ["Bond"] * 3
    assert [set(step.advantages) for (step,) in examples] == [{1}, {0.25}, {0.1}]
    assert "14 of 17 demonstrations are left out" in caplog.text


def test_a_demonstrator_is_imitated_where_it_is_wrong_too_and_its_mean_is_printed(capsys):
    assert said(imitated(demonstrator=lambda _: "a2")) == ["a2"] * 4
    assert "mean outcome is 0.250" in capsys.readouterr().err


def ranked(task, group):
    right = [episode.steps[-1].text == task["answer"] for episode in group]
    return [value - sum(right) / len(right) for value in right]


class PaysItsSteps(Env):
    def __init__(self, task):
        self.answer = task["answer"]

    def reset(self):
        return [QUESTION]

    def step(self, reply):
        return Transition([], {"hit": float(reply.text == self.answer)}, terminated=True)


GRADERS = {
    "plain": {},
    "pays anything": {"env": graded(lambda a, task: 0.5 + (a == task["answer"]))},
    "negative": {"env": graded(lambda a, task: (a == task["answer"]) - 1)},
    "skips empty answers": {"env": graded(lambda a, task: a == task["answer"] if a else None)},
    "pays roles": {"env": graded(lambda a, task: Score(0, roles={"agent": a == task["answer"]}))},
    "pays steps": {"env": PaysItsSteps},
    "ranks a group": {"env": graded(lambda *_: None), "score_group": ranked},
    "with an expert": {"expert": "dataset", "advice_cost": 0.9},
}


@pytest.mark.parametrize("name", GRADERS)
def test_the_run_stops_only_if_no_demonstration_beats_an_empty_answer(name):
    assert len(imitated(demonstrator=lambda _: "a3", **GRADERS[name])) == 4
    with pytest.raises(UserError, match=r"None of them beats an empty answer.* 'wrong'"):
        imitated(demonstrator=lambda _: "wrong", **GRADERS[name])


def test_pay_for_calls_does_not_hide_a_demonstrator_that_is_never_right():
    env = graded(lambda answer, task: answer == task["answer"], process=lambda *_: 0.2)
    with pytest.raises(UserError, match="beats an empty answer"):
        imitated(env=env, demonstrator=lambda _: [ToolCall("find", {"name": "x"}), "wrong"])


def test_a_grader_that_gives_no_outcome_does_not_stop_imitation(capsys):
    assert len(imitated(env=graded(lambda *_: None), demonstrator=lambda _: "x")) == 4
    assert "None of the demonstrator's 4 episodes has an outcome" in capsys.readouterr().err
