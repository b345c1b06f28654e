"""The model that is being trained. On Ray, every learner has one, and all get the same calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from apprentice.engine.compat import as_in_files
from apprentice.engine.learning.learner import Learner, Report, Sample
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model
from apprentice.episode import Episode, Step
from apprentice.recipe import Recipe
from apprentice.runs import checkpoints
from apprentice.training.objectives import Advantages, PolicyGradient
from apprentice.training.objectives.base import Batch, Objective, Tensors, finite_mean

_PEFT = "base_model.model."


class Student:
    def __init__(self, recipe: Recipe, model: Model, batch_tokens: int):
        self.recipe, self.model = recipe, model
        self.learner = Learner(model, batch_tokens)

    def begin(self, objective: type[Objective] | None, updates: int) -> list[str]:
        """A stage, from the weights as they are. Returns the parts that its checkpoints must have.

        None stands for RL's objective. A recipe's own is found here, since it may not be picklable.
        """
        recipe, model = self.recipe, self.model
        self.objective = (objective or recipe.objective or PolicyGradient)(recipe, updates)
        self.optimizer = Optimizer(model.trainable, recipe.max_grad_norm, model.team)
        # In RL advantages come last, so that the rewards that others add are credited.
        kinds = dict.fromkeys([*self.objective.annotators, *[Advantages] * (objective is None)])
        self.annotators = [kind(recipe, self.learner) for kind in kinds]
        return list(self._tensors())

    def update(self, episodes: list[Episode], done: int) -> dict[str, Any]:
        """From episodes to new weights, in every stage. Annotators write on the episodes too."""
        objective, batch = self.objective, Batch(episodes, done, self.recipe)
        if not batch.steps:
            return vars(Report()) | {"grad_norm": 0.0}
        metrics: dict[str, Any] = {}
        for annotator in self.annotators:
            metrics |= annotator.annotate(batch) or {}
        minibatches, rate = objective.minibatches(batch), objective.learning_rate(done)
        if len(minibatches) > 1:
            self._keep_old_logprobs(batch, minibatches)
        # In bf16, rounding alone parts the sampler's distribution from the learner's.
        differs = self.recipe.is_off_policy or self.model.dtype != torch.float32
        cap = self.recipe.importance_cap if differs else None
        reports, norms, entropy = [], [], objective.with_entropy
        backward = partial(self.learner.backward, with_entropy=entropy, importance_cap=cap)
        for samples in minibatches:
            reports.append(backward(samples, objective.loss, objective.temperature))
            norms.append(self.optimizer.step(rate))
        return metrics | {
            "loss": finite_mean([report.loss for report in reports] or [0.0]),
            "logprob_gap": max((report.logprob_gap for report in reports), default=0.0),
            "tokens_computed": sum(report.tokens_computed for report in reports),
            "grad_norm": None if None in norms else max(filter(None, norms), default=0.0),
            "learning_rate": rate,
        }

    def save(self, checkpoint: Path) -> None:
        checkpoints.write(checkpoint, self.model, self._tensors())

    def load(self, checkpoint: Path) -> dict[str, Any]:
        """Its weights alone. Returns the loop's state."""
        return checkpoints.load(checkpoint, self.model)

    def resume(self, checkpoint: Path) -> dict[str, Any]:
        state = self.load(checkpoint)
        if self.model.cpu and (kernels := state.get("kernels")):
            self.model.cpu.load_state(kernels)
        read = partial(checkpoints.tensors, checkpoint, team=self.model.team)
        self.optimizer.load_state(read("optimizer"))
        for annotator in self.annotators:
            annotator.load_state(read)
        return state

    def state(self) -> dict[str, Any]:
        """What a checkpoint says of the model, beside its tensors."""
        return {"base": self.fingerprint(), "kernels": self.model.cpu and self.model.cpu.state()}

    def fingerprint(self) -> str:
        return self.model.fingerprint

    def logprobs(self, steps: Sequence[Step], temperature: float) -> list[list[float]]:
        return self.learner.logprobs(steps, temperature)

    def weights(self) -> dict[str, Tensor]:
        """A copy of those that are trained, on the CPU."""
        whole = self.model.team.whole(self.model.weights())
        return {name: weight.to("cpu", copy=True) for name, weight in whole.items()}

    def write_for_server(self, folder: Path) -> None:
        """A PEFT adapter, or without LoRA a Transformers model."""
        if not (weights := self.weights()):
            return
        if adapter := self.model.adapter:
            adapter.peft_config["default"].save_pretrained(folder)
            named = {_PEFT + n.replace(".default.", "."): w for n, w in weights.items()}
            save_file(named, folder / "adapter_model.safetensors")
        else:
            self.model.network.config.save_pretrained(folder)
            named = as_in_files(self.model.network, weights)
            save_file({n: w.contiguous() for n, w in named.items()}, folder / "model.safetensors")

    def _keep_old_logprobs(self, batch: Batch, minibatches: list[list[Sample]]) -> None:
        """Later steps of the optimiser compare with the weights as they are now."""
        trained = {id(sample.step) for samples in minibatches for sample in samples}
        own = [s for s in batch.samples if id(s.step) in trained and "old" not in s.columns]
        rows = self.logprobs([sample.step for sample in own], self.objective.temperature)
        for sample, row in zip(own, rows, strict=True):
            sample.columns["old"] = row

    def _tensors(self) -> dict[str, Tensors]:
        parts = {name: own for one in self.annotators for name, own in one.state().items()}
        return {"optimizer": self.optimizer.state(), **parts}


@dataclass
class WeightSync:
    """Keeps a sampler that has weights of its own up to date with the student."""

    publish: Callable[[int], None] = lambda version: None
    is_behind: bool = True

    def catch_up(self, version: int) -> None:
        """Only just before sampling, since a stage that samples nothing changes weights often."""
        if self.is_behind:
            self.publish(version)
            self.is_behind = False
