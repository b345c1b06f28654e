"""Where a served reply comes from: the sampler, with the caller's options."""

import random
import time

from apprentice.agents.policy import Speaker, Turn
from apprentice.core.seeds import seed_for
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step
from apprentice.rollouts.player import Player
from apprentice.server.neutral import Listener, ModelRequest

_COLDEST = 1e-3
"""Below this temperature the likeliest token is taken, since dividing by it would overflow."""
_GROWTH, _SECONDS = 1.005, 0.25
"""Finding a stream's next piece reads the whole reply, while every other caller waits. So a long
one is read again only when it has grown by this factor, or after this time."""


def speaker_for(
    player: Player,
    asked: ModelRequest,
    hear: Listener | None = None,
    judged_at: float | None = None,
) -> Speaker:
    """A reply whose log-probs decide on asking gets them at the temperature `judged_at`."""
    usual = player.recipe.eval_temperature
    temperature = usual if asked.temperature is None else asked.temperature
    temperature = temperature if temperature >= _COLDEST else 0.0
    top_p = 1.0 if asked.top_p is None else asked.top_p
    seed, heard = random.getrandbits(63) if asked.seed is None else asked.seed, 0

    async def speak(turn: Turn) -> Step:
        read, read_at = 0, 0.0

        def on_token(ids: list[int]) -> None:
            nonlocal heard, read, read_at
            if hear and (len(ids) >= _GROWTH * read or time.monotonic() > read_at + _SECONDS):
                read, read_at = len(ids), time.monotonic()
                text = turn.steering.settled_text(player.chat, turn.prompt_ids, ids, turn.tools)
                if len(text) > heard:
                    hear(text[heard:])
                    heard = len(text)

        longest = turn.steering.max_tokens or player.recipe.max_turn_tokens
        params = SamplingParams(longest, temperature, seed_for(seed, turn.index), top_p, on_token)
        step = await player.sample(turn, params)
        if judged_at is not None and (temperature or 1) != (judged_at or 1):
            (step.logprobs,) = await player.backend.score([step], judged_at or 1)
        return step

    return speak
