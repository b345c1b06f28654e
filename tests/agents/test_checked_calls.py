"""What `policy.act` says about a call that is well formed."""

import json

import pytest
import scripted
from clients import user
from families import chat_of

from apprentice import ToolEnv
from apprentice.advice.policy import AdvisedPolicy, Briefing
from apprentice.server import over_http

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SCHEMA = {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}


def double(n: int) -> int:
    return 2 * n


@pytest.mark.parametrize("is_advised", [False, True])
def test_policy_act_checks_calls_against_schemas_and_functions(is_advised):
    calls, errors = ['f {"n": 1}', 'double {"n": "7"}', 'f {"n": "x"}', "double {}", "g {}"], []
    replies = ["\n".join(f"<call>{call}" for call in calls)]

    async def agent(policy, task):
        if is_advised:
            policy = AdvisedPolicy(policy, Briefing(task, expert=str))
        reply = await policy.act(user("?"), tools=[SCHEMA, double])
        errors.extend(call.error for call in reply.calls)
        return 1.0

    scripted.episode(replies, agent=agent)
    assert errors[:2] == [None, None]
    for cause, error in zip(
        ("'integer'", "Field required", "no tool 'g'"), errors[2:], strict=True
    ):
        assert cause in error


def test_over_http_a_call_with_bad_arguments_is_still_a_call():
    import openai

    def agent(endpoint, task):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        reply = client.chat.completions.create(model="any", messages=user("?"), tools=[SCHEMA])
        return float(reply.choices[0].message.tool_calls[0].function.arguments == '{"n": "x"}')

    assert scripted.episode(['<call>f {"n": "x"}'], agent=over_http(agent)).outcome == 1


def test_a_call_whose_arguments_are_a_json_string_keeps_its_sampled_ids():
    call = json.dumps({"name": "double", "arguments": json.dumps({"n": 4}, indent=2)})
    played = scripted.episode(
        [f"<tool_call>\n{call}\n</tool_call>", "8"],
        chat=chat_of("qwen2_5"),
        env=lambda _: ToolEnv("?", [double], outcome=len),
    )
    first, second = played.steps
    sampled = first.prompt_ids + first.action_ids
    assert scripted.results(played) == ["8"] and second.prompt_ids[: len(sampled)] == sampled
