"""Where a served reply comes from: the sampler, with the caller's options."""

from __future__ import annotations

import random

from apprentice.agents.policy import Speaker, Turn
from apprentice.core.seeds import seed_for
from apprentice.episode import Step
from apprentice.server.neutral import Listener, ModelRequest
from apprentice.training.rollouts import Rollouts

_COLDEST = 1e-3
"""Below this temperature the likeliest token is taken, since dividing by it would overflow."""


def speaker_for(rollouts: Rollouts, asked: ModelRequest, hear: Listener | None = None) -> Speaker:
    usual = rollouts.recipe.eval_temperature
    temperature = usual if asked.temperature is None else asked.temperature
    seed, heard = random.getrandbits(63) if asked.seed is None else asked.seed, 0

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
            top_p=1.0 if asked.top_p is None else asked.top_p,
            on_token=on_token,
        )

    return speak
