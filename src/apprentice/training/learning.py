"""All that the loop asks of the weights. On Ray, every rank has one, and gets the same calls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from apprentice.algorithms.losses import likelihood
from apprentice.engine.learning.learner import Learner, token_mean
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model
from apprentice.episode import Episode, Step
from apprentice.recipe import Recipe
from apprentice.runs import checkpoints
from apprentice.training.update import Updater


class Learning:
    updater: Updater
    _imitator: Optimizer

    def __init__(self, recipe: Recipe, model: Model, batch_tokens: int):
        self.recipe, self.model = recipe, model
        self.learner = Learner(model, batch_tokens)

    def fingerprint(self) -> str:
        return self.model.fingerprint

    def load(self, checkpoint: Path) -> dict[str, Any]:
        """Its weights. Returns the loop's state."""
        return checkpoints.load(checkpoint, self.model)

    def begin_imitation(self, file: Path | None, key: str) -> int:
        """Returns how many steps `file` has already made under this key."""
        self._imitator = Optimizer(self.model.trainable, self.recipe.max_grad_norm, self.model.team)
        return checkpoints.load_progress(file, key, self.model, self._imitator) if file else 0

    def imitation_backward(self, steps: Sequence[Step]) -> float:
        return self.learner.backward(token_mean(steps), likelihood, temperature=1.0).loss

    def imitation_step(self, rate: float) -> None:
        self._imitator.step(rate)

    def save_imitation(self, file: Path, key: str, done: int) -> None:
        checkpoints.save_progress(file, key, done, self.model, self._imitator)

    def begin_rl(self) -> list[str]:
        """From the weights as they are. Returns the further parts that a checkpoint must have."""
        vars(self).pop("_imitator", None)
        self.updater = Updater(self.recipe, self.model, self.learner.batch_tokens)
        return list(self.updater.state())

    def update(self, episodes: list[Episode], done: int) -> dict[str, Any]:
        """It fills in the episodes' advantages, too."""
        return self.updater.update(episodes, done)

    def save(self, checkpoint: Path) -> None:
        checkpoints.write(checkpoint, self.model, self.updater.state())

    def resume(self, checkpoint: Path) -> dict[str, Any]:
        state = self.load(checkpoint)
        self.updater.load_state(checkpoint)
        return state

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
            named = {
                f"base_model.model.{n.replace('.default.', '.')}": w for n, w in weights.items()
            }
            save_file(named, folder / "adapter_model.safetensors")
        else:
            self.model.network.config.save_pretrained(folder)
            # Transformers holds some weights, such as experts, in another layout than their files.
            named = revert_weight_conversion(self.model.network, weights)
            save_file({n: w.contiguous() for n, w in named.items()}, folder / "model.safetensors")
