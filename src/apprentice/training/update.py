"""One update: from scored episodes to new weights, for every algorithm."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from apprentice.algorithms.credit import assign_credit, charge_for_length, token_weights, whiten
from apprentice.algorithms.losses import Actions, kl
from apprentice.algorithms.schedules import rate_factor
from apprentice.core.seeds import seed_for
from apprentice.engine.learning.critic import Critic, ValueTarget
from apprentice.engine.learning.learner import Learner, Report, Sample
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model
from apprentice.episode import Episode, Step
from apprentice.recipe import Recipe
from apprentice.runs import checkpoints


class Updater:
    def __init__(self, recipe: Recipe, model: Model, batch_tokens: int):
        """The model's weights, as they are now, are the reference and the critic's start."""
        self.recipe, self.algorithm, self.model = recipe, recipe.chosen_algorithm, model
        self.learner = Learner(model, batch_tokens)
        self.optimizer = Optimizer(model.trainable, recipe.max_grad_norm, model.team)
        self.reference = {n: w.clone() for n, w in model.weights().items() if recipe.kl_weight}
        self.critic = Critic(model, batch_tokens) if self.algorithm.critic else None
        if self.critic:
            self.critic_optimizer = Optimizer(
                self.critic.trainable, recipe.max_grad_norm, model.team, self.critic.head
            )

    def update(self, episodes: Sequence[Episode], done: int) -> dict[str, Any]:
        """Learn from fresh episodes, after `done` earlier updates. Returns metrics."""
        recipe = self.recipe
        episodes = [e for e in episodes if e.outcome is not None and e.steps]
        steps = _steps(episodes)
        if not steps:
            return vars(Report()) | {"grad_norm": 0.0}
        samples = {
            id(s): Sample(s, is_stale=bool(recipe.max_staleness) and s.version < done)
            for s in steps
        }
        metrics = self._compare_with_reference(list(samples.values())) if recipe.kl_weight else {}
        if self.algorithm.dynamic_sampling:
            charge_for_length(steps, recipe)
        if self.critic:
            self._fill_values(self.critic, episodes)
        assign_credit(episodes, self.algorithm, recipe)
        factor = rate_factor(recipe.lr_schedule, done, recipe.updates, recipe.warmup_updates)
        batches = list(self._minibatches(episodes, done))
        if self.critic:
            metrics["value_loss"] = self._train_critic(self.critic, batches, factor)
        if self.algorithm.whiten:
            whiten(steps, self.algorithm.whiten)
        if done < recipe.critic_warmup:
            batches = []
        # The policy's schedule begins with its own first step.
        made, planned = max(0, done - recipe.critic_warmup), recipe.updates - recipe.critic_warmup
        rate = recipe.rl_rate * rate_factor(
            recipe.lr_schedule, made, planned, recipe.warmup_updates
        )
        return metrics | self._train_policy(samples, batches, rate)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """What a checkpoint needs beside the policy's weights."""
        state = {"optimizer": self.optimizer.state()}
        if self.critic:
            state["critic"] = self.critic.weights()
            state["critic_optimizer"] = self.critic_optimizer.state()
        return state

    def load_state(self, folder: Path) -> None:
        read = partial(checkpoints.tensors, folder, team=self.model.team)
        self.optimizer.load_state(read("optimizer"))
        if self.critic:
            self.critic.load_weights(read("critic"))
            self.critic_optimizer.load_state(read("critic_optimizer"))

    def _compare_with_reference(self, samples: Sequence[Sample]) -> dict[str, Any]:
        recipe, steps = self.recipe, [sample.step for sample in samples]
        with self.model.using(self.reference):
            reference = self.learner.logprobs(steps, recipe.temperature)
        for sample, row in zip(samples, reference, strict=True):
            sample.reference_logprobs = row
        in_reward = recipe.kl_in == "reward"
        # The sampler's log-probs will do for a metric, but not for anything that is trained on.
        own = self._fill_old_logprobs(samples) if in_reward else [step.logprobs for step in steps]
        divergences = [
            kl(torch.tensor(ours), torch.tensor(theirs), recipe.chosen_kl_estimator).tolist()
            for ours, theirs in zip(own, reference, strict=True)
        ]
        if in_reward:
            for step, row in zip(steps, divergences, strict=True):
                step.token_rewards = [-recipe.kl_weight * value for value in row]
                step.rewards["kl"] = step.rewards.get("kl", 0.0) + sum(step.token_rewards)
        return {"kl": fmean(value for row in divergences for value in row)}

    def _fill_old_logprobs(self, samples: Sequence[Sample]) -> list[list[float]]:
        rows = self.learner.logprobs([sample.step for sample in samples], self.recipe.temperature)
        for sample, row in zip(samples, rows, strict=True):
            sample.old_logprobs = row
        return rows

    def _fill_values(self, critic: Critic, episodes: Sequence[Episode]) -> None:
        steps = _steps(episodes)
        cut_short = [episode for episode in episodes if episode.next_prompt_ids]
        values = critic.values(
            [
                *steps,
                *(
                    Step(e.next_prompt_ids, [0], role=(e.last_action or e.steps[-1]).role)
                    for e in cut_short
                ),
            ]
        )
        for step, row in zip(steps, values, strict=False):
            step.values = row
        for episode, row in zip(cut_short, values[len(steps) :], strict=True):
            episode.next_value = row[0]

    def _minibatches(self, episodes: Sequence[Episode], done: int) -> Iterator[list[Episode]]:
        """A group stays whole, so that its episodes still share their tokens."""
        groups: defaultdict[int, list[Episode]] = defaultdict(list)
        for episode in episodes:
            groups[episode.group].append(episode)
        count = min(self.recipe.minibatches, len(groups))
        for number in range(self.recipe.passes):
            order = random.Random(seed_for(self.recipe.seed, "minibatches", done, number))
            shuffled = order.sample(list(groups.values()), len(groups))
            for start in range(count):
                yield [episode for group in shuffled[start::count] for episode in group]

    def _train_critic(
        self, critic: Critic, batches: list[list[Episode]], factor: float
    ) -> float | None:
        def target(step: Step) -> ValueTarget:
            returns = [a + v for a, v in zip(step.advantages, step.values, strict=True)]
            return ValueTarget(step, returns[:1] if self.algorithm.critic == "step" else returns)

        losses = []
        for batch in batches:
            losses.append(critic.backward([target(step) for step in _steps(batch)]))
            self.critic_optimizer.step(self.recipe.critic_rate * factor)
        return _finite_mean(losses)

    def _train_policy(
        self, samples: dict[int, Sample], batches: list[list[Episode]], rate: float
    ) -> dict[str, Any]:
        recipe = self.recipe
        # Only the plain policy gradient is known to vanish where the advantage does.
        may_skip = not (recipe.loss or recipe.entropy_weight or self._has_kl_loss)
        trained = {k: s for k, s in samples.items() if not may_skip or any(s.step.advantages)}
        if len(batches) > 1:
            self._fill_old_logprobs([s for s in trained.values() if s.old_logprobs is None])
        reports, norms = [], []
        for batch in batches:
            weights = token_weights(batch, self.algorithm.mean_over, recipe)
            for step, weight in zip(_steps(batch), weights, strict=True):
                samples[id(step)].weight = weight
            own = [trained[id(step)] for step in _steps(batch) if id(step) in trained]
            reports.append(
                self.learner.backward(
                    own,
                    self._loss,
                    recipe.temperature,
                    with_entropy=bool(recipe.entropy_weight),
                    importance_cap=recipe.importance_cap if recipe.is_off_policy else None,
                )
            )
            norms.append(self.optimizer.step(rate))
        return {
            "loss": _finite_mean([report.loss for report in reports] or [0.0]),
            "logprob_gap": max((report.logprob_gap for report in reports), default=0.0),
            "tokens_computed": sum(report.tokens_computed for report in reports),
            "grad_norm": None if None in norms else max(filter(None, norms), default=0.0),
            "learning_rate": rate,
        }

    @property
    def _has_kl_loss(self) -> bool:
        return bool(self.recipe.kl_weight) and self.recipe.kl_in == "loss"

    def _loss(self, actions: Actions) -> Tensor:
        recipe = self.recipe
        loss = self.algorithm.loss(actions, recipe)
        if self._has_kl_loss and actions.reference_logprobs is not None:
            divergence = kl(
                actions.logprobs, actions.reference_logprobs, recipe.chosen_kl_estimator
            )
            loss = loss + recipe.kl_weight * divergence
        if actions.entropy is not None:
            loss = loss - recipe.entropy_weight * actions.entropy
        return loss


def _finite_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if all(map(math.isfinite, values)) else None  # JSON has no NaN


def _steps(episodes: Sequence[Episode]) -> list[Step]:
    return [step for episode in episodes for step in episode.steps]
