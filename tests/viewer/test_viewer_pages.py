"""The page in a browser, on runs that the release wrote."""

import json
import shutil

import advised
import pytest
from playwright.sync_api import expect
from stored import stored_run
from viewing import viewing

from apprentice import Run, train
from apprentice.runs.episode_files import write_episodes


@pytest.fixture
def served(tmp_path):
    return stored_run("served", tmp_path)


def beside(run, name):
    return Run.open(run.path.parent / name)


def open_first(tab, url, name="episodes"):
    """The links of the list, once its first episode is shown."""
    tab.goto(f"{url}/#{name}")
    expect(tab.locator("article").first).to_be_visible()
    return tab.locator(".row").evaluate_all("rows => rows.map(row => row.hash)")


def go(tab, link):
    tab.evaluate("link => { location.hash = link }", link)


def let_it_poll(tab):
    """The second request is made only when the first has had its effect."""
    for _ in range(2):
        tab.clock.fast_forward(2000)
        tab.wait_for_event("requestfinished", lambda request: "known=" in request.url)


def lines(tab, title):
    card = tab.locator(".card", has=tab.get_by_role("heading", name=title, exact=True))
    expect(card.locator(".main-svg").first).to_be_visible()
    drawn = card.locator(".plot").evaluate("plot => plot.data.map(d => [d.name, d.x, d.y])")
    return {name: list(zip(x, y, strict=True)) for name, x, y in drawn}


def test_a_stored_asking_has_its_advantage_and_the_answer_is_the_experts(served, tab):
    with viewing(served) as url:
        go(tab, open_first(tab, url)[1])
        turns = tab.locator(".chosen .turn")
        labels = ["user", "assistant", "tool", "expert", "reflection, in another context"]
        expect(turns.locator(".role")).to_have_text(labels)
        expect(turns.nth(1)).to_contain_text("ask_expert {}memory +0.10advantage")
        expect(turns.nth(3)).to_have_text("expert3")

        tab.get_by_label("Text").fill(turns.locator(".call").inner_text().upper())
        asking = sum(bool(episode.consultations) for episode in served.episodes())
        expect(tab.locator(".row")).to_have_count(asking)


def test_an_address_of_nothing_shows_an_error_and_no_episode(served, tab):
    with viewing(served) as url:
        link = open_first(tab, url)[0]
        key = link.split("/")[1]
        for wrong in [
            f"#episodes/{key}/1/99",
            f"#episodes/{key}/9/0",
            f"#episodes/{key}/1/",
            f"#episodes/{key}/1/0/0",
            f"#episodes/{key}/1/-1",
            f"#evaluations/{key}/99",
            "#episodes/0/1/0",
            "#nothing",
        ]:
            go(tab, wrong)
            expect(tab.locator("#problem")).to_contain_text("no such")
            expect(tab.locator("article:visible")).to_have_count(0)
            go(tab, link)
            expect(tab.locator(".chosen")).to_be_visible()
            expect(tab.locator("#problem")).to_be_hidden()


def test_a_failed_load_leaves_its_error_up_until_the_episode_comes(served, tab):
    tab.clock.install()
    with viewing(served) as url:
        links = open_first(tab, url)
        tab.route("**/episodes/1/1", lambda route: route.abort())
        go(tab, links[1])
        let_it_poll(tab)
        assert "does not answer" in tab.locator("#problem:visible").inner_text()
        assert tab.locator("article").count() == 0
        tab.unroute("**/episodes/1/1")
        expect(tab.locator(".chosen h2")).to_contain_text("Attempt 2")
        expect(tab.locator("#problem")).to_be_hidden()


@pytest.mark.parametrize("ending", ["continue_", "abort"])
def test_a_slow_response_does_not_replace_a_newer_one(served, tab, ending):
    with viewing(served) as url:
        links, held = open_first(tab, url), []
        tab.route("**/episodes/1/1", lambda route: held.append(route))
        with tab.expect_request("**/episodes/1/1"):
            go(tab, links[1])
        expect(tab.locator("article")).to_have_count(0)
        go(tab, links[2])
        expect(tab.locator(".chosen h2")).to_contain_text("Attempt 1")
        shown = tab.locator("#episodes .reader").inner_text()
        getattr(held[0], ending)()
        tab.wait_for_event("requestfinished", lambda request: "known=" in request.url)
        assert tab.locator("#episodes .reader").inner_text() == shown
        assert tab.locator("#problem").is_hidden()


def test_a_failed_search_says_so_in_its_list(served, tab):
    with viewing(served) as url:
        open_first(tab, url)
        tab.route("**/episodes?*", lambda route: route.abort())
        tab.get_by_label("Text").fill("red")
        expect(tab.locator("#episodes .list")).to_have_text(
            "The server does not answer. Has it been stopped?"
        )


