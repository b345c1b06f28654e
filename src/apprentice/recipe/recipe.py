"""A recipe: the settings, with the tasks and the code that they apply to."""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, PrivateAttr, SkipValidation, model_validator

from apprentice.agents.env import EnvFactory
from apprentice.agents.policy import Policy
from apprentice.algorithms.catalogue import ADVANTAGE_SETTINGS, ALGORITHMS, Algorithm
from apprentice.chat.messages import ToolCall
from apprentice.core.redaction import known_secrets, secrets_in
from apprentice.episode import Episode, Outcome
from apprentice.errors import UserError
from apprentice.recipe.splitting import split_tasks
from apprentice.settings import Settings
from apprentice.settings.declaration import Group, Idle, Mark, declared, marked
from apprentice.tasks import Splits
from apprentice.tasks.sources import is_table, records_in

Record = dict[str, Any]
DemonstratedReply = str | ToolCall | list[ToolCall]
TaskMaker = Callable[[str], Record | Awaitable[Record]]
_PLAYS, _SCORES = Mark.CODE | Mark.PLAYED, Mark.CODE | Mark.EVALUATED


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


class TasksAndCode(Group):
    """Tasks and code. A recipe needs `tasks`, and an `env` or an `agent`. Functions and classes are
    given in the recipe file, not with `--set`. See [Recipes](recipes.md)."""

    tasks: Annotated[Sources, Mark.SOURCE | Mark.EVALUATED]
    """What to train on: a list of JSON objects, files of them, or an `hf:` data set."""
    eval_tasks: Annotated[Sources | None, Mark.SOURCE | Mark.EVALUATED] = None
    """What to evaluate on, in the same forms. By default a share of `tasks` is held out."""
    reader: Annotated[Callable[[str], Iterable[Record]] | None, _SCORES] = None
    """A function that reads the tasks from one source, for files in a layout of your own."""
    train_on: Annotated[Callable[[Record], bool] | None, Mark.CODE] = None
    """A function that says whether to train on a task. Held-out tasks are all kept."""
    env: Annotated[EnvFactory | None, _PLAYS] = None
    """A function from a task to its environment, which prompts the model and scores its replies."""
    agent: Annotated[Callable[[Policy, Record], Awaitable[Outcome]] | None, _PLAYS] = None
    """In place of `env`: an async function `agent(policy, task)` that returns the outcome."""
    score_group: Annotated[Callable[[Record, list[Episode]], Any] | None, _SCORES] = None
    """A function `(task, episodes)` that scores a task's episodes together, as in a ranking."""
    demonstrator: Annotated[Callable[..., Iterable[DemonstratedReply]] | None, Mark.CODE] = None
    """A function that gives good replies for a task, for the model to imitate before RL."""
    demonstrations: Annotated[Sources | None, Mark.SOURCE] = None
    """Files of conversations, for the model to imitate before RL."""
    advantage: Annotated[Callable[..., Any] | None, Mark.CODE] = None
    """A function `(group, settings)` that replaces the algorithm's advantages."""
    loss: Annotated[Callable[..., Any] | None, Mark.CODE] = None
    """A function `(actions, settings)` that replaces the algorithm's loss."""
    objective: Annotated[Callable[..., Any] | None, Mark.CODE] = None
    """A subclass of `Objective`, which replaces the whole objective of RL. See
    [Contributing](contributing.md)."""
    abilities: Annotated[tuple[Callable[..., Any], ...], _PLAYS] = ()
    """Subclasses of `apprentice.Ability`. Each wraps the policy that episodes are played with. See
    [Contributing](contributing.md)."""
    task_from_question: Annotated[TaskMaker | None, Mark.CODE | Mark.SERVED] = None
    """A function from a caller's question to the task's other fields, for [serving](serving.md)."""


SOURCE_SETTINGS = marked(TasksAndCode, Mark.SOURCE)
_ONLY_FOR_LEARNING = {*marked(TasksAndCode, Mark.CODE)} - {*marked(TasksAndCode, Mark.PLAYED)}


class Origin(NamedTuple):
    file: Path | None = None
    """Where a recipe was loaded from. One made in a notebook has no file."""
    source: bytes = b""
    code_digest: str | None = None
    changed: frozenset[str] = frozenset()
    """The settings that are no longer those of the file."""
    run_folder: Path | None = None
    """The stored run whose split it keeps."""


