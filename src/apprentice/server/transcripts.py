"""Episodes as the viewer shows them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from apprentice.chat.messages import shorten
from apprentice.episode import Episode, Message, Step, shared_length

Json = dict[str, Any]
Decode = Callable[[list[int]], str]


def headline(episode: Episode) -> Json:
    asked = (str(m.get("content")) for m in episode.messages if m["role"] == "user")
    return {
        "task": str(episode.task_id),
        "question": next(asked, "")[:200],
        "outcome": episode.outcome,
        "reward": episode.reward,
        "ending": episode.ending,
    }


def transcript(episode: Episode, model: str) -> Json:
    """The last conversation, with each step beside its reply.

    Steps that are not in it, such as those before a rewrite of the context, stand on their own.
    """
    steps, decode = episode.steps, _decoder(model)
    shown = [_step(step, steps[n - 1] if n else None, decode) for n, step in enumerate(steps)]
    turns = [_turn(message) for message in episode.messages]
    unplaced = len(steps)
    for turn, message in zip(turns[::-1], episode.messages[::-1], strict=True):
        places = (n for n in reversed(range(unplaced)) if _is_reply(steps[n], message))
        if (place := next(places, None)) is not None:
            turn["step"], unplaced = place, place
    return headline(episode) | {
        "turns": turns,
        "steps": shown,
        "metrics": episode.metrics,
        "error": episode.error,
    }


def _turn(message: Message) -> Json:
    return {
        "role": message["role"],
        "text": shorten(str(message.get("content") or ""), 20_000),
        "reasoning": message.get("reasoning_content") or message.get("thinking"),
        "calls": [call["function"] for call in message.get("tool_calls") or []],
    }


def _is_reply(step: Step, message: Message) -> bool:
    called = [call["function"]["name"] for call in message.get("tool_calls") or []]
    has_text = step.text in str(message.get("content") or "")
    return message["role"] == "assistant" and has_text and called in ([], step.called)


def _step(step: Step, previous: Step | None, decode: Decode | None) -> Json:
    before = previous.prompt_ids + previous.action_ids if previous else []
    kept = shared_length(before, step.prompt_ids)
    return {
        "role": step.role,
        "text": step.text,
        "called": step.called,
        "rewards": step.rewards,
        "advantage": fmean(step.advantages or [0.0]),
        "tokens": len(step.action_ids),
        "cut_off": step.cut_off,
        "kept": kept,
        "prompt": decode and decode(step.prompt_ids[kept:]),
        "action": decode and decode(step.action_ids),
    }


@cache
def _decoder(model: str) -> Decode | None:
    """Only from files on this machine, so that the viewer works offline."""
    is_folder = Path(model).is_absolute()
    file = (
        f"{model}/tokenizer.json" if is_folder else try_to_load_from_cache(model, "tokenizer.json")
    )
    if not (isinstance(file, str) and Path(file).is_file()):
        return None
    tokenizer = Tokenizer.from_file(file)
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=False))
