"""Only an episode's own work counts against its deadlines."""

import asyncio
import shutil
import threading
from contextvars import Context
from functools import partial

import pytest
import scripted

from apprentice import Ending, ToolEnv
from apprentice.envs import Pool
from apprentice.rewards import math_match, maths
from apprentice.tools import Sandbox, sandbox


class Crowded:
    """A lock whose queue is longer than the deadline. Then the grader's own work is skipped."""

    def __init__(self):
        self.lock = threading.Lock()
        self.lock.acquire()
        threading.Timer(1.2, self.lock.release).start()

    def acquire(self, *arguments, **options):
        if self.lock.acquire(*arguments, **options):
            raise Served
        return False

    __enter__ = acquire

    def __exit__(self, *_):
        pass


class Served(Exception):
    pass


@pytest.mark.parametrize("queue", ["math_match", "sandbox"])
def test_waiting_for_a_shared_grader_counts_against_no_deadline(queue, monkeypatch):
    if queue == "math_match":
        owner, name, work = maths._verifier, "_lock", lambda: math_match("in a queue", 1)
    else:
        if not shutil.which("bwrap"):
            pytest.skip("needs bubblewrap")
        owner, name, work = sandbox, "_cores", partial(Sandbox().run, "")

    def outcome(answer):
        monkeypatch.setattr(owner, name, Crowded())
        with pytest.raises(Served):
            work()
        return 1

    episode = scripted.episode(["a"], env=lambda _: ToolEnv("q", outcome=outcome), tool_timeout=1)
    assert episode.outcome == 1


def test_waiting_for_a_pool_counts_against_no_deadline():
    pool = Pool(object, 1, id)

    async def another_episode():
        async with pool.borrowed():
            await asyncio.sleep(1.2)

    async def agent(policy, task):
        other = asyncio.create_task(another_episode(), context=Context())
        await asyncio.sleep(0)
        async with pool.borrowed():
            return other.done()

    assert scripted.episode([], agent=agent, episode_timeout=1).outcome == 1


def test_an_episode_that_waits_for_its_own_loan_still_ends():
    pool = Pool(object, 1, id)

    async def agent(policy, task):
        async with pool.borrowed(), pool.borrowed():
            return 1

    assert scripted.episode([], agent=agent, episode_timeout=0.2).ending is Ending.TIMEOUT
