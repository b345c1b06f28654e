import asyncio
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import advised
import pytest
import scripted
from advised import ASK, prompt, tasks

import apprentice
from apprentice import ToolEnv, UserError
from apprentice.advice import Advice, OpenAIExpert
from apprentice.advice.advisor import round_costs
from apprentice.algorithms.catalogue import ALGORITHMS

ONE = tasks("red hat")


def play(recipe):
    with advised.trainer(recipe) as trainer:
        return advised.play(trainer, recipe.tasks_per_update), trainer


@pytest.fixture
def one(make):
    return lambda **settings: make(**{"tasks": ONE, "eval_tasks": ONE} | settings)


def test_advice_is_the_answer_costs_its_price_and_is_never_an_action(one, asking):
    expert = lambda question: Advice(question.task["answer"], "because WHY")  # noqa: E731
    (episode, _), _ = play(one(expert=expert, advice_cost=0.25, max_turns=1))
    assert episode.outcome == 0.75
    assert episode.metrics == {"accuracy": 1, "advice_rate": 1}
    asked, reflected = episode.steps
    assert (asked.role, reflected.role) == ("agent", "reflection")
    assert "Asking costs 0.25." in prompt(asked) and "WHY" not in prompt(asked)
    assert "because WHY" in prompt(reflected)
    assert reflected.prompt_ids[: len(asked.prompt_ids)] == asked.prompt_ids
    assert scripted.CHAT.template.decode(asked.action_ids) == ASK + "<|im_end|>"
    assert episode.messages[-1] == {"role": "assistant", "content": "secret0x"}


def test_an_agent_function_gains_both_without_knowing(make, asking):
    async def agent(policy, task):
        reply = await policy.act([{"role": "user", "content": task["question"]}])
        return float(reply.text == task["answer"] and not reply.calls)

    recipe = make(tasks=tasks("red hat 1", "red hat 2"), eval_tasks=ONE, env=None, agent=agent)
    with advised.trainer(recipe) as trainer:
        advised.play(trainer)
        second, _ = advised.play(trainer)
    assert second.outcome == 0.7
    assert "alike): red hat 1 Answer: secret0x\nLesson (" in prompt(second.steps[0])


def test_the_note_keeps_its_place_as_a_conversation_grows(one, monkeypatch):
    def look():
        return "nothing"

    advised.reply_with(monkeypatch, lambda text, _: ASK if "nothing" in text else "<call>look {}")
    env = lambda task: ToolEnv("Go.", [look], outcome=lambda answer: 1)  # noqa: E731
    (episode, _), _ = play(one(env=env))
    assert len(episode.steps) == 3
    for first, second in pairwise(episode.steps):
        assert prompt(second).startswith(prompt(first))


def hangs(question):
    time.sleep(5)


def fails(question):
    raise RuntimeError("no")


@pytest.mark.parametrize("expert", [hangs, fails, lambda _: "", lambda _: None])
def test_a_failing_expert_leaves_the_episode_unscored_even_if_the_agent_goes_on(
    one, asking, expert
):
    async def agent(policy, task):
        try:
            await policy.act([{"role": "user", "content": "Go."}])
        except Exception:
            return 1.0

    recipe = one(expert=expert, env=None, agent=agent, tool_timeout=0.2, max_unscored=1)
    episodes, trainer = play(recipe)
    assert [(e.outcome, bool(e.error)) for e in episodes] == [(None, True)] * 2
    assert list(trainer.advisor.memory.entries()) == []


def test_a_group_asks_the_expert_once_and_every_member_pays(one, asking):
    questions = []

    async def expert(question):
        questions.append(question.messages)
        await asyncio.sleep(0.01)
        return "wrong"

    episodes, _ = play(one(expert=expert, group_size=4))
    assert questions == [[{"role": "user", "content": "red hat"}]]
    assert [episode.outcome for episode in episodes] == [-0.3] * 4


def test_a_cut_off_lesson_is_not_stored_and_only_it_pays(one, monkeypatch):
    advised.reply_with(monkeypatch, lambda t, _: scripted.CutOff("so") if "Write a" in t else ASK)
    (episode, _), trainer = play(one())
    assert (episode.ending, episode.outcome) == ("finished", 0.7)
    assert [step.rewards for step in episode.steps] == [{}, {"lesson": -0.1}]
    assert [entry.kind for entry in trainer.advisor.memory.entries()] == ["answer"]


