"""A PettingZoo game, in which each player is a role with its own outcome and baseline."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from apprentice.agents.policy import LimitReached, Policy
from apprentice.episode import Message, Score


async def play_game(
    policy: Policy,
    game: Any,
    prompt: Callable[[str, Any], list[Message]],
    actions: Mapping[str, int],
    others: Mapping[str, Callable[[Any], int]] | None = None,
    forfeit: float = -1.0,
) -> Score:
    """Play a turn-based (AEC) game that has been reset, to its end.

    `roles` has each player's return. A reply that is no legal action ends the game, and gets
    `forfeit`, while the rest keep what they have. The outcome is 1 if the game reached its end.

    Args:
        forfeit: It should be no better than the game's worst result.
        prompt: The messages for a player and its observation.
        others: Players that are not the model, as functions from an observation to an action.
    """
    returns = dict.fromkeys(game.possible_agents, 0.0)
    with closing(game):
        for player in game.agent_iter():
            seen, reward, terminated, truncated, info = game.last()
            returns[player] += float(reward)
            action = None
            if terminated or truncated:
                pass
            elif others and player in others:
                action = others[player](seen)
            else:
                try:
                    reply = await policy.act(prompt(player, seen), role=player)
                except LimitReached as limit:
                    policy.episode.ending = limit.ending
                    return Score(0.0, roles=returns)
                action = actions.get(reply.text.strip())
                mask = (seen if isinstance(seen, Mapping) else info).get("action_mask")
                if action is None or (mask is not None and not mask[action]):
                    return Score(0.0, roles=returns | {player: returns[player] + forfeit})
            game.step(action)
    return Score(1.0, roles=returns)
