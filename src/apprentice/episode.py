"""The records that everything shares."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, SupportsFloat

Message = dict[str, Any]
"""A chat message, in the layout that Transformers' chat templates take."""

TaskId = str | int

REFLECTION = "reflection"
"""The role of a step that draws a lesson from advice."""
ASK_EXPERT = "ask_expert"
"""The tool that an agent calls if its asking is sampled."""


class Ending(StrEnum):
    FINISHED = "finished"
    CUT_OFF = "cut_off"  # the last reply reached `max_turn_tokens`
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_CONTEXT = "out_of_context"
    TRUNCATED = "truncated"  # the environment stopped an episode that could have gone on
    TIMEOUT = "timeout"
    ERROR = "error"


class Blame(StrEnum):
    """Whose fault it is that an episode ended with an exception."""

    MODEL = "model"  # the only kind that is scored
    OUTAGE = "outage"
    RECIPE = "recipe"
    GRADER = "grader"  # it raised, and scored no sibling that would show the answer to be at fault


@dataclass(frozen=True)
class Score:
    """An outcome with more to say. Metrics are reported and never trained on."""

    outcome: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    roles: Mapping[str, float] = field(default_factory=dict)
    """Outcomes for the steps of the named roles. Other roles get `outcome`."""


Outcome = float | Score | None


def finite(value: object, name: str) -> float:
    """One NaN would spread to a whole group's advantages, so rewards are checked on entry."""
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


class SharedIds(NamedTuple):
    """The first `kept` ids of a list that other prompts share, and then some of its own."""

    shared: list[int]
    kept: int
    own: list[int]

    def whole(self) -> list[int]:
        ids = self.shared[: self.kept]
        ids += self.own
        return ids


@dataclass
class Draft:
    """A reply at which the agent could hand its task to the expert."""

    kind: str
    signs: dict[str, float]
    """What the confidence was drawn from."""
    confidence: float
    """The outcome that the episode could expect without help."""
    is_replaced: bool = False
    """The agent got the expert's reply in its place."""


@dataclass
class Step:
    """What the model saw and what it sampled. The ids are the record; `text` is a view."""

    prompt_ids: list[int]
    """An episode's steps hold their common start once, and each read then makes a new list."""
    action_ids: list[int]
    logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    role: str = "agent"
    version: int = 0
    """How many updates the sampling weights had been through."""
    state: str = ""
    """Steps of one group with equal states faced the same situation."""
    cut_off: bool = False
    text: str = ""
    values: list[float] = field(default_factory=list)
    """The critic's, for the context just before each action token."""
    token_rewards: list[float] = field(default_factory=list)
    """The part of `rewards` that belongs to single action tokens, such as a KL penalty."""
    called: list[str] = field(default_factory=list)
    """The names of the tools in its well-formed calls."""
    malformed: int = 0
    """How many of its calls could not be read, or did not fit their tools."""
    message: Message | None = None
    """The reply as a message. Steps of format 1 have none."""
    place: int = 0
    """How many messages stood before it in its prompt."""
    draft: Draft | None = None

    @property
    def is_replaced(self) -> bool:
        return bool(self.draft and self.draft.is_replaced)

    @property
    def leaves_reply_cut_off(self) -> bool:
        return self.cut_off and not self.is_replaced

    @property
    def reward(self) -> float:
        return math.fsum(self.rewards.values())

    def add_reward(self, value: float, name: str) -> None:
        if name == "outcome":
            raise ValueError('"outcome" is not a process reward: return it as the outcome')
        self.rewards[name] = self.rewards.get(name, 0.0) + finite(value, f"reward {name!r}")

    def hold_prompt(self, ids: list[int] | SharedIds) -> None:
        vars(self)["prompt_ids"] = ids

    def _prompt(self) -> list[int]:
        ids: list[int] | SharedIds = vars(self)["prompt_ids"]
        return ids.whole() if isinstance(ids, SharedIds) else ids


# Within the class, `dataclass` would take the property for the field's default.
Step.prompt_ids = property(Step._prompt, Step.hold_prompt)  # type: ignore[assignment]


@dataclass
class Consultation:
    """One question to the expert."""

    cost: float
    role: str
    answer: str | None = None
    """None if the expert failed."""
    lesson: str = ""
    is_final: bool = True
    """No reply came after it, so its answer is the answer to the task."""


@dataclass
class Episode:
    task_id: TaskId
    steps: list[Step] = field(default_factory=list)
    outcome: float | None = None
    """None when the episode could not be scored. It then takes no part in training."""
    ending: Ending = Ending.FINISHED
    group: int = 0
    """Episodes of one batch with equal groups are attempts at the same task."""
    messages: list[Message] = field(default_factory=list)
    """The last step's conversation, with its reply."""
    metrics: dict[str, float] = field(default_factory=dict)
    role_outcomes: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    error_type: str = ""
    """The name of the exception's class."""
    blame: Blame | None = None
    next_prompt_ids: list[int] = field(default_factory=list)
    """Where the episode would have gone on, if a limit that is no part of the task stopped it."""
    next_value: float = 0.0
    """The critic's value of that prompt."""
    consultations: list[Consultation] = field(default_factory=list)

    @property
    def actions(self) -> list[Step]:
        """The steps that acted on the task, which a reflection does not."""
        return [step for step in self.steps if step.role != REFLECTION]

    @property
    def last_action(self) -> Step | None:
        return next(reversed(self.actions), None)

    @property
    def answer(self) -> str:
        """The last reply, which is the expert's if they gave it."""
        if self.consultations and (last := self.consultations[-1]).is_final:
            return last.answer or ""
        return self.last_action.text if self.last_action else ""

    @property
    def outcome_before_costs(self) -> float:
        """What the grader gave, before the agent paid for its questions."""
        return round((self.outcome or 0.0) + sum(asked.cost for asked in self.consultations), 12)

    @property
    def has_failed(self) -> bool:
        return self.outcome is None or self.error is not None

    @property
    def uses_tools(self) -> bool:
        """Whether it called any tool but the expert."""
        return any(name != ASK_EXPERT for step in self.steps for name in step.called)

    @property
    def reward(self) -> float | None:
        """The outcome plus every step's rewards."""
        if self.outcome is None:
            return None
        return math.fsum([self.outcome, *(step.reward for step in self.steps)])

    def score(self, outcome: Outcome) -> None:
        """Each part changes only itself. A metric that is no finite number is left out."""
        score = outcome if isinstance(outcome, Score) else Score(outcome)
        for name, value in score.metrics.items():
            with suppress(ValueError):
                self.metrics[name] = finite(value, name)
        self.role_outcomes |= {k: finite(v, f"role {k!r}") for k, v in score.roles.items()}
        self.outcome = None if score.outcome is None else finite(score.outcome, "the outcome")


def by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences, as of ids, have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # slices compare at C speed, which beats a loop over the ids
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
