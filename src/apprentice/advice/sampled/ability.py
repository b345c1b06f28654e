"""How sampled asking is learned: from weighted demonstrations, and then from its cost in RL.

A demonstrator never has to decide when to ask. Each of its replies is imitated with weight 1, and
asking in its place with weight 1 - cost. The best fit then finds asking likelier than an answer
exactly when that answer's chance of being right is below 1 - cost, which is when asking pays.
"""

from collections.abc import Callable, Iterator, Sequence

from apprentice.advice import demonstrating
from apprentice.advice.ability import Advising
from apprentice.advice.briefing import NAME, varied
from apprentice.advice.policy import charge_for_advice
from apprentice.advice.sampled.policy import SamplingPolicy
from apprentice.agents.ability import Demonstration, Sign, briefing_of
from apprentice.episode import Episode
from apprentice.rollouts.player import Player
from apprentice.training.sources.demonstrator import solve, weighted
from apprentice.training.watch import Change

_SHARE_WITH_EXPERT_AWAY = 0.25


class SampledAsking(Advising):
    policy = SamplingPolicy

    def settle(self, episode: Episode) -> None:
        charge_for_advice(episode)

    def demonstrate(self, player: Player, shown: Sequence[Demonstration], key: int) -> None:
        for task, episode, turns in shown:
            if (cost := briefing_of(task, NAME).cost) < 1:
                asks = (demonstrating.step_of(player.chat, t) for t in turns if t.uses_turn)
                episode.steps += [weighted(ask, 1 - cost) for ask in asks]
        chance = demonstrating.chances(self.recipe.seed, key)
        demonstrating.add_advice(player, self.advisor, shown, chance, share=0.5, one_lesson_in=1)
        # Show answering alone, without which the never-ask baseline would be unfairly weak.
        some = [one for one in shown if chance() < _SHARE_WITH_EXPERT_AWAY]
        alone = solve(player, [varied(one.task, is_away=True, recalled=[]) for one in some])
        for one, other in zip(some, alone, strict=True):
            one.episode.steps += other.episode.steps if other.episode.error is None else []

    def signs(self, change: Callable[[str], Change]) -> Iterator[Sign]:
        if (asking := change("advice_rate")).after > 0.95 and asking.moved(0.1):
            message = (
                f"The agent is learning to always ask: its advice rate went {asking}. If it could "
                "answer some tasks alone, train with asking=confidence."
            )
            yield "always_asking", message, lambda episode: len(episode.consultations)
