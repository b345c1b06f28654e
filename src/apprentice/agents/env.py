"""Environments, and the one loop that plays them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from apprentice.agents.calling import call, call_with_retries
from apprentice.agents.context import Append, Aside, in_turns
from apprentice.agents.policy import LimitReached, Policy, Reply
from apprentice.agents.tool import ToolLike
from apprentice.chat.messages import ToolSchema
from apprentice.chat.normalising import Normalizer
from apprentice.episode import Ending, Message, Outcome, Step
from apprentice.errors import UserError


@dataclass(frozen=True)
class Transition:
    messages: list[Message]
    """The whole of the next prompt, so an environment may cut or rewrite the context."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    terminated: bool = False
    """The task reached an end of its own."""
    truncated: bool = False
    """The environment stopped a task that could have gone on."""
    outcome: Outcome = 0.0
    """Read from the last transition of the episode, however it ends."""
    state: Hashable | None = None
    """A key for the situation that the next step faces. By default, its prompt."""


class Env(ABC):
    """A world for one episode. Every method may be sync or async."""

    tools: Sequence[ToolLike | ToolSchema] = ()
    limits_are_part_of_task = False
    """If not, a critic estimates what an episode that ran out of turns would still have earned."""

    @abstractmethod
    def reset(self) -> list[Message] | Awaitable[list[Message]]:
        """The first prompt."""

    @abstractmethod
    def step(self, reply: Reply) -> Transition | Awaitable[Transition]:
        """What a reply leads to."""

    def limit_rewards(self, ending: Ending) -> Mapping[str, float]:
        """Rewards for the last step, when the episode runs out of turns or of context."""
        return {}

    def close(self) -> Awaitable[None] | None:
        """Runs once, whether the episode ends, fails or is cancelled."""
        return None


EnvFactory = Callable[[dict[str, Any]], Env | Awaitable[Env]]


@asynccontextmanager
async def opened(make_env: EnvFactory, task: dict[str, Any]) -> AsyncIterator[Env]:
    env = await call(make_env, task)
    if not isinstance(env, Env):
        raise UserError(f"env must return an Env, such as a ToolEnv, not {type(env).__name__}.")
    try:
        yield env
    finally:
        try:
            await call_with_retries(env.close)
        except Exception as error:  # which no reply is to blame for
            raise UserError(f"The environment failed to close: {error!r}") from error


async def play(
    make_env: EnvFactory, context: Append, policy: Policy, task: dict[str, Any]
) -> Outcome:
    """An environment as an agent: one more caller of `Policy.act`."""
    normalized = Normalizer(lent=True)

    async def view(aside: Aside | None) -> list[Message]:
        if type(context) is Append and type(policy) is Policy:  # nobody reads them before it does
            return now.messages
        return await context.view(*in_turns(normalized(now.messages), opening), aside)

    async with opened(make_env, task) as env:
        now = Transition(normalized(await call(env.reset)))
        opening, episode = len(now.messages), policy.episode
        acted: Step | None = None
        while not (now.terminated or now.truncated):
            try:
                shown = await view(Aside(policy, env.tools, now.state))
                reply = await policy.act(shown, tools=env.tools, state=now.state)
            except LimitReached as limit:
                # A first turn can run out too, by asking an expert who is away.
                if last := acted or episode.last_action:
                    _give(last, await call(env.limit_rewards, limit.ending))
                episode.ending = limit.ending
                break
            now = await call(env.step, reply)
            if not isinstance(now, Transition):
                raise UserError(f"Env.step must return a Transition, not {type(now).__name__}.")
            _give(acted := reply.step, now.rewards)
        if now.truncated and not now.terminated:
            episode.ending = Ending.TRUNCATED
        is_artificial = now.truncated or not env.limits_are_part_of_task
        if is_artificial and not now.terminated and now.messages:
            episode.next_prompt_ids = policy.prompt_ids(await view(None), env.tools)
        return now.outcome


def _give(step: Step, rewards: Mapping[str, float]) -> None:
    for name, value in rewards.items():
        step.add_reward(value, name)
