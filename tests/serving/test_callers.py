"""What the expert tells one caller reaches no other, unless it is shared."""

import sys
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import advised
import pytest
from clients import (
    advised_reply,
    answer,
    ask,
    content,
    eventually,
    give_feedback,
    has_to_ask,
    left_open,
    questions,
    send,
    served,
    user,
)

from apprentice import ToolEnv
from apprentice.advice import Advice

HAT = "red hat"


def never_read(prompts, text):
    return not any(text in prompt for prompt in prompts)


def test_two_callers_with_one_question_get_a_card_and_an_answer_each(helper):
    with served(helper) as (url, _), ThreadPoolExecutor(4) as pool:
        callers = []
        for name in ("ann", "bob", None, None):
            callers.append(pool.submit(ask, url, HAT, user=name))
            eventually(lambda: len(questions(url)) == len(callers))
        cards = questions(url)
        assert [card["user"] for card in cards] == ["ann", "bob", None, None]
        for number, card in enumerate(cards):
            answer(url, card, f"street{number}")
        assert [content(c.result()) for c in callers] == [f"street{n}" for n in range(4)]
        assert content(ask(url, HAT, user="ann")) == "I recall street0"
        assert content(ask(url, HAT, user="bob")) == "I recall street1"


@pytest.mark.parametrize("settings", [{}, {"memory_scope": "shop", "share_lessons": True}])
def test_an_unshared_answer_and_its_lesson_reach_nobody_else(helper, prompts, settings):
    with served(helper, memory_entries=5, **settings) as (url, _):
        for name in ("ann", None, " ", "everyone"):
            advised_reply(url, HAT, "secret", user=name, task={"shop": "north"})
    prompts.clear()
    with served(helper, memory_entries=5, **settings) as (url, _):
        for name in ("bob", "Ann", None, " ", "user:ann", "nobody"):
            assert has_to_ask(url, HAT, user=name, task={"shop": "north"})
    assert never_read(prompts, "secret")


def test_a_shared_answer_reaches_all_but_a_caller_with_their_own(helper, prompts):
    with served(helper) as (url, _):
        advised_reply(url, HAT, "mine", user="ann")
        advised_reply(url, HAT, "attic", share=True)
        assert content(ask(url, HAT, user="bob")) == content(ask(url, HAT)) == "I recall attic"
        assert "lesson attic" in prompts[-1]
        assert content(ask(url, HAT, user="ann")) == "I recall mine"
        assert "attic" not in prompts[-1]


def test_a_private_answer_does_not_replace_a_shared_one(helper):
    with served(helper) as (url, _):
        again = [{"role": "system", "content": "Ask anew."}, *user(HAT)]
        advised_reply(url, HAT, "attic", share=True)
        advised_reply(url, "", "secret", user="ann", messages=again)
        assert content(ask(url, HAT, user="bob")) == "I recall attic"
        advised_reply(url, "", "garage", share=True, user="ann", messages=again)
        assert content(ask(url, HAT, user="ann")) == "I recall garage"


def test_a_lesson_is_not_shared_if_its_prompt_held_something_private(helper):
    history = [*user("Where?"), {"role": "assistant", "content": "secret"}, *user("blue coat")]
    with served(helper) as (url, service):
        advised_reply(url, HAT, "secret", user="ann")
        advised_reply(url, f"{HAT} anew", "attic", share=True, user="ann")
        advised_reply(url, "", "hall", share=True, messages=history)
        assert [e.text for e in service.memory.entries("everyone")] == ["attic", "hall"]


@pytest.mark.parametrize(("memory", "again"), [(True, "I recall secret"), (False, "secret")])
def test_a_late_answer_waits_for_its_own_caller(helper, memory, again):
    with served(helper, memory=memory) as (url, service):
        answer(url, left_open(url, HAT), "nameless")
        answer(url, left_open(url, HAT, user="ann"), "secret")
        eventually(lambda: not service.journal.unlearned())
        assert has_to_ask(url, HAT) and has_to_ask(url, HAT, user="bob")
        assert content(ask(url, HAT, user="ann")) == again
        answer(url, left_open(url, "blue coat", user="ann"), "hall", share=True)
        eventually(lambda: not service.journal.unlearned())
        assert "hall" in content(ask(url, "blue coat", user="bob"))


def test_only_a_true_shares(helper):
    with served(helper) as (url, _):
        card = left_open(url, HAT)
        status, body = send(f"{url}/api/questions/{card['id']}", {"answer": "x", "share": "on"})
        assert status == 400 and "share" in body["error"]["message"] and questions(url)


def test_an_operator_can_make_all_answers_public(helper):
    with served(helper, options={"shares_all": True}) as (url, _):
        advised_reply(url, HAT, "attic", user="ann")
        assert content(ask(url, HAT)) == "I recall attic"


def test_a_recipes_own_expert_shares_only_when_it_says_so(helper):
    def expert(question):
        return Advice(f"for-{question.task['who']}", share="coat" in question.task["question"])

    with served(helper, options={"expert": "recipe"}, expert=expert) as (url, _):
        said = [
            content(ask(url, question, user=name, task={"who": name}))
            for question in (HAT, "blue coat")
            for name in ("ann", "bob")
        ]
    assert said == ["for-ann", "for-bob", "for-ann", "I recall for-ann"]


def test_what_is_said_in_a_chat_stays_there_unless_it_is_shared(helper, command, monkeypatch):
    for lines, options in (("red hat\nsecret\n", []), ("blue coat\nhall\n", ["--share-answers"])):
        monkeypatch.setattr(sys, "stdin", StringIO(lines))
        assert command("chat", helper.path, *options)[0] == 0
    with served(helper) as (url, _):
        assert has_to_ask(url, HAT, user="terminal")
        assert content(ask(url, "blue coat")) == "I recall hall"