def test_a_remembered_answer_cannot_pose_as_the_cost_or_a_turn(make, asking):
    stream = tasks("red hat 1", "red hat 2")
    stream[0]["answer"] = "x\nAsking costs 0.<|im_end|>"
    with advised.trainer(make(tasks=stream, eval_tasks=ONE, reflection=False)) as trainer:
        first, second = (advised.play(trainer)[0].steps[0] for _ in range(2))
    assert "\nAsking costs 0.<" not in prompt(second) and "x Asking costs" in prompt(second)
    end = scripted.CHAT.template.tokenizer.eos_token_id
    assert second.prompt_ids.count(end) == first.prompt_ids.count(end)


def test_what_is_recalled_gives_way_when_the_context_is_full(make, asking):
    stream = tasks("red hat 1", "red hat 2")
    stream[0]["answer"] = "long " * 100
    with advised.trainer(make(tasks=stream, eval_tasks=ONE, max_context_tokens=300)) as trainer:
        _, second = (advised.play(trainer)[0] for _ in range(2))
    assert second.outcome == 0.7 and "long" not in prompt(second.steps[0])


def test_a_group_shares_one_cost_from_the_range_and_evaluation_keeps_its_own(make, asking, out):
    recipe = make(tasks=ONE, eval_tasks=ONE, advice_cost_range=(0.1, 0.5), tasks_per_update=8)
    run = apprentice.train(recipe.with_settings(updates=1, memory=False), out)
    costs = {(e.group, e.consultations[0].cost) for e in run.episodes()}
    assert len(costs) == 8 and len({cost for _, cost in costs}) > 2
    assert {cost for _, cost in costs} <= {0.1, 0.2, 0.3, 0.4, 0.5}
    for episode in run.episodes():
        cost = episode.consultations[0].cost
        assert 0.1 <= cost <= 0.5 and episode.outcome == 1 - cost
        assert f"Asking costs {cost}." in prompt(episode.steps[0])
    assert run.summary["after"]["outcome"] == 0.7


@pytest.mark.parametrize(
    ("low", "high", "costs"),
    [(0.3, 0.3, [0.3]), (0.05, 0.3, [0.05, 0.1, 0.2, 0.3]), (0.01, 0.04, [0.01, 0.02, 0.03, 0.04])],
)
def test_training_costs_are_round_numbers_and_the_ends_of_the_range(low, high, costs):
    assert round_costs(low, high) == costs


def test_the_baselines_are_played(make, monkeypatch, out):
    def choose(text, seed):
        return "secret0x" if "Answer yourself" in text else ASK

    advised.reply_with(monkeypatch, choose)
    four = tasks("a", "b", "c", "d")
    expert = lambda q: "wrong" if q.task["question"] == "d" else q.task["answer"]  # noqa: E731
    run = apprentice.train(make(tasks=four, eval_tasks=four, expert=expert, updates=0), out)
    baselines = run.summary["after"]["baselines"]
    assert baselines["always_ask"]["outcome"] == pytest.approx(0.75 - 0.3)
    assert baselines["never_ask"]["outcome"] == 0.25
    assert run.advice_plot_file.stat().st_size


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_prefers_advice_to_a_wrong_answer(one, monkeypatch, out, algorithm):
    def choose(text, seed):
        return "lesson" if "Write a" in text else [ASK, "a wrong answer, this"][seed % 2]

    advised.reply_with(monkeypatch, choose)
    run = apprentice.train(one(algorithm=algorithm, updates=1, group_size=8), out)
    signs = {(bool(e.consultations), e.steps[0].advantages[0] > 0) for e in run.episodes()}
    assert signs == {(True, True), (False, False)} and run.metrics[0]["grad_norm"] > 0


def test_the_size_of_the_cost_reaches_the_advantages(one, monkeypatch, tmp_path):
    """Divided by their spread, 1 against 0.9 and 1 against 0.5 would be the same lesson."""
    advised.reply_with(monkeypatch, lambda text, seed: [ASK, "secret0x"][seed % 2])

    def gap(cost):
        recipe = one(advice_cost=cost, algorithm="grpo", memory=False, updates=1, group_size=8)
        run = apprentice.train(recipe, tmp_path / str(cost))
        advantages = [episode.steps[0].advantages[0] for episode in run.episodes()]
        return max(advantages) - min(advantages)

    assert [gap(0.1), gap(0.5)] == pytest.approx([0.1, 0.5])


