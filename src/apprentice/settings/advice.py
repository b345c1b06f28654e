"""Memory and the expert."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from apprentice.settings.declaration import Idle, Mark
from apprentice.settings.learning import AlgorithmSettings
from apprentice.settings.values import Count, Location, NonNegative, Share

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_EXPERTS = "dataset|terminal|openai:.+"
_NO_EXPERT = Idle("there is no expert", lambda r: not r.expert)
_NOT_SAMPLED = Idle("asking is not sampled", lambda r: r.asking != "sampled")
_SAMPLED = Idle("asking is sampled", lambda r: r.asking == "sampled")
_NO_MEMORY = Idle("memory is off", lambda r: not r.memory)
_NEVER_FILLED = Idle(
    "no expert or start_memory fills it", lambda r: not (r.expert or r.start_memory or r.start_from)
)


class AdviceSettings(AlgorithmSettings):
    """Memory and an expert. The agent can pay to ask an expert, and remember the advice for later
    tasks. A stream is a sequence of tasks that share one memory. See [Memory](advice.md)."""

    expert: Annotated[str | Callable[..., Any] | None, Mark.PLAYED] = None
    """Who answers: `dataset` (the task's own), `terminal` (you), `openai:MODEL` or a function."""
    asking: Annotated[Literal["confidence", "sampled"], Mark.FIXED | Mark.PLAYED, _NO_EXPERT] = (
        "confidence"
    )
    """With `confidence`, the agent drafts a reply and asks if it is unsure of it. With `sampled`,
    asking is a tool call that the model learns to make, as in the AGILE paper."""
    advice_cost: Annotated[NonNegative, Mark.PLAYED, _NO_EXPERT] = 0.3
    """How much is taken from the outcome for asking the expert."""
    advice_budget: Annotated[Share | None, Mark.FREE | Mark.SERVED, _NO_EXPERT, _SAMPLED] = None
    """The largest share of its requests on which a served agent may ask."""
    ask_before: Annotated[tuple[str, ...], Mark.FREE | Mark.PLAYED, _NO_EXPERT, _SAMPLED] = ()
    """A list of tools. An agent that is unsure asks before it calls one of them."""
    calibration_limit: Annotated[Count, _NO_EXPERT, _SAMPLED] = 400
    """On how many held-out tasks, at most, the agent's confidence is calibrated."""
    calibrate_every: Annotated[Count, Mark.FREE, _NO_EXPERT, _SAMPLED] = 20
    """After how many updates that is done again. It is also done before every evaluation."""
    advice_cost_range: Annotated[
        tuple[NonNegative, NonNegative] | None, _NO_EXPERT, _NOT_SAMPLED
    ] = None
    """`[lowest, highest]`. Training draws its costs from these and the round numbers between."""
    memory: Annotated[bool, Mark.PLAYED, _NEVER_FILLED] = False
    """Store the expert's advice, and recall it for similar tasks."""
    reflection: Annotated[bool, Mark.PLAYED, _NO_MEMORY] = True
    """After advice, the model writes a general lesson, which is stored and recalled too."""
    question_field: Annotated[str, Mark.PLAYED] = "question"
    """The field with a task's question. Memory searches with it, and a served agent fills it."""
    memory_scope: Annotated[str | None, Mark.PLAYED, _NO_MEMORY] = None
    """A task's field, such as a customer. A task recalls only entries with its own value there."""
    share_lessons: Annotated[bool, Mark.PLAYED, _NO_MEMORY] = False
    """Let lessons, but not answers, be recalled whatever the value of `memory_scope`."""
    memory_entries: Annotated[Count, Mark.PLAYED, _NO_MEMORY] = 1
    """The most answers, and the most lessons, that are recalled for one task."""
    memory_similarity: Annotated[float, Field(ge=-1, lt=1), Mark.PLAYED, _NO_MEMORY] = 0.46
    """An entry is recalled only if its cosine similarity to the question is above this."""
    memory_bonus: Annotated[NonNegative, _NO_MEMORY, _NO_EXPERT, _NOT_SAMPLED] = 0.1
    """The weight of a reward, in training, for asking what a later task will need to know."""
    memory_encoder: Annotated[Location, Mark.MODEL | Mark.PLAYED, _NO_MEMORY] = DEFAULT_ENCODER
    """The sentence-transformers model that measures similarity, as an id or a folder."""
    start_memory: Annotated[Location | None, Mark.PATH | Mark.EVALUATED, _NO_MEMORY] = None
    """A memory file or a run's folder, whose entries the memory starts with, rather than empty."""
    eval_memory: Annotated[Literal["start", "trained"], Mark.EVALUATED, _NO_MEMORY] = "start"
    """Evaluation starts from `start_memory` (`start`) or from training's memory (`trained`)."""
    stream_field: Annotated[str | None, Mark.PLAYED] = None
    """A task's field that names its stream. By default all tasks are in one stream."""
    stream_batch: Annotated[Count, Mark.EVALUATED, _NO_MEMORY] = 1
    """How many tasks of the same stream are evaluated together. More is faster, but they cannot use
    each other's advice."""

    @property
    def has_streams(self) -> bool:
        return self.memory or self.stream_field is not None

    @property
    def reads_terminal(self) -> bool:
        """Whether a person types answers while episodes run."""
        return self.expert == "terminal"

    @property
    def calibrates(self) -> bool:
        """Whether validation tasks are needed, even without `eval_every`."""
        return bool(self.expert) and self.asking == "confidence"

    @property
    def samples_asking(self) -> bool:
        return bool(self.expert) and self.asking == "sampled"

    @property
    def scales_groups(self) -> bool:
        """Scaled by its group's spread, any cost of advice would teach the same thing."""
        return self.scale_advantages and not self.samples_asking

    def _advice_cautions(self) -> Iterator[str]:
        if not self.samples_asking:
            return
        if self.scale_advantages and "scale_advantages" in self.model_fields_set:
            yield "scale_advantages has no effect: it would hide the cost of advice."
        low, high = self.advice_cost_range or (self.advice_cost, self.advice_cost)
        if not low <= self.advice_cost <= high:
            yield "advice_cost, at which the agent is evaluated, lies outside advice_cost_range."

    @model_validator(mode="after")
    def _can_be_advised(self) -> Self:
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
