"""Train an agent that is written on the `openai` client."""

import json

from directory import TURNS, grade, lookup_for, recipe_for
from openai import DefaultHttpxClient, OpenAI

from apprentice.server import over_http

LOOKUP = {
    "name": "lookup",
    "description": "Read a person's boss, city or team.",
    "parameters": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "field": {"type": "string"}},
        "required": ["name", "field"],
    },
}


def solve(client, question, lookup):
    """The agent, which knows nothing of training."""
    messages = [{"role": "user", "content": question}]
    for _ in range(TURNS):
        completion = client.chat.completions.create(
            model="gpt-4o-mini", messages=messages, tools=[{"type": "function", "function": LOOKUP}]
        )
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            try:
                result = lookup(**json.loads(call.function.arguments))
            except TypeError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


CONNECTIONS = DefaultHttpxClient()  # a new one for each episode would load certificates again


@over_http
def agent(endpoint, task):
    client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=CONNECTIONS)
    return grade(endpoint, task, solve(client, task["question"], lookup_for(endpoint, task)))


recipe = recipe_for(agent)
