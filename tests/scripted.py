"""Episodes whose replies are written in advance."""

import asyncio

import tiny

from apprentice import Recipe, Step
from apprentice.chat.format import ChatFormat
from apprentice.rollouts.episode import run_episode
from apprentice.tasks import Task

CHAT = ChatFormat.of(tiny.tokenizer())


class CutOff(str):
    """A reply that does not reach its stop token."""


def speaker(replies, chat=CHAT):
    tokenizer = chat.template.tokenizer

    async def speak(turn):
        reply = replies[min(turn.index, len(replies) - 1)]
        ids = tokenizer.encode(reply, add_special_tokens=False)
        if isinstance(reply, CutOff):
            return Step(turn.prompt_ids, ids, cut_off=True)
        return Step(turn.prompt_ids, [*ids, tokenizer.eos_token_id])

    return speak


def episode(replies, *, chat=CHAT, room=4000, **settings):
    recipe = Recipe(model="unused", tasks=[{}], **settings)
    return asyncio.run(run_episode(recipe, chat, room, Task(0, {}), speaker(replies, chat)))


def results(played):
    return [message["content"] for message in played.messages if message["role"] == "tool"]
