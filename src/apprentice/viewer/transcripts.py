"""Episodes as the viewer shows them, which is also what a search looks at."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from apprentice.chat.messages import assistant_message, shorten
from apprentice.episode import REFLECTION, Episode, Message, Step, shared_length
from apprentice.server.web import Json
from apprentice.viewer.authors import Authors

Decode = Callable[[list[int]], str]

_LONGEST_TEXT = 20_000


def headline(episode: Episode) -> Json:
    asked = (_turn(m)["text"] for m in episode.messages if m["role"] == "user")
    return {
        "task": str(episode.task_id),
        "question": next(asked, "")[:200],
        "outcome": episode.outcome,
        "reward": episode.reward,
        "ending": episode.ending,
    }


def transcript(episode: Episode, settings: Mapping[str, Any]) -> Json:
    """The last conversation, with each step's credit beside its own reply.

    Steps that are not in it, such as those before a rewrite of the context, stand on their own.
    """
    turns = [t | {"text": shorten(t["text"], _LONGEST_TEXT)} for t in _turns(episode, settings)]
    return headline(episode) | {"turns": turns, "facts": _facts(episode), "error": episode.error}


def _turns(episode: Episode, settings: Mapping[str, Any]) -> Iterator[Json]:
    steps, decode = episode.steps, _decoder(settings["model"])
    authors = Authors(episode, settings)
    by_place = authors.by_place()
    kept_answers = {author.step for author in by_place.values() if author.is_expert}
    unshown = 0

    def apart(end: int) -> Iterator[Json]:
        nonlocal unshown
        for n in range(unshown, end):
            label = "draft" if steps[n].is_replaced else f"{steps[n].role}, in another context"
            yield _turn(_own_message(steps[n]), label, _step(steps, n, decode))
            if n in authors.answers and n not in kept_answers:
                yield _turn(assistant_message(authors.answers[n]), "expert")
        unshown = max(unshown, end)

    for place, message in enumerate(episode.messages):
        if not (author := by_place.get(place)):
            yield _turn(message)
            continue
        n = author.step
        yield from apart(n + author.is_expert)
        unshown = n + 1
        if author.is_expert:
            yield _turn(message, "expert")
            yield from apart(n + 1 + any(s.role == REFLECTION for s in steps[n + 1 : n + 2]))
        else:
            label = "assistant" if steps[n].role == "agent" else steps[n].role
            yield _turn(message, label, _step(steps, n, decode))
    yield from apart(len(steps))


def _turn(message: Message, label: str | None = None, step: Json | None = None) -> Json:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return {
        "role": message["role"] if label is None else label,
        "text": _text(message.get("content")),
        "reasoning": _text(message.get("reasoning_content") or message.get("thinking")),
        "calls": [{"name": f["name"], "text": _text(f.get("arguments"))} for f in functions],
        "step": step,
    }


def _step(steps: list[Step], number: int, decode: Decode | None) -> Json:
    step, previous = steps[number], steps[number - 1]
    before = previous.prompt_ids + previous.action_ids if number else []
    kept = shared_length(before, step.prompt_ids)
    *rewards, advantage = _credits(step)
    return {
        "number": number,
        "rewards": rewards,
        "advantage": advantage,
        "tokens": len(step.action_ids),
        "cut_off": step.cut_off,
        "confidence": step.draft and _number(step.draft.confidence),
        "kept": kept,
        "prompt": decode and decode(step.prompt_ids[kept:]),
        "action": decode and decode(step.action_ids),
    }


@cache
def _decoder(model: str) -> Decode | None:
    """Only from files on this machine, so that the viewer works offline."""
    name, is_folder = "tokenizer.json", Path(model).is_absolute()
    file = f"{model}/{name}" if is_folder else try_to_load_from_cache(model, name)
    if not (isinstance(file, str) and Path(file).is_file()):
        return None
    return partial(Tokenizer.from_file(file).decode, skip_special_tokens=False)


def _own_message(step: Step) -> Message:
    """Of a reply, format 1 keeps only its text and the names of its calls."""
    calls = [{"function": {"name": name}} for name in step.called]
    return step.message or {"role": "assistant", "content": step.text, "tool_calls": calls}


def _credits(step: Step) -> list[tuple[str, float]]:
    """Its rewards and then its advantage, each as a label and a value."""
    earned = [(name, value) for name, value in step.rewards.items() if value]
    return [
        (f"{name.replace('_', ' ')} {'+' * (value > 0)}{_number(value)}", value)
        for name, value in [*earned, ("advantage", fmean(step.advantages or [0.0]))]
    ]


def _facts(episode: Episode) -> list[str]:
    figures = {"reward": episode.reward, **episode.metrics}
    known = (f"{name} {_number(value)}" for name, value in figures.items() if value is not None)
    return [episode.ending.replace("_", " "), *known]


def texts(episode: Episode) -> Iterator[str]:
    """All but the figures."""
    for shown in map(_turn, (*episode.messages, *map(_own_message, episode.steps))):
        yield from (shown["role"], shown["text"], shown["reasoning"])
        yield from (f"{call['name']} {call['text']}" for call in shown["calls"])
    yield from (step.role for step in episode.steps)
    yield from (consultation.answer or "" for consultation in episode.consultations)
    yield from (str(episode.task_id), episode.error or "")


def labels(episode: Episode) -> Iterator[str]:
    """The ending, and each figure with its name."""
    yield from _facts(episode)
    yield from (label for step in episode.steps for label, _ in _credits(step))


def unescaped(ascii_json: bytes) -> str:
    r"""JSON with each `\u` escape as its character, and all else as it was."""
    halves = ascii_json.decode("raw_unicode_escape").encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "surrogatepass")


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return unescaped(json.dumps(value, separators=(",", ":")).encode())


def _number(value: float) -> str:
    return f"{value + 0:.2f}".replace("-", "\N{MINUS SIGN}")
