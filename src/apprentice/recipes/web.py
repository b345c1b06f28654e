"""Click and type through MiniWoB++ pages in headless Chromium. Needs no data file.

Episodes share a pool of pages. A prompt has the latest page only, and the earlier actions, as in
WebAgent-R1.
"""

import re
from collections.abc import Generator
from importlib.resources import files
from typing import Any

from apprentice import Policy, Recipe, Score, require
from apprentice.envs import Browser, Page, Pool

SITES = files(require("miniwob", "web")) / "html" / "miniwob"
KINDS = ("click-button", "click-option", "enter-text")
START = """seed => {
  Math.seedrandom(seed);
  core.EPISODE_MAX_TIME = 2e9;  // its clock would run while the model works
  core.startEpisodeReal();
  return document.getElementById("query").innerText;
}"""

pages: Pool[Page] = Pool(Browser().new_page, size=12, close=Page.close)


async def agent(policy: Policy, task: dict[str, Any]) -> Score:
    async with pages.borrowed() as page:
        url = f"file://{SITES / task['kind']}.html"
        if await page.evaluate("() => decodeURI(location.href)") != url:
            await page.open(url)
        goal, reward = await page.evaluate(START, task["seed"]), None
        done: list[str] = []
        while reward is None and policy.turns_left:
            shown = f"{await page.text('#area')}\n{goal}\nDone so far: {done or 'nothing'}"
            reply = await policy.act(
                [{"role": "system", "content": Page.ACTIONS}, {"role": "user", "content": shown}]
            )
            done.append(reply.text)
            await page.perform(reply.text)  # a cost for a bad action would teach giving up at once
            reward = await page.evaluate("() => WOB_DONE_GLOBAL ? WOB_RAW_REWARD_GLOBAL : null")
    return Score(float(reward == 1), {task["kind"]: reward == 1})


def next_action(shown: str) -> str:
    page, goal, _ = shown.rsplit("\n", 2)
    wanted = "".join(re.findall(r'"(.*)"|Select (\S+)', goal)[0])
    if goal.startswith("Enter"):
        return f"type 1 {wanted}" if '""' in page else "click Submit"
    return "click Submit" if f"radio {wanted} (checked)" in page else f"click {wanted}"


def demonstrator(task: dict[str, Any], messages: list[dict[str, Any]]) -> Generator[str, Any, None]:
    while True:
        messages = yield next_action(messages[-1]["content"])


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=agent,
    tasks=[{"kind": KINDS[seed % 3], "seed": seed} for seed in range(2000)],
    eval_tasks=[{"kind": KINDS[seed % 3], "seed": seed} for seed in range(10_000, 10_150)],
    demonstrator=demonstrator,
    imitation_examples=24,
    imitation_batch_size=2,
    imitation_learning_rate=1e-3,
    updates=24,
    tasks_per_update=6,
    group_size=8,
    gamma=0.9,
    learning_rate=2e-4,
    max_turns=3,
    max_turn_tokens=16,
)
