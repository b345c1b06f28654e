"""From a recipe to a model that is ready to play it, with the cheap checks first."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass

import torch

from apprentice.agents.calling import call, episode_scope
from apprentice.agents.env import opened
from apprentice.agents.policy import too_long
from apprentice.agents.tool import schemas
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.engine import loading
from apprentice.engine.allocator import reuse_freed_memory
from apprentice.engine.budgets import budgets_for
from apprentice.engine.model import Model
from apprentice.engine.sampler import Sampler
from apprentice.errors import InfrastructureError, UserError
from apprentice.recipe import Recipe
from apprentice.runs import checkpoints
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task
from apprentice.training import memories
from apprentice.training.episodes import missing_field
from apprentice.training.rollouts import AgentLoop, Rollouts

_OUTAGES_TO_GIVE_UP = 3


@contextmanager
def ready_to_play(
    recipe: Recipe, splits: Splits, planned: Sequence[Task], template: str | None = None
) -> Iterator[Rollouts]:
    """Every `planned` task's first prompt is built and measured before any weights are read."""
    device = loading.choose_device(recipe.device)
    dtype = loading.choose_dtype(recipe.dtype, device)
    if device.type == "cpu":
        reuse_freed_memory()
    config = loading.load_config(recipe.model)
    chat = loading.load_chat(recipe.model, config, recipe.thinking, template)
    recipe = recipe.prepare(splits)
    if not isinstance(recipe, Recipe) or not (recipe.env or recipe.agent):
        raise UserError("prepare must return a recipe with an env or an agent.")
    memories.check(recipe, splits)
    with closing(AgentLoop()) as agents:
        lengths = agents.run(_first_prompt_lengths(recipe, chat, planned))
        context = _Context.of(recipe, loading.context_length(config))
        context.check(lengths)
        # Trainable weights stay in fp32, where small updates are not rounded away.
        stored_as = dtype if recipe.lora_rank else torch.float32
        network = loading.load_network(recipe.model, stored_as, device if recipe.quantize else None)
        model = Model(
            network.to(device),
            chat.template.tokenizer.get_vocab().values(),
            lora_rank=recipe.lora_rank,
            dtype=dtype,
            seed=recipe.seed,
        )
        budgets = budgets_for(model, _extra_copies(recipe), recipe.cache_gb)
        cache_gb = budgets.cache_gb
        capacity = int(cache_gb * 2**30 // model.bytes_per_token)
        if not recipe.cache_gb:  # no more than every episode could fill
            capacity = min(capacity, context.tokens * recipe.max_concurrent_episodes)
        context = context.within(capacity, f"cache_gb={cache_gb:g}")
        context.check(lengths)
        batch_tokens = recipe.batch_tokens or budgets.batch_tokens
        # On a GPU each accepted guess would wait for the card, and the gain there is unmeasured.
        speculates = device.type == "cpu"
        sampler = Sampler(
            model, chat.template.stop_ids, capacity, batch_tokens, speculates=speculates
        )
        yield Rollouts(recipe, chat, sampler, agents, context.for_prompt)


def _extra_copies(recipe: Recipe) -> int:
    """A gradient and two moments, the same again with a critic's own weights, and a reference."""
    return 3 + (4 if recipe.chosen_algorithm.critic else 0) + bool(recipe.kl_weight)


def start_from_earlier_run(recipe: Recipe, model: Model) -> None:
    if recipe.start_from:
        earlier = Run.open(recipe.start_from)
        if (rank := earlier.info["settings"]["lora_rank"]) != recipe.lora_rank:
            raise UserError(f"start_from needs lora_rank={rank}, as {earlier.path} has.")
        checkpoints.load(earlier.checkpoint(), model)


@dataclass(frozen=True)
class _Context:
    """The tightest limit on a prompt and its reply, and what sets it."""

    tokens: int
    cause: str
    for_reply: int

    @classmethod
    def of(cls, recipe: Recipe, model_limit: int | None) -> _Context:
        context = cls(model_limit or 2**31, "the model", recipe.max_turn_tokens)
        return context.within(recipe.max_context_tokens or context.tokens, "max_context_tokens")

    def within(self, tokens: int, cause: str) -> _Context:
        return _Context(tokens, cause, self.for_reply) if tokens < self.tokens else self

    @property
    def for_prompt(self) -> int:
        return self.tokens - self.for_reply

    def check(self, lengths: Sequence[tuple[Task, int]]) -> None:
        limit = f"The context is {self.tokens} tokens, set by {self.cause}."
        if self.for_prompt <= 0:
            raise UserError(
                f"max_turn_tokens={self.for_reply} leaves no room for a prompt. {limit}"
            )
        if misfits := [(task, tokens) for task, tokens in lengths if tokens > self.for_prompt]:
            task, tokens = misfits[0]
            others = f" Nor do {len(misfits) - 1} other tasks." if misfits[1:] else ""
            raise UserError(
                f"Task {task.id!r} does not fit: {too_long(tokens, self.for_prompt)}."
                f"{others} {limit}"
            )


async def _first_prompt_lengths(
    recipe: Recipe, chat: ChatFormat, tasks: Sequence[Task]
) -> list[tuple[Task, int]]:
    if recipe.env is None:  # an agent's prompts cannot be known without running it
        return []
    lengths, outages = [], 0
    for task in {id(task): task for task in tasks}.values():
        try:
            with episode_scope(recipe.tool_timeout):
                async with (
                    asyncio.timeout(recipe.episode_timeout),
                    opened(recipe.env, deepcopy(task.data)) as env,
                ):
                    prompt = Conversation(chat).prompt(await call(env.reset), schemas(env.tools))
        except (InfrastructureError, TimeoutError):
            # Not a fault in the task. Its episodes will be counted, and shown, as unscored.
            if (outages := outages + 1) == _OUTAGES_TO_GIVE_UP:
                break
            continue
        except Exception as error:
            cause = f"{type(error).__name__}: {error}\n{missing_field(error, task)}".strip()
            raise UserError(f"Task {task.id!r} cannot start. {cause}") from error
        lengths.append((task, len(prompt)))
    return lengths
