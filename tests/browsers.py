"""Fixtures for the tests that open a page."""

import shutil

import pytest


@pytest.fixture
def browser():
    """For one test only, since Playwright keeps an event loop running on its thread."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1") or faults.append(r.url))
    yield page
    page.close()
    assert faults == []
