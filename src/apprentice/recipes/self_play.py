"""Learn PettingZoo's tic-tac-toe by playing both sides. Needs no data file.

Each side is a role, with its own outcome and baseline. In training, the outcome says only whether
a game was legal. Held-out games are against a random player: 1 for a win, and a half for a draw.
`--set 'role_adapters=["player_1"]'` gives the sides weights of their own.
"""

import random
import re
from collections.abc import Generator
from functools import cache
from itertools import permutations
from typing import Any

from apprentice import Policy, Recipe, Score, require
from apprentice.envs import play_game

pettingzoo = require("pettingzoo", "self-play")

PLAYERS = ("player_1", "player_2")
SQUARES = {str(square + 1): square for square in range(9)}
LINES = [set(line) for line in "123 456 789 147 258 369 159 357".split()]


def prompt(player: str, seen: Any) -> list[dict[str, Any]]:
    board = seen["observation"].reshape(9, 2)
    mine, theirs, free = (
        "".join(name for name, square in SQUARES.items() if marks[square])
        for marks in (board[:, 0], board[:, 1], seen["action_mask"])
    )
    return [
        {"role": "system", "content": "Play tic-tac-toe. Reply with one free square."},
        {"role": "user", "content": f"Mine {mine} theirs {theirs} free {free}"},
    ]


async def agent(policy: Policy, task: dict[str, Any]) -> Score:
    game, chance = pettingzoo.make("aec", "classic/tictactoe-v3"), random.Random(str(task))
    game.reset()
    for square in task["opening"]:
        game.step(square)
    if "seat" not in task:
        return await play_game(policy, game, prompt, SQUARES, forfeit=-2)

    def at_random(seen: Any) -> int:
        return int(chance.choice(seen["action_mask"].nonzero()[0].tolist()))

    others = {player: at_random for player in PLAYERS if player != task["seat"]}
    score = await play_game(policy, game, prompt, SQUARES, others)
    return Score((score.roles[task["seat"]] + 1) / 2, {"legal": score.outcome or 0.0})


@cache
def best(mine: frozenset[str], theirs: frozenset[str]) -> tuple[float, str]:
    """The value for the side to move, and its move. An early win counts for more."""
    if any(line <= theirs for line in LINES):
        return -1, ""
    free = sorted(SQUARES.keys() - mine - theirs)
    return max(((-0.9 * best(theirs, mine | {move})[0], move) for move in free), default=(0, ""))


def demonstrator(task: dict[str, Any], messages: list[dict[str, Any]]) -> Generator[str, Any, None]:
    """Perfect play."""
    while True:
        mine, theirs, _ = re.findall(r"[a-z] (\d*)", messages[-1]["content"])
        messages = yield best(frozenset(mine), frozenset(theirs))[1]


def openings() -> list[list[int]]:
    """Every position after two to four moves, once."""
    lines = (line for length in (2, 3, 4) for line in permutations(range(9), length))
    positions = {(frozenset(line[::2]), frozenset(line[1::2])): list(line) for line in lines}
    return random.Random(0).sample(list(positions.values()), len(positions))


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=agent,
    tasks=[{"opening": moves} for moves in openings()[300:]],
    eval_tasks=[{"opening": m, "seat": PLAYERS[n % 2]} for n, m in enumerate(openings()[:300])],
    demonstrator=demonstrator,
    imitation_examples=12,
    imitation_batch_size=2,
    imitation_learning_rate=1e-3,
    updates=25,
    tasks_per_update=6,
    group_size=6,
    learning_rate=2e-4,
    max_turns=9,
    max_turn_tokens=2,
)
