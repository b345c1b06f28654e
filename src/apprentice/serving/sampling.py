"""Where a served reply comes from: the sampler, with the caller's options."""

from __future__ import annotations

import random

from apprentice.agents.policy import Speaker, Turn
from apprentice.core.seeds import seed_for
from apprentice.episode import Step
from apprentice.server.completions import Listener
from apprentice.server.protocols.chat_completions import ChatRequest
from apprentice.training.rollouts import Rollouts

_COLDEST = 1e-3
"""Below this temperature the likeliest token is taken, since dividing by it would overflow."""


def speaker_for(
    rollouts: Rollouts, asked: ChatRequest | None, hear: Listener | None = None
) -> Speaker:
    options = {"temperature", "top_p", "seed"}
    given = asked.model_dump(include=options, exclude_none=True) if asked else {}
    temperature = given.get("temperature", rollouts.recipe.eval_temperature)
    seed, heard = given.get("seed", random.getrandbits(63)), 0

    async def speak(turn: Turn) -> Step:
        def on_token(ids: list[int]) -> None:
            nonlocal heard
            if hear:
                text = turn.steering.settled_text(rollouts.chat, turn.prompt_ids, ids, turn.tools)
                if len(text) > heard:
                    hear(text[heard:])
                    heard = len(text)

        return await rollouts.sample(
            turn,
            temperature if temperature >= _COLDEST else 0.0,
            seed_for(seed, turn.index),
            longest=turn.steering.max_tokens,
            top_p=given.get("top_p", 1.0),
            on_token=on_token,
        )

    return speak
