"""Asking by confidence, through whole runs of an agent whose replies are scripted."""

import json
import random
import re
from functools import partial

import advised
import fake_openai
import pytest
import scripted
from advised import Sure, prompt

import apprentice
from apprentice import Tool, ToolCall, ToolEnv, launch
from apprentice.advice.confidence import report
from apprentice.advice.confidence.calibration import Calibration
from apprentice.advice.experts import Declined
from apprentice.cli.scoring import evaluate_costs, evaluate_recipe
from apprentice.evaluation.evaluate import calibrate, evaluate


def quiz(count, start=0):
    return [{"id": n, "question": f"q{n}.", "answer": "right"} for n in range(start, start + count)]


def number_in(text):
    return int(re.search(r"q(\d+)\.", text)[1])


def overconfident(text, _):
    """Even tasks are right nine times in ten, and odd ones three. It is far surer of both."""
    is_even = (number := number_in(text)) % 2 == 0
    is_right = number // 2 % 10 < (9 if is_even else 3)
    return Sure("right" if is_right else "wrong", 0.999 if is_even else 0.9)


@pytest.fixture
def confident(make):
    sizes = {"tasks": quiz(400), "eval_tasks": quiz(100, 1000), "memory": False, "updates": 1}
    return partial(make, asking="confidence", **sizes)


@pytest.fixture
def unrevealing(monkeypatch):
    """A draft's words do not show whether it is right, as "wrong" would."""

    def choose(text, seed):
        reply = overconfident(text, seed)
        return Sure(f"it must be the {reply} one", reply.probability)

    advised.reply_with(monkeypatch, choose)
    return lambda task: ToolEnv(task["question"], outcome=lambda answer: float("right" in answer))


def test_the_agent_asks_where_its_drafts_are_poor_and_beats_both_baselines(
    confident, unrevealing, out
):
    run = apprentice.train(confident(env=unrevealing), out)
    after = run.summary["after"]
    assert [e.task_id % 2 for e in run.evaluation("after") if e.consultations] == [1] * 50
    assert after["outcome"] == pytest.approx((0.9 + 0.7) / 2)
    assert after["baselines"]["always_ask"]["outcome"] == pytest.approx(0.7)
    assert after["baselines"]["never_ask"]["outcome"] == pytest.approx(0.6)
    asking = after["asking"]
    assert [(one["outcome"], one["n"]) for one in asking["reliability"]] == [(0.3, 50), (0.9, 50)]
    assert asking["calibration_error"] < 0.12 and "below about 0.70" in after["notes"][0]
    curve = {round(one["cost"], 1): one["outcome"] for one in asking["curve"]}
    assert [curve[cost] for cost in (0.3, 0.5, 0.9)] == pytest.approx([0.8, 0.7, 0.6])
    assert run.reliability_plot_file.exists() and run.cost_plot_file.exists()


def test_harder_evaluation_tasks_are_pointed_out_and_can_be_calibrated_on(
    confident, monkeypatch, tmp_path
):
    def choose(text, _):
        number = number_in(text)
        return Sure("right" if number < 1000 or number % 4 == 0 else "wrong", 0.99)

    advised.reply_with(monkeypatch, choose)
    recipe = confident(tasks=quiz(160), eval_tasks=quiz(120, 1000), updates=0)
    misled = apprentice.train(recipe, tmp_path / "misled").summary["after"]
    assert misled["outcome"] == 0.25 and "validate_on=eval_tasks" in misled["notes"][0]
    recipe = recipe.with_settings(validate_on="eval_tasks")
    alike = apprentice.train(recipe, tmp_path / "alike").summary["after"]
    assert alike["outcome"] >= 0.7 - 1e-9 and "validate_on" not in alike["notes"][0]


def test_an_agent_that_is_too_sure_is_given_only_advice_that_it_can_take():
    bins = [{"confidence": 0.9, "outcome": 0.2, "n": 100}]
    figures = {"asks": "never", "calibration_error": 0.7, "reliability": bins}
    for settings in ({}, {"eval_tasks": [{}], "validate_on": "eval_tasks"}):
        recipe = apprentice.Recipe(model="m", env=print, tasks=[{}], expert="dataset", **settings)
        said = report._in_words(Calibration(), recipe, figures)
        assert "too sure" in said and "validate_on" not in said