class Recipe(Settings, TasksAndCode):
    """What to train, on which tasks, and how to score them.

    A subclass may add settings of its own, which `--set` then takes too, and override `prepare`.
    """

    # Reading docstrings needs a class's source, which a recipe sent to a worker may not have.
    model_config = ConfigDict(use_attribute_docstrings=False)

    _origin: Origin = PrivateAttr(Origin())

    def prepare(self, splits: Splits) -> Self:
        """The recipe to run, once the settings are final and the tasks are read."""
        return self

    @property
    def origin(self) -> Origin:
        return self._origin

    def with_origin(self, origin: Origin) -> Self:
        (own := self.model_copy())._origin = origin
        return own

    def of_run(self, folder: Path | None) -> Self:
        return self.with_origin(self._origin._replace(run_folder=folder))

    def with_settings(self, **changes: Any) -> Self:
        new, origin = super().with_settings(**changes), self._origin
        differing = {name for name in changes if _differ(getattr(new, name), getattr(self, name))}
        return new.with_origin(origin._replace(changed=origin.changed | differing))

    def code_from_python(self) -> list[str]:
        """The functions that episodes are played with, and that are not those of its file."""
        names = self._origin.changed - _ONLY_FOR_LEARNING if self._origin.file else ()
        always = ("score_group", "abilities")
        return sorted(name for name in names if name in always or callable(getattr(self, name)))

    def plain_settings(self) -> dict[str, Any]:
        """The settings that are JSON data and no secret, a subclass's included."""
        kept = {k for k, value in self._data_settings.items() if not list(secrets_in(k, value))}
        try:
            return self.model_dump(mode="json", include=kept)
        except ValueError as error:
            raise UserError(f"A setting must be JSON data or a function: {error}") from None

    def secret_values(self) -> list[str]:
        return known_secrets(self._data_settings)

    @property
    def _data_settings(self) -> dict[str, Any]:
        return {k: v for k, v in self if k not in TasksAndCode.model_fields and not callable(v)}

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
    def chosen_algorithm(self) -> Algorithm:
        named = ALGORITHMS[self.algorithm]
        if self.advantage:  # it may read any of them
            named = replace(named, advantage=self.advantage, reads=ADVANTAGE_SETTINGS)
        return replace(named, loss=self.loss or named.loss)

    def _set_in_vain(self, refused: bool) -> dict[str, str]:
        """The settings that differ from their defaults to no effect, each with the first reason."""
        reasons: dict[str, str] = {}
        for name, idle in declared(Recipe, Idle):
            is_set = getattr(self, name) != Recipe.model_fields[name].default
            if is_set and idle.refused == refused and idle.when(self):
                reasons.setdefault(name, idle.reason.format(algorithm=self.algorithm))
        return reasons

    def cautions(self) -> Iterator[str]:
        """Settings that are valid, but do nothing in this run."""
        for name, reason in self._set_in_vain(refused=False).items():
            yield f"{name} has no effect, since {reason}."
        yield from self._advice_cautions()
        if self.critic_warmup >= self.updates > 0:
            yield "critic_warmup takes up all the updates, so the policy will not change."
        compares = not (self.advantage or self.objective or self.chosen_algorithm.critic)
        if self.group_size == 1 and compares and self.algorithm != "reinforce++":
            yield f"With group_size=1, {self.algorithm} has nothing to compare and learns nothing."

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        prepares = self.overrides_prepare
        if (self.env and self.agent) or not (self.env or self.agent or prepares):
            raise ValueError("A recipe needs exactly one of env and agent.")
        if self.imitation_examples and not (self.demonstrator or self.demonstrations or prepares):
            raise ValueError("imitation_examples needs a demonstrator or demonstrations.")
        if self.agent and self.context != "append":
            raise ValueError("context is for an env. An agent chooses its own messages.")
        if self.algorithm not in ALGORITHMS:
            raise ValueError(
                f"No algorithm {self.algorithm!r}. Choose from {', '.join(ALGORITHMS)}."
            )
        for name, reason in self._set_in_vain(refused=True).items():
            raise ValueError(f"{name} has no effect {reason}.")
        return self
