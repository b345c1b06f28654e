"""Headless Chromium, with pages as text."""

from __future__ import annotations

import asyncio
import atexit
import re
import shutil
import threading
from collections.abc import Coroutine
from importlib.resources import files
from typing import Any

from apprentice.errors import InfrastructureError, UserError, first_line, require

_AS_TEXT = files(__package__).joinpath("page_text.js").read_text(encoding="utf-8")
_ACTION = re.compile(r"click (.+)|type (\d{1,6}) (.+)")
_PERFORM = """([target, text]) => {
  const controls = window.apprenticeControls ?? [];
  const { node } = controls[target - 1] ?? controls.find(({ name }) => name === target) ?? {};
  if (!node || (text !== null && !node.matches("input, textarea, select"))) return false;
  if (text === null && (node.matches("a[href]") || (node.form && node.type === "submit"))) {
    return (window.apprenticeLink = node), "navigates";
  }
  node.focus();
  if (text === null) return node.click(), true;
  node.value = [...(node.options ?? [])].find((option) => option.text === text)?.value ?? text;
  for (const kind of ["input", "change"]) node.dispatchEvent(new Event(kind, {bubbles: true}));
  return true;
}"""


class Browser:
    """It starts on first use, and ends with the process. It reaches no host but those named."""

    def __init__(self, *hosts: str):
        self._api = require("playwright.async_api", "web")
        names = ("chromium", "chromium-browser", "google-chrome")
        self._program = next(filter(None, map(shutil.which, names)), None)
        if not self._program:
            raise UserError("The browser needs Chromium on the PATH: `apt install chromium`.")
        self._rules = ", ".join(["MAP * ~NOTFOUND", *(f"EXCLUDE {host}" for host in hosts)])
        # Playwright belongs to one loop, and a browser may serve several runs.
        self._loop, self._starting = asyncio.new_event_loop(), asyncio.Lock()
        self._driver: Any = None
        self._browser: Any = None
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def new_page(self) -> Page:
        """With cookies and storage of its own."""
        return Page(self, await self._run(self._new_page()))

    async def _new_page(self) -> Any:
        async with self._starting:
            if not self._driver:
                self._driver = await self._api.async_playwright().start()
                atexit.register(self._stop)
            if not (self._browser and self._browser.is_connected()):
                flags = [f"--host-resolver-rules={self._rules}", "--no-proxy-server"]
                self._browser = await self._driver.chromium.launch(
                    executable_path=self._program, args=flags
                )
        return await self._browser.new_page()

    async def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except self._api.Error as error:
            raise InfrastructureError(f"the browser failed: {first_line(error)}") from None

    def _stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._driver.stop(), self._loop).result(10)


class Page:
    ACTIONS = "Reply `click NAME`, `click NUMBER` or `type NUMBER TEXT`."

    def __init__(self, browser: Browser, page: Any):
        self._run, self._page = browser._run, page

    async def open(self, url: str) -> None:
        await self._run(self._page.goto(url))

    async def evaluate(self, function: str, argument: object = None) -> Any:
        """Call a JavaScript function. Its argument goes as data."""
        return await self._run(self._page.evaluate(function, argument))

    async def text(self, selector: str = "body") -> str:
        return str(await self.evaluate(_AS_TEXT, selector))

    async def perform(self, action: str) -> bool:
        """One of `ACTIONS`, on the controls of the last `text`. Returns whether it was done."""
        if not (match := _ACTION.fullmatch(action.strip())):
            return False
        if (done := await self.evaluate(_PERFORM, [match[1] or match[2], match[3]])) == "navigates":
            await self._run(self._follow())
        return bool(done)

    async def _follow(self) -> None:
        """Unlike a script's click, Playwright's waits for the page that it leads to."""
        control = await self._page.evaluate_handle("apprenticeLink")
        await control.click(force=True)
        await self._page.wait_for_load_state()

    async def close(self) -> None:
        await self._run(self._page.close())