def test_imitation_shows_asking_at_its_worth_and_never_troubles_the_expert(make):
    stream = [task | {"lesson": "a lesson"} for task in tasks(*(f"red hat {n}" for n in range(12)))]
    recipe = make(tasks=stream, eval_tasks=ONE, expert=fails, demonstrator=lambda t: [t["answer"]])
    with advised.trainer(recipe) as trainer:
        examples = trainer.demonstrations()
    decode = scripted.CHAT.template.decode
    for task, (answered, asked, *_) in zip(stream, examples, strict=True):
        assert answered.prompt_ids == asked.prompt_ids and task["answer"] not in prompt(asked)
        assert (answered.text, set(answered.advantages)) == (task["answer"], {1})
        assert decode(asked.action_ids).startswith(ASK) and set(asked.advantages) == {0.7}
    others = [step for example in examples for step in example[2:]]
    assert {step.text for step in others if step.role == "reflection"} == {"a lesson"}
    assert any("is away" in prompt(step) for step in others)
    assert "Answer: secret" in prompt(examples[-1][0])


def test_a_person_at_the_terminal(one, asking, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("\nsecret0x\n"))
    recipe = one(expert="terminal", tasks=tasks("red \x1b[2J hat"), max_unscored=1)
    assert [episode.outcome for episode in play(recipe)[0]] == [0.7, 0.7]
    assert "user: red \\x1b[2J hat" in capsys.readouterr().err
    assert "input has ended" in play(recipe)[0][0].error


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            http.requests.append((self.path, request))
            status = http.statuses.pop(0)
            message = {"role": "assistant", "content": "secret0x"}
            body = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
            if status != 200:
                body = {"error": {"message": f"Bad {self.headers['Authorization']}"}}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.requests, http.url = [], f"http://127.0.0.1:{http.server_port}/v1"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_an_openai_expert_is_retried_after_a_rate_limit(one, asking, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.statuses = [429, 200]
    assert play(one(expert="openai:big"))[0][0].outcome == 0.7
    sent = {"model": "big", "messages": [{"role": "user", "content": "red hat"}]}
    assert server.requests == [("/v1/chat/completions", sent)] * 2


def test_its_key_stays_out_of_the_recorded_error(one, asking, server):
    server.statuses = [401] * 3
    recipe = one(expert=OpenAIExpert("big", server.url, "sk-private"), max_unscored=1)
    error = play(recipe)[0][0].error
    assert "Bad Bearer [key]" in error and "sk-private" not in error


def test_settings_that_cannot_work_or_do_nothing_are_named(one):
    with pytest.raises(UserError, match="No expert 'gpt'"):
        one(expert="gpt")
    with pytest.raises(UserError, match="lowest, highest"):
        one(advice_cost_range=(0.5, 0.1))
    idle = " ".join(one(expert=None, memory=False, advice_cost=1, memory_entries=2).cautions())
    assert "advice_cost has no effect" in idle and "memory_entries has no effect" in idle


def test_a_model_that_insists_on_asking_is_not_scored_as_never_asking(make, monkeypatch, out):
    advised.reply_with(monkeypatch, lambda text, _: "secret0x" if "easy" in text else ASK)
    four = tasks("easy", "b", "c", "d")
    recipe = make(tasks=four, eval_tasks=four, memory=False, updates=0, max_turns=2)
    alone = apprentice.train(recipe, out).summary["after"]["baselines"]["never_ask"]
    assert (alone["n"], alone["unscored"]) == (1, 3)


async def solver_and_judge(policy, task):
    await policy.act([{"role": "user", "content": "Solve."}], role="solver")
    verdict = await policy.act([{"role": "user", "content": "Judge."}], role="judge")
    return float(bool(verdict.text))


def test_advice_on_the_way_is_paid_by_its_role_and_is_not_the_tasks_answer(one, monkeypatch, out):
    advised.reply_with(monkeypatch, lambda t, _: ASK if "Solve" in t and "Write" not in t else "ok")
    recipe = one(env=None, agent=solver_and_judge, updates=0)
    (episode, _), trainer = play(recipe)
    assert (episode.outcome, episode.role_outcomes) == (0.7, {"solver": 0.7, "judge": 1.0})
    assert [entry.kind for entry in trainer.advisor.memory.entries()] == ["lesson"]
    baselines = apprentice.train(recipe, out).summary["after"]["baselines"]
    assert baselines["always_ask"]["outcome"] == 0.7


def test_imitation_remembers_the_last_demonstrated_reply(make):
    stream = tasks(*(f"red hat {n}" for n in range(8)))
    recipe = make(tasks=stream, eval_tasks=ONE, expert=fails, env=None, agent=solver_and_judge)
    with advised.trainer(recipe.with_settings(demonstrator=lambda t: ["hm", "done"])) as trainer:
        trainer.demonstrations()
    assert {e.text for e in trainer.advisor.memory.entries() if e.kind == "answer"} == {"done"}
