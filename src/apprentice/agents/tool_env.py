"""The environment for a question, some tools and a grader."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pprint import saferepr

from apprentice.agents.arguments import parameters_of
from apprentice.agents.calling import grade
from apprentice.agents.env import Env, Transition
from apprentice.agents.policy import Reply
from apprentice.agents.tool import ToolLike, as_tool, checked_arguments
from apprentice.chat.messages import ToolCall, shorten
from apprentice.core.seeds import digest
from apprentice.episode import Ending, Message, Outcome, finite
from apprentice.errors import UserError

ProcessReward = float | Mapping[str, float] | None


class ToolEnv(Env):
    """Runs the model's tool calls until it gives a reply without one, which is the answer.

    Args:
        prompt: The question, or the opening messages.
        outcome: Grades the answer's text. With a `messages` parameter it gets the conversation too.
        process: Rewards an executed call, given the call and its result, with a number or with
            numbers by name. A repeated call earns nothing again, but pays its penalty each time.
        unfinished_cost: The cost of running out of turns or context. Without one, an agent that is
            paid for useful calls learns never to answer.
        malformed_cost: The cost of each call that cannot be run.
        cut_off_cost: The cost of a reply that reaches `max_turn_tokens`.
        max_result_chars: A longer result is shortened, and says so.
        max_calls: A reply's further calls are not run, and count as malformed.
    """

    limits_are_part_of_task = True

    def __init__(
        self,
        prompt: str | Sequence[Message],
        tools: Sequence[ToolLike] = (),
        *,
        outcome: Callable[..., Outcome | Awaitable[Outcome]],
        process: Callable[[ToolCall, str], ProcessReward | Awaitable[ProcessReward]] | None = None,
        system: str | None = None,
        unfinished_cost: float = 0.5,
        malformed_cost: float = 0.1,
        cut_off_cost: float = 0.1,
        max_result_chars: int = 8000,
        max_calls: int = 32,
    ):
        if not isinstance(prompt, str | Sequence):
            raise UserError(f"A prompt is text or a list of messages, not {prompt!r}.")
        self._tools = {tool.name: tool for tool in map(as_tool, tools)}
        if len(self._tools) < len(tools):
            raise UserError("Two tools have the same name.")
        self.tools = list(self._tools.values())
        rules: list[Message] = [{"role": "system", "content": system}] if system else []
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self.messages = [*rules, *opening]
        self.outcome, self.process = outcome, process
        self.unfinished_cost = unfinished_cost
        self.malformed_cost = malformed_cost
        self.cut_off_cost = cut_off_cost
        self.max_result_chars, self.max_calls = max_result_chars, max_calls
        self._executed: set[str] = set()
        self._history: list[tuple[str, str]] = []
        self._keys = [""]

    def reset(self) -> list[Message]:
        return self.messages

    async def step(self, reply: Reply) -> Transition:
        self.messages = [*self.messages, reply.message]
        rewards: defaultdict[str, float] = defaultdict(float)
        if reply.cut_off:
            rewards["cut_off"] -= self.cut_off_cost
        if not reply.calls:
            outcome = await self._grade(reply.text.strip())
            return Transition(self.messages, rewards, terminated=True, outcome=outcome)
        for number, call in enumerate(reply.calls):  # in order: one may need another's effects
            if number >= self.max_calls:
                call = replace(call, error=f"a reply may make {self.max_calls} calls at most")
            key, result = await self._execute(call, rewards)
            result = shorten(result, self.max_result_chars)
            self._history.append((key, result))
            self.messages.append(call.result(result))
        return Transition(self.messages, rewards, state=self._state())

    def limit_rewards(self, ending: Ending) -> Mapping[str, float]:
        return {ending.value: -self.unfinished_cost}

    def _state(self) -> str:
        """A key for the whole history, of which each entry is read once."""
        for entry in self._history[len(self._keys) - 1 :]:
            self._keys.append(digest(self._keys[-1], entry))
        return self._keys[-1]

    async def _grade(self, answer: str) -> Outcome:
        wants_messages = "messages" in parameters_of(self.outcome)
        extra = {"messages": self.messages} if wants_messages else {}
        outcome: Outcome = await grade(self.outcome, answer, **extra)
        return outcome

    async def _execute(self, call: ToolCall, rewards: defaultdict[str, float]) -> tuple[str, str]:
        """Returns a key that equal calls share, and the result."""
        try:
            call = replace(call, arguments=checked_arguments(call, self._tools))
        except ValueError as error:
            rewards["malformed"] -= self.malformed_cost
            return "", f"Error: {error}"
        key = saferepr([call.name, call.arguments])  # which sorts keys, of any type
        result = await self._tools[call.name].run(call.arguments)
        earned = await grade(self.process, call, result) if self.process else None
        if earned is not None:
            named = earned if isinstance(earned, Mapping) else {"process": earned}
            for name, value in named.items():
                reward = finite(value, f"reward {name!r}")
                rewards[name] += min(reward, 0.0) if key in self._executed else reward
        self._executed.add(key)
        return key, result