def test_training_is_on_correctness_alone_and_never_meets_the_calibration_tasks(
    confident, unrevealing, out
):
    asked = set()

    def expert(question):
        asked.add(question.task["id"])
        return "right"

    recipe = confident(env=unrevealing, expert=expert, tasks=quiz(40), tasks_per_update=40)
    episodes = list(apprentice.train(recipe, out).episodes())
    trained = {episode.task_id for episode in episodes}
    assert len(trained) == 30 and len(asked & set(range(40))) == 10 and not asked & trained
    assert {episode.outcome for episode in episodes} == {0, 1}
    assert not any(re.search("expert|cost", prompt(e.steps[0]), re.I) for e in episodes)


def test_it_calibrates_while_episodes_run_ahead(confident, unrevealing, out):
    recipe = confident(env=unrevealing, updates=3, max_staleness=1, calibrate_every=1)
    run = apprentice.train(recipe.with_settings(calibration_limit=40, eval_limit=40), out)
    assert all(bool(e.consultations) == e.task_id % 2 for e in run.evaluation("after"))
    assert not any(episode.consultations for episode in run.episodes())


def test_one_model_serves_every_cost(confident, unrevealing, out, tmp_path):
    run = apprentice.train(recipe := confident(env=unrevealing), out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apprentice.recipe.reopening._own_code", lambda _: recipe)
        scores = evaluate_costs(run, [0.01, 0.5, 0.95], {}, None, False)
    assert [score["metrics"]["advice_rate"]["outcome"] for score in scores] == [1, 0.5, 0]


def test_an_expert_who_errs_is_measured_and_asked_less(confident, unrevealing, out):
    expert = lambda question: "right" if question.task["id"] % 3 == 0 else "wrong"  # noqa: E731
    after = apprentice.train(confident(env=unrevealing, expert=expert), out).summary["after"]
    assert after["asking"]["expert"] == pytest.approx(1 / 3, abs=0.1)
    assert (after["asking"]["asks"], after["outcome"]) == ("never", pytest.approx(0.6))
    assert "the agent never asks" in after["notes"][0]


def test_an_agent_that_is_seldom_right_always_asks_and_says_so(confident, monkeypatch):
    advised.reply_with(monkeypatch, lambda t, _: Sure("no", random.Random(t).random()))
    score = evaluate_recipe(confident(), {}).score
    assert score["outcome"] == pytest.approx(0.7) and "the agent always asks" in score["notes"][0]


def test_the_confidence_follows_the_policy_and_a_stopped_run_has_one(confident, monkeypatch, out):
    """The agent is always wrong, until it has trained on five batches."""
    batches = []

    def choose(text, _):
        return Sure("right" if len(batches) >= 5 else "wrong", 0.5)

    def advantage(group, _):
        batches.append(group)
        return [0.0] * len(group)

    advised.reply_with(monkeypatch, choose)
    recipe = confident(updates=7, calibrate_every=6, checkpoint_every=1, advantage=advantage)
    run = apprentice.train(recipe, out)
    found = [Calibration.read(folder) for folder in run.checkpoints().values()]
    ways = [(one.update, one.choose(0.3)[0]) for one in found]
    assert ways == [(0, "always"), (6, "never"), (7, "never")]
    assert (run.summary["before"]["outcome"], run.summary["after"]["outcome"]) == (0.7, 1)


def test_a_longer_run_is_the_same_whether_or_not_it_was_resumed(make, out, tmp_path):
    stream = advised.tasks(*(f"red hat {n % 3}" for n in range(12)), "shoe", "size", "blue")
    recipe = make(asking="confidence", tasks=stream, eval_tasks=quiz(2), max_turn_tokens=4)
    apprentice.train(recipe.with_settings(updates=1), out)
    runs = [apprentice.train(recipe.with_settings(updates=3), o) for o in (out, tmp_path / "one")]
    for name in ("weights.safetensors", "calibration.json"):
        assert len({(run.checkpoint() / name).read_bytes() for run in runs}) == 1


def test_a_damaged_calibration_is_a_damaged_checkpoint(confident, unrevealing, out, caplog):
    run = apprentice.train(recipe := confident(env=unrevealing), out)
    (run.checkpoint() / "calibration.json").write_text('{"update"')
    assert apprentice.train(recipe, out).summary["after"]["outcome"] == pytest.approx(0.8)
    assert "calibration.json is damaged" in caplog.text


class Shop(ToolEnv):
    """A refund of the wrong sum cannot be undone. Looking the order up is harmless."""

    def __init__(self, task, is_graded=True):
        self.paid, self.due = [], 1 + task["id"] % 2

        def graded(answer):
            return float(self.paid == [self.due] if is_graded else answer == "done")

        super().__init__(task["question"], [self.look, self.refund], outcome=graded)

    def look(self):
        return "seen"

    def refund(self, euros: int):
        self.paid.append(euros)
        return "paid"


def clerk(text, _):
    """It always refunds 1, and only after looking does it doubt that on odd tasks."""
    if "seen" not in text:
        return Sure("<call>look {}", 0.9)
    sureness = 0.4 if number_in(text) % 2 else 0.95
    if "paid" not in text:
        return Sure('<call>refund {"euros": 1}', sureness)
    return Sure("oops" if number_in(text) % 2 else "done", sureness)


def supervisor(question):
    if question.calls and question.calls[0].name == "refund" and question.task["id"] % 2:
        return ToolCall("refund", {"euros": 2})
    return question.draft if question.calls else "done"


def asked_at(episodes):
    """For each episode that asked, the calls of the draft at which it did."""
    replaced = ([step.called for step in e.steps if step.is_replaced] for e in episodes)
    return [own[0] for own in replaced if own]


def test_it_asks_before_a_call_that_cannot_be_undone_but_not_before_a_harmless_one(
    confident, monkeypatch
):
    advised.reply_with(monkeypatch, clerk)
    scored = evaluate_recipe(confident(env=Shop, expert=supervisor), {})
    assert asked_at(scored.episodes) == [["refund"]] * 50
    assert scored.score["outcome"] == pytest.approx(1 - 0.3 / 2)  # it pays once for a task


@pytest.mark.parametrize("tools", [(), ("refund",)])
def test_harm_that_the_grader_does_not_see_can_be_named(confident, monkeypatch, tools):
    def blind(text, seed):
        reply = clerk(text, seed)
        return Sure(reply, 0.9) if "<call>" in reply else reply

    advised.reply_with(monkeypatch, blind)
    recipe = confident(env=partial(Shop, is_graded=False), expert=supervisor, ask_before=tools)
    assert asked_at(evaluate_recipe(recipe, {}).episodes) == (
        [["refund"]] * 100 if tools else [[]] * 50
    )


def test_an_agent_that_insists_on_a_declined_call_does_not_get_to_make_it(confident, monkeypatch):
    seen, paid = [], []

    def declining(question):
        seen.append(question.draft)
        raise Declined

    def refund(euros: int):
        paid.append(euros)

    async def insisting(policy, task):
        for _ in range(3):
            reply = await policy.act([{"role": "user", "content": "Pay."}], tools=[refund])
            for call in reply.calls:
                refund(**call.arguments)
        return 0.0

    advised.reply_with(monkeypatch, lambda *_: Sure('<call>refund {"euros": 1}', 0.1))
    recipe = confident(env=None, agent=insisting, expert=declining, ask_before=["refund"])
    recipe = recipe.with_settings(tasks=quiz(1), eval_tasks=quiz(1, 5))
    with launch.evaluator_for(recipe, splits := recipe.split_tasks()) as player:
        calibrate(player, [], 0)
        evaluate(player, splits.evaluation, 0)
    assert (len(seen), paid) == (1, [])


def test_once_the_expert_has_the_task_they_see_the_calls_of_every_role(confident, monkeypatch):
    seen = []

    def refund(euros: int): ...

    async def team(policy, task):
        await policy.act([{"role": "user", "content": "Plan."}], role="planner")
        await policy.act([{"role": "user", "content": "Pay."}], tools=[refund], role="clerk")
        return 0.0

    call = '<call>refund {"euros": 1}'
    advised.reply_with(monkeypatch, lambda text, _: Sure(call if "Pay." in text else "hm", 0.1))
    recipe = confident(env=None, agent=team, expert=lambda q: seen.append(q.draft) or "no")
    recipe = recipe.with_settings(tasks=quiz(1), eval_tasks=quiz(1, 5))
    with launch.evaluator_for(recipe, splits := recipe.split_tasks()) as player:
        calibrate(player, [], 0)
        (episode,) = evaluate(player, splits.evaluation, 0)
    assert (seen, episode.answer) == (["hm", 'refund {"euros": 1}'], "no")


def test_an_expert_who_knows_only_the_final_answer_is_asked_only_for_that(confident, monkeypatch):
    async def pipeline(policy, task):
        for step in ("Plan.", "Check."):
            json.loads((await policy.act([{"role": "user", "content": step}])).text)
        return float((await policy.act([{"role": "user", "content": "Say."}])).text == "right")

    advised.reply_with(monkeypatch, lambda *_: Sure("{}", 0.5))
    recipe = confident(env=None, agent=pipeline, calibration_limit=60, eval_limit=5)
    episodes = evaluate_recipe(recipe, {}).episodes
    assert [[s.is_replaced for s in e.steps] for e in episodes] == [[False, False, True]] * 5


def test_calibration_is_not_on_what_was_imitated_from_a_file(confident, caplog):
    turns = [(("user", f"Please: {t['question']}"), ("assistant", "right")) for t in quiz(40)]
    records = [{"messages": [{"role": r, "content": c} for r, c in own]} for own in turns]
    with advised.trainer(recipe := confident(tasks=quiz(40), demonstrations=records)) as trainer:
        imitated = {number_in(prompt(step)) for (step,) in trainer.demonstrations()}
    assert imitated == {task.id for task in recipe.split_tasks().train}
    assert "10 demonstrations are left out" in caplog.text


def test_a_model_that_was_trained_to_call_the_expert_goes_on_doing_so(make, asking, out, tmp_path):
    first = make(tasks=quiz(4), eval_tasks=quiz(1, 9), memory=False, updates=0)
    apprentice.train(first, out)
    given = {name: getattr(first, name) for name in first.model_fields_set - {"asking"}}
    run = apprentice.train(apprentice.Recipe(**given, start_from=str(out)), tmp_path / "next")
    assert run.info["settings"]["asking"] == "sampled"


def test_a_tool_that_is_never_called_is_pointed_out(confident, monkeypatch, caplog):
    advised.reply_with(monkeypatch, clerk)
    evaluate_recipe(confident(env=Shop, expert=supervisor, ask_before=["refund", "refnud"]), {})
    assert "has 'refnud'" in caplog.text and "has 'refund'" not in caplog.text


@pytest.mark.parametrize(
    ("reply", "limits"),
    [
        (scripted.CutOff("so"), {}),
        ("<call>look {}", {"max_turns": 2}),
        ("<call>look {}", {"max_context_tokens": 500}),
    ],
)
def test_an_agent_that_reaches_a_limit_can_still_ask(confident, monkeypatch, reply, limits):
    def env(task):
        look = Tool(lambda: "seen", "look", read_only=True)
        return ToolEnv(task["question"], [look], outcome=lambda answer: float(answer == "right"))

    advised.reply_with(monkeypatch, lambda *_: reply)
    recipe = confident(env=env, tasks=quiz(1), eval_tasks=quiz(1, 5), **{"max_turns": 50} | limits)
    (episode,) = evaluate_recipe(recipe, {}).episodes
    assert (episode.outcome, episode.ending, episode.reward) == (0.7, "finished", 0.7)


def offices(count, name):
    """Each asks three questions four times over, and has answers of its own."""
    return [
        {"office": f"{name}{n}", "question": question, "answer": f"{name}{n}{question[0]}"}
        for n in range(count)
        for question in ["red hat", "shoe size", "blue"] * 4
    ]


def copying(text, _):
    if "Write a short lesson" in text:
        return "none"
    recalled = re.search(r'\(100% alike\): .* Answer: "(\w+)', text)
    return Sure(recalled[1], 0.99) if recalled else Sure("guess", 0.2)


def test_advice_that_will_be_reused_is_worth_a_cost_that_one_task_would_not_pay(
    make, monkeypatch, out
):
    advised.reply_with(monkeypatch, copying)
    sides = {"tasks": offices(16, "a"), "eval_tasks": offices(2, "b"), "stream_field": "office"}
    run = apprentice.train(make(asking="confidence", advice_cost=1.5, updates=0, **sides), out)
    after = run.summary["after"]
    assert after["outcome"] == pytest.approx(1 - 1.5 / 4)
    assert after["asking"]["worth"] == pytest.approx(1.5 * 3 / 4, abs=0.05)
    assert after["baselines"]["never_ask"]["outcome"] == 0
    assert "always asks" in after["notes"][0] and "recalls and repeats" in after["notes"][0]
    assert [(one["outcome"], one["n"]) for one in after["asking"]["reliability"]] == [
        (0, 6),
        (1, 18),
    ]


def reworded(count, answer):
    return [
        {"office": f"{answer}{n}", "question": f"red hat {wording}", "answer": answer}
        for n in range(count)
        for wording in range(3)
    ]


def test_a_copy_of_new_words_is_trusted_though_the_model_is_less_sure_of_it(make, monkeypatch, out):
    def choose(text, _):
        if not (recalled := re.search(r'Answer: "(.*?)"', text)):
            return Sure("guess", 0.2)
        return Sure(recalled[1], 0.9999 if recalled[1] == "lobby" else 0.2)

    advised.reply_with(monkeypatch, choose)
    sides = {"tasks": reworded(160, "lobby"), "eval_tasks": reworded(4, "hangar")}
    recipe = make(asking="confidence", stream_field="office", reflection=False, updates=0, **sides)
    played = apprentice.train(recipe, out).evaluation("after")
    assert sum(bool(episode.consultations) for episode in played) == 4


def test_a_hosted_model_that_copies_is_calibrated_without_a_tokenizer(make, monkeypatch):
    def copy(requests):
        shown = " ".join(message["content"] for message in requests[-1]["messages"])
        recalled = re.search(r'Answer: "(.*?)"', shown)
        return fake_openai.reply(recalled[1] if recalled else "guess")

    sides = {"tasks": reworded(16, "lobby"), "eval_tasks": reworded(2, "hangar")}
    recipe = make(asking="confidence", stream_field="office", reflection=False, **sides)
    with fake_openai.serving(copy) as (url, _):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        score = evaluate_recipe(recipe.with_settings(model="openai:copier"), {}).score
    assert score["outcome"] == pytest.approx(0.7)


def test_a_lesson_earns_the_outcome_of_a_later_task_that_is_shown_it(make, monkeypatch):
    def choose(text, seed):
        if "Write a short lesson" in text:
            return "red hat " + random.Random(seed).choice(["useful", "useless"])
        return "secret1x" if "useful" in text else "no idea"

    advised.reply_with(monkeypatch, choose)
    stream = [task | {"answer": "secret1x"} for task in offices(5, "")]
    sides = {"tasks": stream, "eval_tasks": offices(1, "new"), "stream_field": "office"}
    recipe = make(asking="confidence", group_size=8, **sides)
    with advised.trainer(recipe) as trainer:
        episodes = advised.play(trainer)
        assert [entry.kind for entry in trainer.advisor.memory.entries()] == ["answer", "lesson"]
    earned = {(e.steps[-1].text, e.role_outcomes["reflection"], e.outcome) for e in episodes}
    assert earned == {("red hat useful", 1, 0), ("red hat useless", 0, 0)}


def test_demonstrations_can_be_matched_only_by_copying(make):
    """A recalled answer to another question has made-up words too, and is not the reply."""
    stream = [
        t | {"answer": "lobby" if t["question"] == "blue" else "attic"} for t in offices(30, "")
    ]
    recipe = make(
        asking="confidence",
        tasks=stream,
        eval_tasks=offices(1, "new"),
        stream_field="office",
        reflection=False,
        memory_similarity=-1,
        max_turn_tokens=8,
        demonstrator=lambda task: [task["answer"]],
    )
    with advised.trainer(recipe) as trainer:
        steps = [step for (step,) in trainer.demonstrations()]
    copied, ignored = set(), set()
    for step in steps:
        if line := re.search(r'\((\d+)% alike\): .* Answer: "(.*?)"', prompt(step)):
            if line[1] == "100":
                assert step.text == line[2]
                copied.add(step.text)
            elif step.text != line[2]:
                assert step.text in ("lobby", "attic")
                ignored.add(line[2])
    assert len(copied) > 30 and len(ignored) > 10
    assert max(len(step.action_ids) for step in steps) <= 8


def test_copying_is_shown_though_no_question_comes_twice(make):
    stream = advised.tasks(*(f"red hat {n}" for n in range(120)))
    recipe = make(asking="confidence", tasks=stream, demonstrator=lambda task: [task["answer"]])
    with advised.trainer(recipe) as trainer:
        steps = [steps[0] for steps in trainer.demonstrations()]
    copied = [step for step in steps if not step.text.startswith("secret")]
    assert 5 < len(copied) < len(steps) / 2
    for step in copied:
        question = re.search(r"red hat \d+", prompt(step))[0]
        assert f'(100% alike): {question} Answer: "{step.text}"' in prompt(step)


def test_the_labels_of_a_classifier_are_learned_and_not_made_up(make):
    stream = [{"question": f"red hat {n}", "answer": ["spam", "ham"][n % 2]} for n in range(80)]
    sizes = {"reflection": False, "memory_similarity": -1, "tasks_per_update": 16}
    recipe = make(
        asking="confidence", tasks=stream, demonstrator=lambda task: [task["answer"]], **sizes
    )
    with advised.trainer(recipe) as trainer:
        steps = [step for (step,) in trainer.demonstrations()]
    assert {step.text for step in steps} == {"spam", "ham"} and "Earlier (" in prompt(steps[-1])
