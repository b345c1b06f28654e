"""A served agent that asks by its confidence."""

from concurrent.futures import ThreadPoolExecutor

import advised
import pytest
from advised import Sure
from clients import advised_reply, answer, ask, content, eventually, questions, send, served

import apprentice
from apprentice.serving.harvest import harvest

RECIPE = """
import advised
from apprentice import ToolEnv

def refund(euros: int):
    with open({ledger!r}, "a") as file:
        file.write(str(euros))
    return "paid"

recipe = advised.recipe(
    {model!r}, {encoder!r}, tasks=advised.tasks("shoe"), eval_tasks=advised.tasks("size"),
    updates=0, asking="confidence", ask_before=["refund"],
    env=lambda task: ToolEnv(task["question"], [refund], outcome=lambda answer: 0),
)
"""


def choose(prompt, _):
    """With nothing to calibrate on, its confidence is its own probability."""
    if "Write a short lesson" in prompt:
        return "red hat lesson"
    if "Earlier (" in prompt:
        return Sure("I recall " + prompt.partition('Answer: "')[2].split()[0], 0.95)
    if "money back" in prompt and "paid" not in prompt:
        return Sure('<call>refund {"euros": 7}', 0.5)
    return Sure("<b>a guess</b>", 0.6)


@pytest.fixture
def ledger(tmp_path):
    (file := tmp_path / "ledger").touch()
    return file


@pytest.fixture
def drafter(monkeypatch, train):
    advised.reply_with(monkeypatch, choose)
    return train()


@pytest.fixture
def train(tmp_path, model_folder, encoder_folder, out, ledger):
    code = RECIPE.format(model=model_folder, encoder=encoder_folder, ledger=str(ledger))
    (file := tmp_path / "drafter.py").write_text(code)
    return lambda: apprentice.train(apprentice.load_recipe(file), out)


def test_one_click_approves_the_draft_that_a_card_shows(drafter, tab):
    with served(drafter) as (url, _), ThreadPoolExecutor() as pool:
        tab.goto(url)
        caller = pool.submit(ask, url, "red hat", user="ann")
        tab.get_by_text("The agent's draft, with a confidence of 0.60").wait_for()
        assert tab.locator(".draft").inner_text() == "<b>a guess</b>"
        tab.get_by_role("button", name="Approve the draft").click()
        assert content(caller.result()) == "<b>a guess</b>"
        assert content(ask(url, "red hat", user="ann")) == "I recall <b>a"


def test_an_operator_changes_the_cost_and_the_budget_while_it_runs(drafter):
    with served(drafter, options={"expert": "recipe"}, expert=lambda _: "told") as (url, _):

        def asked_of(count):
            return [content(ask(url, "blue")) for _ in range(count)].count("told")

        assert send(terms := f"{url}/api/asking") == (200, {"cost": 0.3, "budget": None})
        assert asked_of(3) == 3
        assert send(terms, {"budget": 0.2}) == (200, {"cost": 0.3, "budget": 0.2})
        assert asked_of(20) == 4
        assert send(terms, {"cost": 0.5, "budget": None})[0] == 200 and asked_of(3) == 0
        for bad in ({"cost": -1}, {"cost": None}, {"budget": 20}, {"price": 1}, {"cost": True}):
            assert send(terms, bad)[0] == 400
        assert send(terms)[1] == {"cost": 0.5, "budget": None}


def test_sampled_asking_takes_a_cost_but_no_budget(helper, prompts):
    with served(helper) as (url, _):
        assert "asking=sampled" in send(f"{url}/api/asking", {"budget": 0.2})[1]["error"]["message"]
        send(f"{url}/api/asking", {"cost": 0.1})
        advised_reply(url, "red hat", "attic")
    assert "Asking costs 0.1." in prompts[-1]


def test_a_call_waits_for_the_expert_and_is_made_once_if_approved(drafter, ledger):
    with served(drafter) as (url, _), ThreadPoolExecutor() as pool:
        caller = pool.submit(ask, url, "money back")
        (card,) = eventually(lambda: questions(url))
        assert (card["draft"], card["acts"], ledger.read_text()) == (
            'refund {"euros": 7}',
            True,
            "",
        )
        answer(url, card, card["draft"])
        answer(url, eventually(lambda: questions(url))[0], "It is on its way.")
        assert (content(caller.result()), ledger.read_text()) == ("It is on its way.", "7")


def test_one_approval_makes_one_call_even_if_the_request_was_sent_twice(drafter, ledger):
    with served(drafter) as (url, _), ThreadPoolExecutor() as pool:
        callers = [pool.submit(ask, url, "money back", user="ann") for _ in range(2)]
        first, second = eventually(lambda: len(cards := questions(url)) == 2 and cards)
        answer(url, first, first["draft"])
        answer(url, second, "Only once.")
        answer(url, eventually(lambda: questions(url))[0], "Done.")
        assert {content(caller.result()) for caller in callers} == {"Only once.", "Done."}
    assert ledger.read_text() == "7"


def test_a_call_that_needs_approval_is_not_made_when_the_budget_is_spent(drafter, ledger):
    with served(drafter, advice_budget=0.2) as (url, _):
        assert content(ask(url, "money back")).startswith("I am sorry")
    assert ledger.read_text() == ""


def test_it_says_when_the_confidence_was_measured_with_other_settings(drafter, caplog):
    changes = [{"advice_cost": 0.1}, {"memory_similarity": 0.9}, {"calibration_limit": 7}]
    for count, settings in enumerate(changes):
        with served(drafter, **settings):
            assert caplog.text.count("calibrated with other settings") == count


@pytest.mark.parametrize(("said", "reply"), [("No.", "No."), (None, "I am sorry, but I cannot do")])
def test_a_call_that_is_not_approved_is_not_made(drafter, ledger, said, reply):
    with served(drafter) as (url, _):
        assert content(advised_reply(url, "money back", said)).startswith(reply)
    assert ledger.read_text() == ""


@pytest.mark.parametrize(("question", "learned"), [("red hat", 2), ("money back", 0)])
def test_a_late_approval_is_learned_unless_it_is_of_a_call(
    drafter, ledger, tmp_path, question, learned
):
    with served(drafter, episode_timeout=0.3) as (url, service):
        assert ask(url, question)[0] == 504
        answer(url, card := questions(url)[0], card["draft"], share=True)
        eventually(lambda: not service.journal.unlearned())
        assert len(list(service.memory.entries())) == learned and ledger.read_text() == ""
    assert harvest(drafter, tmp_path / "more", 1)["late"] == bool(learned)


def test_a_callers_temperature_does_not_change_the_confidence(train):
    run, seen = train(), []

    def expert(question):
        seen.append(question.confidence)
        return "told"

    with served(run, options={"expert": "recipe"}, expert=expert, eval_temperature=0.002) as (
        url,
        _,
    ):
        for temperature in (0, 0.002):
            ask(url, "blue", temperature=temperature, max_tokens=1)
    assert seen[1] == pytest.approx(seen[0], rel=1e-2) and seen[0] < 0.01
