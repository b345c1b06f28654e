"""Playing the recipe's demonstrator, for episodes to imitate."""

import logging
from collections.abc import Callable, Sequence

from apprentice.agents.ability import Demonstration, brief
from apprentice.agents.policy import Speaker, Turn
from apprentice.core.progress import Progress
from apprentice.episode import Step
from apprentice.errors import UserError
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import demonstrating, fault_of
from apprentice.tasks import Task
from apprentice.training.sources.demonstrator_results import Result, verdict

log = logging.getLogger(__name__)


def weighted(step: Step, weight: float = 1.0) -> Step:
    step.advantages = [weight] * len(step.action_ids)
    return step


def demonstrated(player: Player, tasks: Sequence[Task], size: int) -> list[list[Step]]:
    """For each task whose episode did not fail, all the steps that are to be imitated.

    Abilities are told of `size` tasks at a time.
    """
    episodes, results = [], list[Result]()
    with Progress(player.recipe.reads_terminal).bar("Demonstrating", len(tasks)) as bar:
        for start in range(0, len(tasks), size):
            batch = tasks[start : start + size]
            shown = solve(player, brief(player.abilities, batch, ("imitation", start)), bar.advance)
            episodes += [one.episode for one in shown]
            results += map(Result.of, batch, episodes[start:])  # before other steps join them
            for ability in player.abilities:
                ability.demonstrate(player, shown, start)
    if failed := [episode for episode in episodes if fault_of(episode)]:
        message = f"The demonstration of task {failed[0].task_id!r} failed:\n{fault_of(failed[0])}"
        if len(failed) == len(episodes):
            raise UserError(message)
        log.warning("%d of %d demonstrations are left out. %s", len(failed), len(tasks), message)
    kept = [n for n, episode in enumerate(episodes) if episode.steps and not fault_of(episode)]
    bar.console.out(verdict(player, [results[n] for n in kept]), highlight=False)
    return [episodes[n].steps for n in kept]


def solve(
    player: Player, tasks: Sequence[Task], on_episode: Callable[[], None] = lambda: None
) -> list[Demonstration]:
    turns: list[list[Turn]] = [[] for _ in tasks]

    def speaker(number: int) -> Speaker:
        reply = demonstrating(player.recipe, player.chat, tasks[number])

        async def speak(turn: Turn) -> Step:
            turns[number].append(turn)
            return await reply(turn)

        return speak

    episodes = player.script(tasks, speaker, on_episode)
    for episode in episodes:
        episode.steps = [*map(weighted, episode.steps)]
    return list(map(Demonstration, tasks, episodes, turns))
