import advised
import pytest
from clients import send
from viewing import viewing

import apprentice
from apprentice import ToolEnv
from apprentice.viewer import browsing
from apprentice.viewer.browsing import Filter, search

MARKUP = '<img src=x onerror="fail()"><script>fail()</script>'


def fetch() -> str:
    """Get a page."""
    return MARKUP


def env(task):
    return ToolEnv(
        task["question"],
        [fetch],
        outcome=lambda answer: answer == "Yes",
        process=lambda *_: {"<b>paid</b>": 0.2},
    )


@pytest.fixture
def train(recipe, monkeypatch, tmp_path):
    def choose(prompt, seed):
        return ("Yes", "Nö")[seed % 2] if "Result" in prompt else "<call>fetch {}"

    advised.reply_with(monkeypatch, choose)
    recipe = recipe.with_settings(env=env)
    return lambda name, **changes: apprentice.train(
        recipe.with_settings(**changes), tmp_path / name
    )


def test_a_run_is_followed_live_and_read_with_markup_as_text(train, tab):
    from playwright.sync_api import expect

    run = train("one")
    with viewing(run) as url:
        tab.goto(url)
        expect(tab.locator(".legendtext", has_text="<b>paid</b>")).to_be_visible()
        train("one", updates=3)
        expect(tab.get_by_role("status")).to_have_text("one · update 3 of 3")
        drawn = tab.locator(".plot").first.evaluate("plot => plot.data[0].y")
        assert drawn == [row["outcome"] for row in run.metrics]

        tab.get_by_role("link", name="Episodes").click()
        group = tab.locator("#episodes article")
        expect(group).to_have_count(4)
        expect(group.first.locator(".tool p")).to_have_text(MARKUP)
        expect(group.first.locator(".credit").first).to_contain_text("<b>paid</b> +0.20")
        advantage = next(run.episodes(3)).steps[1].advantages[0]
        expect(group.first.locator(".credit").last).to_contain_text(f"{abs(advantage):.2f}")
        group.first.locator("summary").first.click()
        expect(group.first.locator("mark").first).to_have_text("<call>fetch {}<|im_end|>")
        assert tab.locator("main img, main script").count() == 0

        tab.get_by_label("Outcome").select_option("failed")
        failed = sum(episode.outcome == 0 for episode in run.episodes())
        expect(tab.locator("#episodes .row")).to_have_count(failed)
        tab.get_by_label("Text").fill("nowhere")
        expect(tab.get_by_text("No episode matches.")).to_be_visible()

        tab.get_by_role("link", name="Before and after").click()
        expect(tab.locator("#evaluations .row")).to_have_count(7)
        expect(tab.locator("#evaluations h2")).to_contain_text(["Before RL", "After RL"])


def test_runs_are_compared_and_a_finding_leads_to_its_example(train, tab, monkeypatch):
    from playwright.sync_api import expect

    plain = train("one")
    finding = {"kind": "no_signal", "message": "Nothing <i>moves</i>.", "episodes": [5]}
    monkeypatch.setattr("apprentice.training.watch.Watch.see", lambda *_: [finding])
    with viewing(plain, train("two", updates=1)) as url:
        tab.goto(url)
        expect(tab.locator(".finding")).to_contain_text("two, update 1. Nothing <i>moves</i>.")
        assert tab.locator(".plot").first.evaluate("p => p.data.map(d => d.name)") == ["one", "two"]
        tab.get_by_role("link", name="Example 1").click()
        expect(tab.locator(".chosen h2")).to_contain_text("Attempt 2 of 4")


def test_a_page_from_elsewhere_cannot_read_the_viewer(train, browser):
    run = train("one")
    with (
        viewing(run) as url,
        viewing(run) as other,
        browser.new_context(bypass_csp=True) as context,
    ):
        (page := context.new_page()).goto(f"{other}/pages/style.css")
        attempt = "url => fetch(url).then(reply => reply.status, () => 'refused')"
        assert [page.evaluate(attempt, f"{u}/api/runs") for u in (other, url)] == [200, "refused"]
        key = send(f"{url}/api/runs")[1]["runs"][0]["key"]
        assert send(f"{url}/api/runs/{key}/episodes?ending=never")[0] == 400
        assert send(f"{url}/api/runs/{key}/episodes/9/0")[0] == 404


def test_pages_of_a_search_add_up_to_a_plain_filter(train, monkeypatch):
    monkeypatch.setattr(browsing, "PAGE", 3)
    run = train("one")
    everything = [episode for update in (2, 1) for episode in run.episodes(update)]
    for wanted, expected in [
        (Filter(), everything),
        (Filter(update=2), everything[:8]),
        (Filter(text="nö"), [e for e in everything if e.outcome == 0]),
        (Filter(task=str(everything[0].task_id)), everything[:4]),
    ]:
        found, rest = search(run, wanted)
        while rest:
            more, rest = search(run, wanted, rest)
            found += more
        assert [episode for _, episode in found] == expected != []
