"""Episodes as the viewer shows them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from apprentice.chat.messages import assistant_message, shorten
from apprentice.episode import REFLECTION, Episode, Message, Step, shared_length
from apprentice.server.web import Json
from apprentice.viewer.authors import Authors
from apprentice.viewer.episode_texts import advantage, facts, own_message, rewards, turn

Decode = Callable[[list[int]], str]

_LONGEST_TEXT = 20_000


def headline(episode: Episode) -> Json:
    asked = (turn(m)["text"] for m in episode.messages if m["role"] == "user")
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
    turns = list(_turns(episode, settings))
    for one in turns:
        one["text"] = shorten(one["text"], _LONGEST_TEXT)
    return headline(episode) | {"turns": turns, "facts": facts(episode), "error": episode.error}


def _turns(episode: Episode, settings: Mapping[str, Any]) -> Iterator[Json]:
    steps, decode = episode.steps, _decoder(settings["model"])
    authors = Authors(episode, settings)
    by_place = authors.by_place()
    kept_answers = {author.step for author in by_place.values() if author.is_expert}
    unshown = 0

    def apart(end: int) -> Iterator[Json]:
        nonlocal unshown
        for n in range(unshown, end):
            label = f"{steps[n].role}, in another context"
            yield _turn(own_message(steps[n]), label, _step(steps, n, decode))
            if n in authors.answers and n not in kept_answers:
                yield _turn(assistant_message(authors.answers[n]), "expert")
        unshown = max(unshown, end)

    for place, message in enumerate(episode.messages):
        if not (author := by_place.get(place)):
            yield _turn(message, message["role"])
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


def _turn(message: Message, label: str, step: Json | None = None) -> Json:
    return turn(message) | {"role": label, "step": step}


def _step(steps: list[Step], number: int, decode: Decode | None) -> Json:
    step, previous = steps[number], steps[number - 1]
    before = previous.prompt_ids + previous.action_ids if number else []
    kept = shared_length(before, step.prompt_ids)
    return {
        "number": number,
        "rewards": rewards(step),
        "advantage": advantage(step),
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
