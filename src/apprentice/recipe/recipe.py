"""A recipe: the settings, with the tasks and the code that they apply to."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, SkipValidation, model_validator

from apprentice.agents.env import EnvFactory
from apprentice.agents.policy import Policy
from apprentice.algorithms.catalogue import (
    ADVANTAGE_SETTINGS,
    ALGORITHMS,
    Algorithm,
    unused_settings,
)
from apprentice.chat.messages import ToolCall
from apprentice.core.redaction import known_secrets, secrets_in
from apprentice.episode import Episode, Outcome
from apprentice.errors import UserError
from apprentice.recipe.splitting import split_tasks
from apprentice.settings import Settings
from apprentice.tasks import Splits
from apprentice.tasks.sources import is_table, records_in

Record = dict[str, Any]
DemonstratedReply = str | ToolCall | list[ToolCall]


def _as_list(value: object) -> list[Any]:
    if is_table(value):
        return records_in(value)
    if isinstance(value, Mapping) or not isinstance(value, Iterable | os.PathLike):
        raise ValueError("give a list of JSON objects, or one or more files")
    items = [value] if isinstance(value, str | os.PathLike) else value
    parts = (records_in(item) if is_table(item) else [item] for item in items)
    return [os.fspath(i) if isinstance(i, os.PathLike) else i for part in parts for i in part]


def _differ(new: object, old: object) -> bool:
    try:
        return bool(new is not old and new != old)
    except ValueError:  # arrays
        return True


Sources = Annotated[SkipValidation[Any], BeforeValidator(_as_list)]
"""Records, files and `hf:` data sets. One of them is kept as a list of one."""

SOURCE_SETTINGS = ("tasks", "eval_tasks", "demonstrations")
_CODE_SETTINGS = """env agent score_group reader demonstrator advantage loss objective abilities
task_from_question""".split()
_ONLY_FOR_LEARNING = ("demonstrator", "advantage", "loss", "objective")
_EXPERTS = "dataset|terminal|openai:.+"
_MEMORY_SETTINGS = """reflection question_field memory_scope share_lessons memory_entries
memory_similarity memory_bonus memory_encoder start_memory eval_memory stream_batch""".split()


class Recipe(Settings):
    """What to train, on which tasks, and how to score them.

    A subclass may add settings of its own, which `--set` then takes too, and override `prepare`.
    """

    tasks: Sources
    eval_tasks: Sources | None = None
    reader: Callable[[str], Iterable[Record]] | None = None
    env: EnvFactory | None = None
    agent: Callable[[Policy, Record], Awaitable[Outcome]] | None = None
    score_group: Callable[[Record, list[Episode]], Any] | None = None
    demonstrator: Callable[..., Iterable[DemonstratedReply]] | None = None
    demonstrations: Sources | None = None
    advantage: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    objective: Callable[..., Any] | None = None
    abilities: tuple[Callable[..., Any], ...] = ()
    task_from_question: Callable[[str], Record | Awaitable[Record]] | None = None

    _file: Path | None = PrivateAttr(None)
    _source: bytes = PrivateAttr(b"")
    _code: str | None = PrivateAttr(None)
    _run: Path | None = PrivateAttr(None)
    _changed: frozenset[str] = PrivateAttr(frozenset())

    def prepare(self, splits: Splits) -> Self:
        """The recipe to run, once the settings are final and the tasks are read."""
        return self

    @property
    def file(self) -> Path | None:
        """Where the recipe was loaded from. One made in a notebook has no file."""
        return self._file

    @property
    def file_as_loaded(self) -> bytes:
        return self._source

    @property
    def code_digest(self) -> str | None:
        return self._code

    @property
    def run_folder(self) -> Path | None:
        """The stored run whose split it keeps."""
        return self._run

    def of_run(self, folder: Path | None) -> Self:
        own = self.with_settings()
        own._run = folder
        return own

    def with_settings(self, **changes: Any) -> Self:
        changed = super().with_settings(**changes)
        changed._file, changed._source = self._file, self._source
        changed._code, changed._run = self._code, self._run
        differing = {
            name for name in changes if _differ(getattr(changed, name), getattr(self, name))
        }
        changed._changed = self._changed | differing
        return changed

    def changes_from_file(self) -> dict[str, Any]:
        """The settings that are no longer those of its file."""
        return {name: getattr(self, name) for name in self._changed}

    def code_from_python(self) -> list[str]:
        """The functions that episodes are played with, and that are not those of its file."""
        changes = self.changes_from_file() if self.file else {}
        return sorted(
            name
            for name, value in changes.items()
            if (callable(value) or name in ("score_group", "abilities"))
            and name not in _ONLY_FOR_LEARNING
        )

    def plain_settings(self) -> dict[str, Any]:
        """The settings that are JSON data and no secret, a subclass's included."""
        kept = {
            name for name, value in self._data_settings.items() if not list(secrets_in(name, value))
        }
        try:
            return self.model_dump(mode="json", include=kept)
        except ValueError as error:
            raise UserError(f"A setting must be JSON data or a function: {error}") from None

    def secret_values(self) -> list[str]:
        return known_secrets(self._data_settings)

    @property
    def _data_settings(self) -> dict[str, Any]:
        others = (*SOURCE_SETTINGS, *_CODE_SETTINGS)
        return {name: value for name, value in self if name not in others and not callable(value)}

    def split_tasks(self) -> Splits:
        return split_tasks(self)[0]

    def splits_to_prepare(self) -> Splits:
        """Away from the loop, only a recipe that builds something from its tasks needs them."""
        return self.split_tasks() if self.overrides_prepare else Splits([], [], [], [])

    @property
    def overrides_prepare(self) -> bool:
        return type(self).prepare is not Recipe.prepare

    @property
    def imitates(self) -> bool:
        return bool(self.demonstrator or self.demonstrations) and self.imitation_examples != 0

    @property
    def turn_limit(self) -> int:
        # An `agent` decides for itself when to stop, so by default only a runaway is stopped.
        return self.max_turns or (256 if self.agent else 8)

    @property
    def rl_rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora_rank else 1e-6)

    @property
    def critic_rate(self) -> float:
        return self.critic_learning_rate or (2e-4 if self.lora_rank else 1e-5)

    @property
    def chosen_algorithm(self) -> Algorithm:
        named = ALGORITHMS[self.algorithm]
        return replace(
            named, advantage=self.advantage or named.advantage, loss=self.loss or named.loss
        )

    @property
    def chosen_kl_estimator(self) -> str:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")

    @property
    def imitation_rate(self) -> float:
        return self.imitation_learning_rate or (5e-4 if self.lora_rank else 2e-5)

    def cautions(self) -> Iterator[str]:
        """Settings that are valid, but do nothing in this run."""
        idle = {}
        if self.eval_tasks is not None:
            idle["eval_share"] = "there are eval_tasks"
        if not self.eval_every:
            idle["validation_share"] = "eval_every is 0"
        if not (self.demonstrator or self.demonstrations):
            names: tuple[str, ...] = (
                "imitation_epochs",
                "imitation_batch_size",
                "imitation_learning_rate",
            )
            idle |= dict.fromkeys(names, "there is nothing to imitate")
        if not self.expert:
            names = ("advice_cost", "advice_cost_range", "memory_bonus")
            idle |= dict.fromkeys(names, "there is no expert")
        if not self.curriculum:
            idle["curriculum_field"] = "curriculum is off"
        if not self.is_off_policy:
            idle["importance_cap"] = "every sample is fresh"
        if not self.memory:
            idle |= dict.fromkeys(_MEMORY_SETTINGS, "memory is off")
        if self.memory and not (self.expert or self.start_memory or self.start_from):
            idle["memory"] = "no expert or start_memory fills it"
        if self.expert and self.scale_advantages and "scale_advantages" in self.model_fields_set:
            yield "scale_advantages has no effect: with an expert it would hide the cost of advice."
        low, high = self.advice_cost_range or (self.advice_cost, self.advice_cost)
        if not low <= self.advice_cost <= high:
            yield "advice_cost, at which the agent is evaluated, lies outside advice_cost_range."
        for name, reason in idle.items():
            if getattr(self, name) != Settings.model_fields[name].default:
                yield f"{name} has no effect, since {reason}."
        if self.critic_warmup >= self.updates > 0:
            yield "critic_warmup takes up all the updates, so the policy will not change."
        compares = not (self.advantage or self.chosen_algorithm.critic)
        if self.group_size == 1 and compares and self.algorithm != "reinforce++":
            yield f"With group_size=1, {self.algorithm} has nothing to compare and learns nothing."

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        prepares = self.overrides_prepare
        if (self.env and self.agent) or not (self.env or self.agent or prepares):
            raise ValueError("A recipe needs exactly one of env and agent.")
        if self.imitation_examples and not (self.demonstrator or self.demonstrations or prepares):
            raise ValueError("imitation_examples needs a demonstrator or demonstrations.")
        if self.max_context_tokens and self.max_context_tokens <= self.max_turn_tokens:
            raise ValueError("max_context_tokens must be larger than max_turn_tokens.")
        if self.agent and self.context != "append":
            raise ValueError("context is for an env. An agent chooses its own messages.")
        if self.quantize and not self.lora_rank:
            raise ValueError("quantize needs LoRA, since 4-bit weights cannot be trained.")
        if self.role_adapters and (not self.lora_rank or self.quantize or self.vllm_url):
            raise ValueError("role_adapters needs LoRA, and cannot go with quantize or vllm_url.")
        if "agent" in self.role_adapters:
            raise ValueError("The role agent has the first adapter. Name only the others.")
        if self.curriculum and (self.memory or self.group_size == 1):
            raise ValueError(
                "curriculum needs groups to compare, and would break a memory's streams."
            )
        if isinstance(self.expert, str) and not re.fullmatch(_EXPERTS, self.expert):
            raise ValueError(
                f"No expert {self.expert!r}. Give dataset, terminal, openai:MODEL or a function."
            )
        if self.advice_cost_range and self.advice_cost_range[0] > self.advice_cost_range[1]:
            raise ValueError("advice_cost_range is [lowest, highest].")
        return self

    @model_validator(mode="after")
    def _can_be_spread(self) -> Self:
        if self.quantize and (self.workers > 1 or self.vllm_url):
            raise ValueError("quantize cannot go with several workers or vllm_url.")
        if self.expert == "terminal" and self.rollout_workers:
            raise ValueError("Rollout workers cannot ask at the terminal. Set rollout_workers=0.")
        if 0 < (self.max_concurrent_episodes or 0) < self.rollout_actors:
            raise ValueError("max_concurrent_episodes is less than one for each rollout worker.")
        return self

    @model_validator(mode="after")
    def _suits_its_algorithm(self) -> Self:
        if self.algorithm not in ALGORITHMS:
            raise ValueError(
                f"No algorithm {self.algorithm!r}. Choose from {', '.join(ALGORITHMS)}."
            )
        for name, reason in unused_settings(self, self.chosen_algorithm).items():
            read_by_own_code = self.advantage and name in ADVANTAGE_SETTINGS
            if getattr(self, name) != Settings.model_fields[name].default and not read_by_own_code:
                raise ValueError(f"{name} has no effect {reason}.")
        if self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no gradient on average. Use it with kl_in=reward.")
        if self.minibatches > self.tasks_per_update:
            raise ValueError("minibatches cannot exceed tasks_per_update: a group stays whole.")
        return self
