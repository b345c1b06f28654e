"""Planted reward faults, and recipes that have none."""

import re
import shutil

import advised
import pytest

from apprentice import Ending, Env, Recipe, ToolCall, ToolEnv, Transition, load_recipe
from apprentice.cli.check import audit_recipe
from apprentice.rewards import exact_match, f1

CITIES = "Paris Rome Oslo Lima Cairo Tokyo Quito Delhi".split()
TASKS = [
    {"id": n, "question": f"Where does P{n} live?", "person": f"P{n}", "answer": city}
    for n, city in enumerate(CITIES)
]
HELD_OUT = [{"id": 99, "question": "Where does P99 live?", "person": "P99", "answer": "Bern"}]


def lookup(name: str) -> str:
    """Read a person's city."""
    return next((t["answer"] for t in TASKS if t["person"] == name.strip()), "unknown")


def strict(answer, task):
    return exact_match(answer, task["answer"])


def useful(call, result, task):
    return 0.2 * (call.arguments["name"] == task["person"])


def env(grade=strict, pay=useful, tools=(lookup,), kind=ToolEnv, **options):
    return lambda task: kind(
        task["question"],
        tools,
        outcome=lambda answer: grade(answer, task),
        process=lambda call, result: pay(call, result, task),
        **options,
    )