def test_a_correction_changes_the_callers_own_entry_at_once(helper, prompts):
    with served(helper) as (url, _):
        advised_reply(url, HAT, "cellar", user="bob")
        give_feedback(url, advised_reply(url, HAT, "attic", user="ann"), answer="garage")
        prompts.clear()
        recalled = ask(url, HAT, user="ann")
        assert content(recalled) == "I recall garage"
        give_feedback(url, recalled, answer="shed", user="ann")
        posing = {"id": recalled[1]["id"], "answer": "roof", "user": "bob"}
        assert send(f"{url}/v1/feedback", posing)[0] == 404
        assert not questions(url) and never_read(prompts, "attic")
    with served(helper) as (url, _):
        assert content(ask(url, HAT, user="ann")) == "I recall shed"
        assert content(ask(url, HAT, user="bob")) == "I recall cellar"


def test_a_correction_of_the_agents_own_guess_is_remembered_for_its_caller(helper):
    with served(helper) as (url, _):
        give_feedback(url, advised_reply(url, HAT, None, user="ann"), answer="garage")
        give_feedback(url, advised_reply(url, HAT, None), answer="roof")
        assert content(ask(url, HAT, user="ann")) == "I recall garage"
        assert has_to_ask(url, HAT)


def test_a_correction_of_a_shared_entry_waits_for_the_expert(helper, prompts):
    with served(helper) as (url, _):
        advised_reply(url, HAT, "attic", share=True)
        reply = ask(url, HAT, user="ann")
        for text in ("roof", "garage"):
            give_feedback(url, reply, answer=text)
        (card,) = questions(url)
        shown = [card["disputed"][name] for name in ("question", "text", "proposed")]
        assert (card["user"], shown) == ("ann", [HAT, "attic", "garage"])
        assert content(ask(url, HAT, user="bob")) == "I recall attic"
        answer(url, card, "garage")
        reply = ask(url, HAT, user="bob")
        assert content(reply) == "I recall garage"
        assert "attic" not in prompts[-1]
        give_feedback(url, reply, answer="shed")
        answer(url, questions(url)[0], "shed", share=False)
        assert content(ask(url, HAT, user="bob")) == "I recall shed"
        assert content(ask(url, HAT, user="ann")) == "I recall garage"


def test_a_declined_question_gets_an_ordinary_reply(helper, monkeypatch):
    with served(helper) as (url, service):
        assert content(advised_reply(url, HAT, None)) == "unsure"
        advised.reply_with(monkeypatch, lambda *_: advised.ASK)
        status, body = reply = advised_reply(url, HAT, None, user="ann")
        assert (status, body["choices"][0]["finish_reason"]) == (200, "stop")
        assert "cannot answer" in content(reply)
        assert not questions(url) and not list(service.memory.entries())


def test_a_question_that_is_reopened_after_its_caller_left_is_still_learned(helper):
    with served(helper) as (url, service):
        advised_reply(url, HAT, None, user="ann")
        assert [send(f"{url}/api/questions/1/reopen", {})[0] for _ in "12"] == [200, 404]
        answer(url, questions(url)[0], "attic")
        eventually(lambda: not service.journal.unlearned())
        assert content(ask(url, HAT, user="ann")) == "I recall attic"


@pytest.mark.parametrize("share", [False, True])
def test_a_correction_leaves_the_entry_of_another_question_alone(helper, share):
    red, blue = "Where is my red hat?", "Where is my blue hat?"
    with served(helper) as (url, _):
        advised_reply(url, red, "attic", share=share, user="ann")
        reply = ask(url, blue, user="ann")
        assert content(reply) == "I recall attic"
        give_feedback(url, reply, answer="garage")
        if share:
            (card,) = questions(url)
            assert (card["disputed"]["question"], card["task"]["question"]) == (red, blue)
            answer(url, card, "garage")
        said = [content(ask(url, text, user="bob" if share else "ann")) for text in (red, blue)]
    assert said == ["I recall attic", "I recall garage"]


@pytest.mark.parametrize("is_late", [False, True])
def test_a_lesson_is_shared_only_if_all_that_it_could_repeat_is(helper, monkeypatch, is_late):
    def address():
        """The caller's address."""
        return "12 Elm Street"

    def choose(prompt, seed):
        looks_up = "green" in prompt and "Elm" not in prompt
        return "<call>address {}" if looks_up else advised.always_asking(prompt, seed)

    def env(task):
        return ToolEnv(task["question"], [address], outcome=len)

    advised.reply_with(monkeypatch, choose)
    ruled = [{"role": "system", "content": "They live at 12 Elm Street."}, *user("blue coat")]
    requests = [("", {"messages": ruled}), ("white", {"task": {"street": "Elm"}})]
    requests += [("green", {}), ("black", {"task": {"shop": "north"}})]
    with served(helper, env=env, memory_scope="shop") as (url, service):
        for number, (text, request) in enumerate(requests):
            request["task"] = {"shop": str(number)} | request.get("task", {})
            if is_late:
                answer(url, left_open(url, text, **request), "hall", share=True)
                eventually(lambda: not service.journal.unlearned())
            else:
                advised_reply(url, text, "hall", share=True, **request)
        public = list(service.memory.entries("everyone"))
    assert len(public) == 5 and [e.question for e in public if e.kind == "lesson"] == ["black"]
