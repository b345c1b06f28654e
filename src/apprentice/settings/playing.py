"""The model, how it plays an episode, and how it is evaluated."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from apprentice.settings.declaration import Group, Idle, Mark
from apprentice.settings.values import Count, Location, NonNegative, Part, Positive, Share, Whole

_APPENDING = Idle("with context=append", lambda r: r.context == "append", refused=True)
_OWN_EVAL_TASKS = Idle("there are eval_tasks", lambda r: r.eval_tasks is not None)
_NO_VALIDATION = Idle(
    "eval_every is 0 and no confidence is calibrated", lambda r: not (r.eval_every or r.calibrates)
)
_NO_EVAL_TASKS = Idle("there are no eval_tasks", lambda r: r.eval_tasks is None)
_LENT = Idle("validate_on is eval_tasks", lambda r: r.validate_on == "eval_tasks" and r.eval_tasks)


class ModelSettings(Group):
    """Model. By default only a LoRA adapter is trained: a few small matrices added to the model."""

    model: Annotated[Location, Mark.MODEL | Mark.PLAYED]
    """A Hugging Face id or a folder. Code from the Hub is never run, and without a network the
    cached copy is used. `apprentice eval` also takes `openai:MODEL`."""
    start_from: Annotated[Location | None, Mark.PATH | Mark.EVALUATED] = None
    """An earlier run's folder. Begin with its latest weights, its held-out tasks and its memory."""
    thinking: Annotated[bool | None, Mark.FIXED | Mark.PLAYED] = None
    """Sets `enable_thinking` in chat templates that have it. By default the template decides."""
    lora_rank: Annotated[Whole, Mark.FIXED | Mark.PLAYED] = 16
    """The size of the adapter on every linear layer. Alpha is twice this. 0 trains all weights."""
    role_adapters: Annotated[tuple[str, ...], Mark.FIXED | Mark.PLAYED] = ()
    """A list of the [roles](environments.md) that each get an adapter of their own."""
    quantize: Annotated[bool, Mark.FIXED | Mark.PLAYED] = False
    """Keep the model under the adapter in 4 bits (NF4), to save space. Needs `make install-all`."""
    seed: Annotated[Whole, Mark.EVALUATED] = 0
    """Seeds the order of the tasks, the sampling of replies and the adapter's first weights."""

    @model_validator(mode="after")
    def _has_its_adapters(self) -> Self:
        if self.quantize and not self.lora_rank:
            raise ValueError("quantize needs LoRA, since 4-bit weights cannot be trained.")
        if "agent" in self.role_adapters:
            raise ValueError("The role agent has the first adapter. Name only the others.")
        return self


class EpisodeSettings(Group):
    """Episodes. An episode is one attempt at a task. See [Recipes](recipes.md)."""

    temperature: Positive = 1.0
    """How randomly replies are sampled in training, and by `apprentice eval --k`. The learner's
    log-probabilities use it too. There is no top-k or top-p."""
    max_turns: Annotated[Count | None, Mark.PLAYED] = None
    """The most replies in an episode. By default 8 with an `env`, and 256 with an `agent`."""
    max_turn_tokens: Annotated[Count, Mark.PLAYED] = 256
    """The most tokens in one reply."""
    max_context_tokens: Annotated[Count | None, Mark.PLAYED] = None
    """The most tokens in a prompt and its reply together. By default the model's own limit."""
    context: Annotated[Literal["append", "window", "summarize"], Mark.PLAYED] = "append"
    """What the model sees of an `env`'s conversation: all of it (`append`), the opening and the
    last turns (`window`), or those and its own summary of the rest (`summarize`)."""
    context_turns: Annotated[Count, Mark.PLAYED, _APPENDING] = 4
    """How many of the last turns `window` and `summarize` keep."""
    tool_timeout: Annotated[Positive, Mark.FREE | Mark.PLAYED] = 60.0
    """How many seconds one call of a tool or a grader may take."""
    episode_timeout: Annotated[Positive, Mark.FREE | Mark.PLAYED] = 1800.0
    """How many seconds an episode may take, not counting the model's time or waits in a queue."""
    max_unscored: Annotated[Share, Mark.FREE | Mark.EVALUATED] = 0.5
    """The run stops if more than this share of the episodes fail or cannot be scored."""
    failure_outcome: Annotated[float, Mark.EVALUATED] = 0.0
    """The outcome of an episode that the model made fail, as when its reply crashes your agent."""
    failure_cost: NonNegative = 0.5
    """In training, such an episode is put this far below the worst other attempt at its task."""

    @model_validator(mode="after")
    def _leaves_room_for_a_prompt(self) -> Self:
        if self.max_context_tokens and self.max_context_tokens <= self.max_turn_tokens:
            raise ValueError("max_context_tokens must be larger than max_turn_tokens.")
        return self


class EvaluationSettings(Group):
    """Evaluation. The agent is scored before and after training, on tasks it never trains on."""

    eval_share: Annotated[Part, Mark.EVALUATED, _OWN_EVAL_TASKS] = 0.1
    """The share of `tasks` that is held out for evaluation."""
    eval_limit: Annotated[Count | None, Mark.EVALUATED] = None
    """Evaluate on this many tasks, not on all. The sample is the same for every `seed`. With
    [streams](advice.md), it is the start of each stream."""
    eval_temperature: Annotated[NonNegative, Mark.PLAYED] = 0.0
    """How randomly evaluation and serving sample. 0 always takes the likeliest token."""
    eval_every: Annotated[Whole, Mark.FREE] = 0
    """Score validation tasks after every so many updates, to find the best checkpoint. 0 is off.
    A resume may change the number, but cannot switch it on or off."""
    validation_share: Annotated[Part, _NO_VALIDATION, _LENT] = 0.1
    """The share of the training tasks that is held out for validation, up to `eval_limit` tasks.
    An agent with an expert is [calibrated](advice.md#when-the-agent-asks) on them too."""
    validate_on: Annotated[
        Literal["tasks", "eval_tasks"], Mark.EVALUATED, _NO_VALIDATION, _NO_EVAL_TASKS
    ] = "tasks"
    """Where validation tasks come from. With `eval_tasks`, up to about half of those, or of their
    streams, are set aside for it, and are never scored."""
