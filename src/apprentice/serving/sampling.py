"""Where a served reply comes from: the sampler, with the caller's options."""

import random

from apprentice.agents.policy import Speaker, Turn
from apprentice.core.seeds import seed_for
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step
from apprentice.rollouts.player import Player
from apprentice.server.neutral import Listener, ModelRequest

_COLDEST = 1e-3
"""Below this temperature the likeliest token is taken, since dividing by it would overflow."""


def speaker_for(player: Player, asked: ModelRequest, hear: Listener | None = None) -> Speaker:
    usual = player.recipe.eval_temperature
    temperature = usual if asked.temperature is None else asked.temperature
    temperature = temperature if temperature >= _COLDEST else 0.0
    top_p = 1.0 if asked.top_p is None else asked.top_p
    seed, heard = random.getrandbits(63) if asked.seed is None else asked.seed, 0

    async def speak(turn: Turn) -> Step:
        def on_token(ids: list[int]) -> None:
            nonlocal heard
            if hear:
                text = turn.steering.settled_text(player.chat, turn.prompt_ids, ids, turn.tools)
                if len(text) > heard:
                    hear(text[heard:])
                    heard = len(text)

        longest = turn.steering.max_tokens or player.recipe.max_turn_tokens
        params = SamplingParams(longest, temperature, seed_for(seed, turn.index), top_p, on_token)
        return await player.sample(turn, params)

    return speak