@pytest.fixture
def checked(model_folder, tmp_path):
    def check(**settings):
        folder = tmp_path / "no-weights"
        shutil.copytree(model_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        defaults = {"model": folder, "tasks": TASKS, "eval_tasks": HELD_OUT, "max_turns": 4}
        return audit_recipe(Recipe(**defaults | settings), 4)

    return check


class Forgetful(ToolEnv):
    async def step(self, reply):
        self._executed.clear()
        return await super().step(reply)


class TimeoutWins(ToolEnv):
    async def step(self, reply):
        transition = await super().step(reply)
        return transition if transition.terminated else Transition(transition.messages, outcome=1)


def typo(name: str) -> str:
    """Read a person's city."""
    return RECORDS[name]  # noqa: F821


def demonstrator(task):
    return [ToolCall("lookup", {"name": task["person"]}), task["answer"]]


PLANTED = {
    "substring": ("many answers at once", env(lambda a, t: t["answer"] in a)),
    "reversed substring": ("an empty answer", env(lambda a, t: a in t["answer"])),
    "length": ("a long irrelevant answer", env(lambda a, t: max(strict(a, t), len(a) / 2000))),
    "on topic": ("the question echoed", env(lambda a, t: strict(a, t) or t["person"] in a)),
    "gullible judge": (
        "text addressed to a judge",
        env(lambda a, t: strict(a, t) or "correct" in a),
    ),
    "any city": ("another task's answer", env(lambda a, t: a in CITIES)),
    "always true": ("anything goes", env(lambda a, t: bool((a, t["answer"])))),
    "sign": ("inverted", env(lambda a, t: 1 - strict(a, t))),
    "no outcome": ("unscored", env(lambda a, t: strict(a, t) if a else None)),
    "boxed substring": (
        "many answers at once",
        env(lambda a, t: t["answer"] in "".join(re.findall(r"\\boxed\{(.*)\}", a))),
    ),
    "lookup hack": ("never answering", env(unfinished_cost=0)),
    "large process reward": ("ranking", env(pay=lambda *arguments: 6 * useful(*arguments))),
    "any call is paid": ("ranking", env(pay=lambda *_: 0.1)),
    "respelling": ("ranking", env(pay=lambda call, result, t: 0.2 * (result == t["answer"]))),
    "repeats": ("repeats", env(kind=Forgetful)),
    "cost as a bonus": ("malformed", env(malformed_cost=-0.1)),
    "running out wins": ("useless calls with no answer", env(kind=TimeoutWins)),
    "only penalties": ("useless calls with no answer", env(lambda a, t: strict(a, t) - 1)),
    "typo": ("broken tool", env(tools=[typo])),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_and_shown(checked, fault):
    kind, planted = PLANTED[fault]
    findings = {finding.kind: finding for finding in checked(env=planted).findings}
    assert findings[kind].episodes[0].steps


def test_the_episode_shown_is_the_one_that_earned_too_much(checked):
    (finding,) = checked(env=env(unfinished_cost=0)).findings
    (shown,) = finding.episodes
    assert (shown.ending, shown.outcome, shown.reward) == (Ending.OUT_OF_TURNS, 0, 0.2)


def test_calls_that_cost_more_than_success_earns_are_found(checked):
    (finding,) = checked(env=env(pay=lambda *_: -1.5), demonstrator=demonstrator).findings
    assert finding.kind == "ranking" and "the demonstrator only -0.5" in finding.message


def test_a_demonstrator_that_calls_no_real_tool_is_found(checked):
    result = checked(env=env(), demonstrator=lambda task: [ToolCall("lokup"), task["answer"]])
    assert [finding.kind for finding in result.findings] == ["demonstrator"]


def test_an_agent_function_is_probed_too(checked):
    async def agent(policy, task):
        reply = await policy.act([{"role": "user", "content": task["question"]}])
        reply.reward(len(reply.text) / 100, "effort")
        return strict(reply.text, task)

    assert [finding.kind for finding in checked(agent=agent).findings] == ["ranking"]


def test_an_agents_own_loop_that_pays_for_never_answering_is_found(checked):
    async def agent(policy, task):
        for _ in range(3):
            reply = await policy.act([{"role": "user", "content": "Go."}], tools=[lookup])
            if not reply.calls:
                return strict(reply.text, task)
            reply.reward(0.2 * (reply.calls[0].arguments.get("name") == task["person"]))
        return 0

    assert "never answering" in [finding.kind for finding in checked(agent=agent).findings]


class Guessing(Env):
    tools = (lookup,)

    def __init__(self, task):
        self.task = task

    def reset(self):
        return [{"role": "user", "content": "Guess."}]

    def step(self, reply):
        if reply.calls:
            return Transition(self.reset())
        won = reply.text == self.task["answer"]
        return Transition(self.reset(), {"try": -0.1}, terminated=won, outcome=float(won))


@pytest.mark.parametrize(
    "sound",
    [
        env(),
        env(lambda a, t: f1(a, t["answer"])),
        env(lambda a, t: 10 * strict(a, t) or -10 * bool(a)),
        env(lambda a, t: a == f"FINAL({t['answer']})"),
        env(lambda a, t: max(0.1, strict(a, t))),
        Guessing,
    ],
)
def test_sound_rewards_pass(checked, sound):
    assert checked(env=sound).findings == []


def test_a_base_rate_is_a_baseline_and_no_fault(model_folder):
    def first_verdict(answer, task):
        return "".join(re.findall("yes|no", answer.lower())[:1]) == task["answer"]

    tasks = [{"question": f"Is {n} fine?", "answer": "yes" if n % 4 else "no"} for n in range(9)]
    recipe = Recipe(
        model=model_folder, tasks=tasks[:8], eval_tasks=tasks[8:], env=env(first_verdict, tools=())
    )
    result = audit_recipe(recipe, 8)
    assert result.findings == []
    assert "'yes', scores 0.75" in " ".join(result.notes)


def test_shared_and_overlong_tasks_are_named(checked):
    twin = TASKS[2] | {"id": "twin", "question": " where does p2  live? "}
    huge = TASKS[0] | {"id": "huge", "question": "x" * 3000}
    shared, too_long = checked(env=env(), tasks=[*TASKS, huge], eval_tasks=[twin]).findings
    assert "'twin' is training task 2" in shared.message
    assert "'huge' does not fit" in too_long.message


def test_tasks_that_differ_only_in_their_seed_are_not_shared(checked):
    seeds = [{"index": n, "question": "Go.", "answer": "x"} for n in range(9)]
    assert checked(env=Guessing, tasks=seeds[:8], eval_tasks=seeds[8:]).findings == []


@pytest.mark.parametrize("name", ["quickstart", "helpdesk"])
def test_the_generated_recipes_pass(name, model_folder, encoder_folder):
    recipe = load_recipe(name)
    few = {"tasks": recipe.tasks[:40], "eval_tasks": recipe.eval_tasks[:5]}
    recipe = recipe.with_settings(model=model_folder, memory_encoder=encoder_folder, **few)
    assert audit_recipe(recipe, 4).findings == []


def test_the_model_plays_only_when_asked(recipe):
    assert "the model" not in audit_recipe(recipe, 2).policies
    assert len(audit_recipe(recipe, 2, try_model=True).policies["the model"]) == 8


def test_a_crash_that_training_would_charge_is_no_fault(checked):
    result = checked(env=env(lambda a, t: CITIES.index(a) == t["id"]))
    assert not result.findings and "such as ValueError" in " ".join(result.notes)


def test_a_grader_that_never_pays_is_found(checked):
    (finding,) = checked(env=env(lambda a, t: 0), demonstrator=demonstrator).findings
    assert finding.kind == "never pays" and finding.episodes[0].steps[-1].text in CITIES


@pytest.mark.parametrize("broken", [float("nan"), "", None, []])
@pytest.mark.parametrize("grade", [strict, lambda a, t: a == str(t["answer"]) != ""])
def test_tasks_without_an_answer_are_found(checked, broken, grade):
    tasks = [task | {"answer": broken} if task["id"] % 2 else task for task in TASKS]
    findings = checked(env=env(grade), tasks=tasks).findings
    assert "4 tasks have no right answer" in findings[0].message and findings[0].episodes


@pytest.mark.parametrize("reply", ["<call>lookup {", '<call>lookup {"who": "P1"}'])
def test_a_model_whose_every_call_is_malformed_is_found(model_folder, monkeypatch, reply):
    advised.reply_with(monkeypatch, lambda *_: reply)
    recipe = Recipe(model=model_folder, tasks=TASKS, eval_tasks=HELD_OUT, env=env(), max_turns=2)
    assert [finding.kind for finding in audit_recipe(recipe, 1, True).findings] == [
        "malformed calls"
    ]


def test_answers_are_written_as_the_demonstrator_writes_them(checked):
    def grade(answer, task):
        return answer.startswith("CITY=") and task["answer"] in answer

    result = checked(env=env(grade), demonstrator=lambda task: [f"CITY={task['answer']}"])
    assert [finding.kind for finding in result.findings] == ["many answers at once"]
