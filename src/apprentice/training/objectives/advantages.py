"""Every action token's advantage, as the recipe's algorithm gives it, with its critic if any."""

from collections.abc import Callable
from typing import Any

from apprentice.algorithms.credit import assign_credit, charge_for_length, whiten
from apprentice.algorithms.schedules import rate_factor
from apprentice.engine.learning.critic import Critic, ValueTarget
from apprentice.engine.learning.learner import Learner
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.episode import Step
from apprentice.recipe import Recipe
from apprentice.training.objectives.base import Annotator, Batch, Tensors, finite_mean


class Advantages(Annotator):
    def __init__(self, recipe: Recipe, learner: Learner):
        super().__init__(recipe, learner)
        self.algorithm, self.critic, team = recipe.chosen_algorithm, None, learner.model.team
        if self.algorithm.critic:
            self.critic = critic = Critic(learner.model, learner.batch_tokens)
            self.optimizer = Optimizer(critic.trainable, recipe.max_grad_norm, team, critic.head)

    def annotate(self, batch: Batch) -> dict[str, Any]:
        if self.algorithm.dynamic_sampling:
            charge_for_length(batch.steps, self.recipe)
        if self.critic:
            _fill_values(self.critic, batch)
        assign_credit(batch.episodes, self.algorithm, self.recipe)
        metrics = {"value_loss": self._train(self.critic, batch)} if self.critic else {}
        if self.algorithm.whiten:
            whiten(batch.steps, self.algorithm.whiten)
        return metrics

    def state(self) -> dict[str, Tensors]:
        if not self.critic:
            return {}
        return {"critic": self.critic.weights(), "critic_optimizer": self.optimizer.state()}

    def load_state(self, read: Callable[[str], Tensors]) -> None:
        if self.critic:
            self.critic.load_weights(read("critic"))
            self.optimizer.load_state(read("critic_optimizer"))

    def _train(self, critic: Critic, batch: Batch) -> float | None:
        def target(step: Step) -> ValueTarget:
            returns = [a + v for a, v in zip(step.advantages, step.values, strict=True)]
            return ValueTarget(step, returns[:1] if self.algorithm.critic == "step" else returns)

        recipe, losses = self.recipe, []
        factor = rate_factor(recipe.lr_schedule, batch.done, recipe.updates, recipe.warmup_updates)
        for episodes in batch.minibatches():
            losses.append(critic.backward([target(s) for e in episodes for s in e.steps]))
            self.optimizer.step(recipe.critic_rate * factor)
        return finite_mean(losses)


def _fill_values(critic: Critic, batch: Batch) -> None:
    cut = [episode for episode in batch.episodes if episode.next_prompt_ids]
    ends = [Step(e.next_prompt_ids, [0], role=(e.last_action or e.steps[-1]).role) for e in cut]
    values = critic.values([*batch.steps, *ends])
    for step, row in zip(batch.steps, values, strict=False):
        step.values = row
    for episode, row in zip(cut, values[len(batch.steps) :], strict=True):
        episode.next_value = row[0]
