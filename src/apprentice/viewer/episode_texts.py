"""An episode's words as the viewer prints them, so that a search looks at what the reader sees."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from apprentice.episode import Episode, Message, Step


def turn(message: Message) -> dict[str, Any]:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return {
        "role": message["role"],
        "text": _text(message.get("content")),
        "reasoning": _text(message.get("reasoning_content") or message.get("thinking")),
        "calls": [{"name": f["name"], "text": _text(f.get("arguments"))} for f in functions],
    }


def own_message(step: Step) -> Message:
    """Of a reply, format 1 keeps only its text and the names of its calls."""
    calls = [{"function": {"name": name}} for name in step.called]
    return step.message or {"role": "assistant", "content": step.text, "tool_calls": calls}


def rewards(step: Step) -> list[tuple[str, float]]:
    return [_credit(name, value) for name, value in step.rewards.items() if value]


def advantage(step: Step) -> tuple[str, float]:
    return _credit("advantage", fmean(step.advantages or [0.0]))


def facts(episode: Episode) -> list[str]:
    figures = {"reward": episode.reward, **episode.metrics}
    known = (f"{name} {_number(value)}" for name, value in figures.items() if value is not None)
    return [episode.ending.replace("_", " "), *known]


def texts(episode: Episode) -> Iterator[str]:
    """All but the figures."""
    for shown in map(turn, (*episode.messages, *map(own_message, episode.steps))):
        yield from (shown["role"], shown["text"], shown["reasoning"])
        yield from (f"{call['name']} {call['text']}" for call in shown["calls"])
    yield from (step.role for step in episode.steps)
    yield from (consultation.answer or "" for consultation in episode.consultations)
    yield from (str(episode.task_id), episode.error or "")


def labels(episode: Episode) -> Iterator[str]:
    """The ending, and each figure with its name."""
    yield from facts(episode)
    for step in episode.steps:
        yield from (label for label, _ in (*rewards(step), advantage(step)))


def unescaped(ascii_json: bytes) -> str:
    r"""JSON with each `\u` escape as its character, and all else as it was."""
    halves = ascii_json.decode("raw_unicode_escape").encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "surrogatepass")


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return unescaped(json.dumps(value, separators=(",", ":")).encode())


def _credit(name: str, value: float) -> tuple[str, float]:
    return f"{name.replace('_', ' ')} {'+' * (value > 0)}{_number(value)}", value


def _number(value: float) -> str:
    return f"{value + 0:.2f}".replace("-", "\N{MINUS SIGN}")
