"""What an agent can do beside acting, such as remembering. The loop knows no ability by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from apprentice.agents.policy import Policy, Turn
from apprentice.episode import Episode
from apprentice.tasks import Splits, Task

Sign = tuple[str, str, Callable[[Episode], float]]
"""A kind of trouble, what to say about it, and how well an episode shows it."""


@dataclass(frozen=True)
class Briefed(Task):
    briefings: Mapping[str, Any]
    """By the ability's name. They travel to Ray's workers, so they must be picklable."""


class Demonstration(NamedTuple):
    task: Task
    episode: Episode
    turns: list[Turn]


class Ability:
    """Every method has a default that does nothing.

    Each process that plays episodes makes its own copy, and calls only `wrap` and `review` on it.
    So all that an episode may know of the ability's state must be in its briefing.
    """

    is_sequential = False
    """Whether what one task teaches changes the next, so that demonstrations must go in order."""

    def __init__(self, recipe: Any):
        self.recipe = recipe

    @property
    def name(self) -> str:
        return type(self).__name__

    # Around each episode, in this order.

    def brief(self, tasks: Sequence[Task], training_key: object) -> Sequence[Any]:
        """What each task's episodes are told. In training, the key is a seed for random choices."""
        return [None] * len(tasks)

    def wrap(self, policy: Policy, briefing: Any) -> Policy:
        """The policy that the agent gets, usually a `PolicyWrapper`."""
        return policy

    def review(self, episode: Episode) -> None:
        """The agent has returned, and its group is not yet scored."""

    def settle(self, episode: Episode) -> None:
        """The episode is scored. Charge for what it used."""

    def learn(self, episodes: Sequence[Episode]) -> None:
        """From a batch. An evaluation calls it on its own copy, and before it calls `settle`."""

    # These get the `Player`, and the number of updates that its weights have been through.

    def follow_up(
        self, player: Any, episodes: Sequence[Episode], key: object, version: int
    ) -> None:
        """Play more, and add to a batch of training episodes, before they are learned from."""

    def calibrate(self, player: Any, tasks: Sequence[Task], version: int) -> bool:
        """Measure itself on validation tasks, before it is evaluated. Say if its state changed."""
        return False

    # Its state.

    def check(self, splits: Splits) -> None:
        """Raise a `UserError` for what would stop it, before any weights are read."""

    def begin(self, tasks: Sequence[Task]) -> None:
        """Training on these tasks begins, or goes on after `load`. `eval` and `serve` skip it."""

    def save(self, checkpoint: Path) -> None:
        """Write files into the folder."""

    def load(self, checkpoint: Path) -> None:
        """Read what `save` wrote."""

    def damage(self, checkpoint: Path) -> str | None:
        """Why `load` would fail. Training then resumes from the checkpoint before."""
        return None

    def for_evaluation(self, tasks: Sequence[Task]) -> Self:
        """A copy, so that nothing that held-out tasks teach reaches training."""
        return deepcopy(self, {id(self.recipe): self.recipe})

    def batches(self, tasks: Sequence[Task]) -> Iterable[Sequence[Task]]:
        """An evaluation's tasks, in parts that it learns from one after another."""
        return [tasks]

    # What it adds to a run. These get the `Player`, a metric's `Change` and the `Run`.

    def demonstrate(self, player: Any, shown: Sequence[Demonstration], key: int) -> None:
        """Add steps that show its use to the demonstrator's episodes."""

    def report(self, player: Any, tasks: Sequence[Task], version: int) -> dict[str, Any]:
        """What an evaluation's copy adds to its score, such as `baselines` to beat and `notes`."""
        return {}

    def signs(self, change: Callable[[str], Any]) -> Iterator[Sign]:
        """Trouble that shows in how a metric has changed during training."""
        return iter(())

    def plot(self, run: Any, splits: Splits) -> None:
        """Add pictures to a finished run."""


def briefing_of(task: Task, name: str) -> Any:
    return task.briefings.get(name) if isinstance(task, Briefed) else None


def with_briefing(task: Task, name: str, briefing: Any) -> Briefed:
    others = task.briefings if isinstance(task, Briefed) else {}
    return Briefed(task.id, task.data, {**others, name: briefing})


def brief(
    abilities: Iterable[Ability], tasks: Sequence[Task], training_key: object = None
) -> list[Task]:
    for ability in abilities:
        pairs = zip(tasks, ability.brief(tasks, training_key), strict=True)
        tasks = [with_briefing(task, ability.name, briefing) for task, briefing in pairs]
    return list(tasks)


def wrap(abilities: Iterable[Ability], policy: Policy, task: Task) -> Policy:
    """The last ability is outermost. One that has not briefed the task takes no part."""
    for ability in abilities:
        if isinstance(task, Briefed) and ability.name in task.briefings:
            policy = ability.wrap(policy, task.briefings[ability.name])
    return policy


def of_checkpoint(abilities: Iterable[Ability], checkpoint: Path) -> list[Ability]:
    """New ones of the same kinds, as they were saved."""
    saved = [type(ability)(ability.recipe) for ability in abilities]
    for ability in saved:
        ability.load(checkpoint)
    return saved
