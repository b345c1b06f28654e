"""Who samples and who learns, as the settings have it. The loop is the same for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from apprentice.cluster.vllm_sync import VllmSync
from apprentice.engine.weights import loading
from apprentice.errors import needs_extra
from apprentice.models.vllm import VllmRollouts
from apprentice.recipe import Recipe
from apprentice.rollouts.context_length import Context
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task
from apprentice.training.background import BackgroundRollouts
from apprentice.training.learning import Learning
from apprentice.training.rollouts import Collector
from apprentice.training.setup import checked, learning_for, ready_to_play, with_model


@dataclass
class Rig:
    rollouts: Collector
    learning: Learning
    publish: Callable[[int], None] = lambda version: None
    """Bring the sampler's weights up to the learner's."""
    sampler_is_behind: bool = True

    def catch_up(self, version: int) -> None:
        if self.sampler_is_behind:
            self.publish(version)
            self.sampler_is_behind = False


@contextmanager
def ready_to_train(
    recipe: Recipe, splits: Splits, planned: Sequence[Task], run: Run | None = None
) -> Iterator[Rig]:
    template = run.template if run and run.checkpoints() else None
    uses_ray = recipe.learns_on_ray or recipe.rollout_actors
    if not (uses_ray or recipe.is_off_policy):
        with ready_to_play(recipe, splits, planned, template) as shared:
            sampler = shared.sampler
            yield Rig(shared, Learning(shared.recipe, sampler.model, sampler.batch_tokens))
        return
    if uses_ray:
        needs_extra("ray", "ray", "Training on Ray")
    if not recipe.ray_address:
        loading.choose_device(recipe.device)
    with ExitStack() as stack:
        player, context, lengths = stack.enter_context(checked(recipe, splits, planned, template))
        server = None
        if recipe.vllm_url and run:
            server = stack.enter_context(closing(VllmSync(player, run.vllm_folder)))
        if uses_ray:
            from apprentice.cluster.launch import launched

            cluster = stack.enter_context(launched(recipe, player, template))
        rollouts: Any = cluster.rollouts() if recipe.rollout_actors else apart(player, context)
        stack.enter_context(closing(rollouts))
        context.within(rollouts.max_prompt_tokens + context.for_reply, "the sampler").check(lengths)
        learning = cluster.learning() if recipe.learns_on_ray else learning_for(player)

        def publish(version: int) -> None:
            rollouts.adopt(server.send(learning) if server else learning.weights(), version)

        yield Rig(rollouts, learning, publish)


def apart(player: Player, context: Context) -> BackgroundRollouts | VllmRollouts:
    """Rollouts that do not share the learner's weights."""
    if player.recipe.vllm_url:
        return VllmRollouts(player, context)
    return BackgroundRollouts(with_model(player, context, [], learns=False))