def test_a_link_opens_its_own_run_or_none_after_a_restart(served, tab, tmp_path):
    namesake = Run.open(shutil.copytree(served.path, tmp_path / "elsewhere" / "served"))
    with viewing(served) as url:
        link = open_first(tab, url)[1]
    with viewing(beside(served, "critic"), namesake, served) as url:
        tab.goto(f"{url}/{link}")
        expect(tab.locator(".chosen")).to_contain_text("ask_expert")
        expect(tab.get_by_role("status")).to_contain_text("runs-1/served")

    def assert_refused(*runs):
        with viewing(*runs) as url:
            tab.goto(f"{url}/{link}")
            expect(tab.locator("#problem")).to_contain_text("no such run")
            expect(tab.locator("article")).to_have_count(0)

    assert_refused(namesake, beside(served, "critic"))
    shutil.rmtree(served.path)
    shutil.copytree(beside(served, "roles").path, served.path, copy_function=shutil.copy)
    assert_refused(served)


def test_a_crash_shows_both_its_outcome_and_its_error(served, tab):
    first, *rest = served.episodes(1)
    first.outcome, first.error = -0.5, "KeyError: 'room'"
    write_episodes(served.episodes_file(1), [first, *rest])
    with viewing(served) as url:
        open_first(tab, url)
        expect(tab.locator(".chosen h2")).to_contain_text("\N{MINUS SIGN}0.50")
        expect(tab.locator(".chosen")).to_contain_text("KeyError: 'room'")


def test_held_out_metrics_and_baselines_stand_beside_the_curves(served, tab):
    with viewing(served) as url:
        tab.goto(url)
        rows = tab.locator("#scores tr")
        advice = rows.filter(has_text="advice rate").locator("td b")
        expect(advice).to_have_text(["0.000", "0.667", "0.667", "0.000"])
        expect(rows.filter(has_text="always ask")).to_contain_text("0.900")
        expect(rows.filter(has_text="never ask")).to_contain_text("0.333")
        metrics, outcome = lines(tab, "Metrics"), lines(tab, "Outcome")
        assert metrics["advice rate"] == [(1, 0.75)]
        assert metrics["held-out advice rate"] == [(0, 2 / 3), (1, 2 / 3)]
        assert outcome["always ask"] == [(0, 0.9), (1, 0.9)]
        assert outcome["held-out outcome"][1] == (1, served.summary["after"]["outcome"])
    with viewing(beside(served, "stopped"), served) as url:
        tab.goto(url)
        drawn = lines(tab, "Held-out outcome")
        assert list(drawn) == ["stopped", "served", "served, always ask", "served, never ask"]
        assert lines(tab, "Metrics: held-out advice rate") == {"served": [(0, 2 / 3), (1, 2 / 3)]}


def test_a_score_says_what_it_lacks(served, tab):
    summary = served.summary
    withheld = {"outcome": None, "low": None, "high": None}
    summary["untrained"]["explanation"] = "Every reply was <i>cut off</i>."
    summary["before"] |= {"failed": 2, "floor": -1.0, "validation": 0.25}
    summary["after"] |= {"outcome": 0.777, "incomplete": True, "bounds": [0.4, 0.8], "unscored": 9}
    summary["after"]["baselines"]["never_ask"] = withheld | {"withheld": "It keeps asking."}
    summary["gain"] = withheld | {"withheld": "Too many tasks are missing."}
    summary["overlap"] = {"shared": 1, "of": 3, "message": "One task was trained on."}
    served.summary_file.write_text(json.dumps(summary))
    with viewing(served) as url:
        tab.goto(url)
        headline = tab.locator("#scores tr").nth(1).locator("td")
        expect(headline.nth(2)).to_contain_text("2 failed, counted at \N{MINUS SIGN}1")
        expect(headline.nth(3)).to_have_text("incomplete0.400 to 0.8009 unscored")
        expect(headline.nth(4)).to_have_text("withheld")
        for sentence in [
            "Untrained: Every reply was <i>cut off</i>.",
            "Never ask: It keeps asking.",
            "Gain from RL: Too many tasks are missing.",
            "One task was trained on.",
        ]:
            expect(tab.locator("#scores")).to_contain_text(sentence)
        outcome = lines(tab, "Outcome")
        assert outcome["validation"] == [(0, 0.25)]
        assert [update for update, _ in outcome["held-out outcome"]] == [0]
        assert "never ask" not in outcome


def test_a_confident_run_shows_its_calibration_its_costs_and_each_draft(
    model_folder, encoder_folder, monkeypatch, out, tab
):
    def choose(prompt, _):
        return advised.Sure(*(("yes", 0.9) if "easy" in prompt else ("perhaps", 0.2)))

    advised.reply_with(monkeypatch, choose)
    tasks = [
        {"question": f"{kind} {n}", "answer": "yes"} for n in range(40) for kind in ("easy", "hard")
    ]
    sides = {"tasks": tasks[2:], "eval_tasks": tasks[:2], "memory": False, "asking": "confidence"}
    with viewing(train(advised.recipe(model_folder, encoder_folder, **sides), out)) as url:
        tab.goto(url)
        (drafts, _) = lines(tab, "Outcome against confidence").values()
        assert [outcome for _, outcome in drafts] == [0, 1]
        assert dict(lines(tab, "Score against cost, estimated")["score"])[0.5] == 0.75
        expect(tab.locator(".note")).to_contain_text("asks when its confidence is below")
        tab.goto(f"{url}/#evaluations")
        tab.locator(".row", has_text="hard").click()
        turns = tab.locator("article").last.locator(".turn")
        expect(turns.locator(".role")).to_have_text(["user", "draft", "expert"])
        expect(turns.nth(1)).to_contain_text("perhapsconfidence 0.")
