"""Messages put in an order and in roles that a given template shows."""

from collections.abc import Sequence
from itertools import groupby

from apprentice.chat.template import Template
from apprentice.episode import Message


def arranged(template: Template, messages: Sequence[Message]) -> list[Message]:
    turns = list(messages)
    if not template.shows_results_without_calls:
        turns = _results_without_calls_as_user_turns(turns)
    roles = [turn["role"] for turn in turns]
    if "system" in roles[1:] and not template.shows_later_system:
        turns = _with_one_system_message(turns)
    if "system" in roles and not (
        template.shows_system if "user" in roles else template.shows_system_alone
    ):
        turns = _system_as_user_turn(turns)
    return turns


def _results_without_calls_as_user_turns(messages: list[Message]) -> list[Message]:
    """Strict templates refuse a result unless a well-formed call stands before it."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result and not (turns and turns[-1].get("tool_calls")):
            turns.append({"role": "user", "content": "\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    rules = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
    turns: list[Message] = [{"role": "system", "content": rules}]
    others = (message for message in messages if message["role"] != "system")
    for role, run in groupby(others, key=lambda message: message["role"]):
        if role == "user":  # strict templates refuse two in a row, which a gap may have left
            turns.append({"role": role, "content": "\n\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns


def _system_as_user_turn(messages: list[Message]) -> list[Message]:
    system, *turns = _with_one_system_message(messages)
    if turns and turns[0]["role"] == "user":
        system["content"] += f"\n\n{turns.pop(0)['content']}"
    return [system | {"role": "user"}, *turns]
