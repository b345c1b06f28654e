"""Train an agent that is written on the OpenAI Agents SDK."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from directory import TURNS, grade, lookup_for, recipe_for
from openai import AsyncOpenAI

from apprentice.server import over_http

set_tracing_disabled(True)  # or the SDK sends every episode to OpenAI


@over_http
async def agent(endpoint, task):
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        clerk = Agent(
            name="Clerk",
            model=OpenAIChatCompletionsModel(endpoint.model, client),
            tools=[function_tool(lookup_for(endpoint, task))],
        )
        try:
            answer = (await Runner.run(clerk, task["question"], max_turns=TURNS)).final_output
        except (MaxTurnsExceeded, ModelBehaviorError):  # costs what it does in quickstart
            answer = None
    return grade(endpoint, task, answer)


recipe = recipe_for(agent)
