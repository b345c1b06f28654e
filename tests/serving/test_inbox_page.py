"""The expert's page, in a real browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from clients import advised_reply, answer, ask, content, give_feedback, questions, served, user
from stored import stored_run

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


def press(card, name):
    card.get_by_role("button", name=name).click()


def test_a_person_answers_on_the_page_and_chooses_whether_to_share(helper, tab):
    question = "red hat <img src=x onerror=fail()>"
    with served(helper) as (url, service), ThreadPoolExecutor() as pool:
        tab.goto(url)
        for text, shares in (("secret", False), ("<b>attic</b>", True)):
            expect(tab.get_by_text("No open questions")).to_be_visible()
            caller = pool.submit(ask, url, question)
            expect(tab.locator(".turn p")).to_have_text(question)
            expect(tab.get_by_label("Share with other callers")).not_to_be_checked()
            tab.get_by_label("Share with other callers").set_checked(shares)
            tab.get_by_label("Your answer").fill(text)
            press(tab, "Send answer")
            assert content(caller.result()) == text
        assert content(ask(url, "the red hat")) == "I recall <b>attic</b>"
        assert [entry.kind for entry in service.memory.entries()] == ["answer", "lesson"]


def test_a_double_click_declines_one_question_and_can_be_undone(helper, tab):
    with served(helper) as (url, _), ThreadPoolExecutor() as pool:
        tab.goto(url)
        cards, callers = tab.locator("article"), []
        for name in ("ann", "bob"):
            callers.append(pool.submit(ask, url, "red hat", user=name))
            expect(cards).to_have_count(len(callers))
            cards.last.get_by_label("Your answer").fill(f"half for {name}")
        cards.first.get_by_role("button", name="Decline").dblclick(delay=100)
        expect(cards.first.locator(".pill")).to_have_text("Declined")
        assert [card["user"] for card in questions(url)] == ["bob"]
        press(cards.first, "Undo")
        press(cards.first, "Send answer")
        assert content(callers[0].result()) == "half for ann"
        expect(cards).to_have_count(1)
        answer(url, questions(url)[0], "by a colleague")
        expect(cards.locator(".pill")).to_have_text("No longer open")
        expect(cards.get_by_label("Your answer")).to_have_value("half for bob")


def test_a_card_shows_all_that_the_agent_saw(helper, tab):
    history = [*user("Hello"), {"role": "assistant", "content": "Welcome"}, *user("red hat anew")]
    with served(helper) as (url, _), ThreadPoolExecutor() as pool:
        give_feedback(url, advised_reply(url, "red hat", "attic", share=True), answer="garage")
        options = {"messages": history, "user": "<i>ann</i>", "task": {"office": {"in": "Oslo"}}}
        caller = pool.submit(ask, url, "", **options)
        tab.goto(url)
        correction, question = tab.locator("article").nth(0), tab.locator("article").nth(1)
        for text in ("<i>ann</i>", '{"in":"Oslo"}', "red hat → attic", "Hello", "Welcome"):
            expect(question).to_contain_text(text)
        for text in ("gave no name", "red hat → attic", "garage"):
            expect(correction).to_contain_text(text)
        expect(correction.get_by_label("Share with other callers")).to_be_checked()
        press(question, "Decline")
        assert content(caller.result()) == "unsure"


def test_the_expert_reads_what_an_earlier_version_served_and_shares_it(tmp_path, tab):
    with served(stored_run("served", tmp_path)) as (url, service):
        tab.goto(url)
        tab.get_by_text("wait for your review").click()
        expect(tab.locator("#unreviewed")).to_contain_text("cost → ten euros")
        press(tab, "Share them all")
        expect(tab.locator("#unreviewed")).to_be_hidden()
        assert {entry.audience for entry in service.memory.entries()} == {"everyone"}
