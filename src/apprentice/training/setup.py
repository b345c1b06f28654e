"""From a recipe to a model that is ready to play it, with the cheap checks first."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from apprentice.advice import memories
from apprentice.checks.references import REFUSED, broken_references
from apprentice.engine.allocator import reuse_freed_memory
from apprentice.engine.budgets import budgets_for
from apprentice.engine.model import Model
from apprentice.engine.sampling.sampler import Sampler
from apprentice.engine.weights import loading
from apprentice.errors import UserError
from apprentice.models.openai_client import PREFIX
from apprentice.recipe import Recipe
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.context_length import Context, first_prompt_lengths
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.tasks import Splits, Task
from apprentice.training.learning import Learning
from apprentice.training.rollouts import Rollouts

log = logging.getLogger(__name__)


@contextmanager
def ready_to_play(
    recipe: Recipe, splits: Splits, planned: Sequence[Task], template: str | None = None
) -> Iterator[Rollouts]:
    loading.choose_device(recipe.device)
    with checked(recipe, splits, planned, template) as (player, context, lengths):
        yield with_model(player, context, lengths)


@contextmanager
def checked(
    recipe: Recipe, splits: Splits, planned: Sequence[Task], template: str | None
) -> Iterator[tuple[Player, Context, list[tuple[Task, int]]]]:
    """Every `planned` task's first prompt is built and measured before any weights are read."""
    with ready_to_script(recipe, splits, template) as (player, context):
        memories.check(player.recipe, splits)
        lengths = player.agents.run(
            first_prompt_lengths(player.recipe, player.chat, planned, context.for_prompt)
        )
        context.check(lengths)
        if broken := broken_references(player, planned):
            if broken.kind == REFUSED:
                raise UserError(broken.message)
            log.warning(broken.message)
        yield player, context, lengths


@contextmanager
def ready_to_script(
    recipe: Recipe, splits: Splits, template: str | None = None
) -> Iterator[tuple[Player, Context]]:
    """All but the weights."""
    if recipe.model.startswith(PREFIX):
        raise UserError(f"{recipe.model} is a hosted model, which only `apprentice eval` can use.")
    config = loading.load_config(recipe.model)
    chat = loading.load_chat(recipe.model, config, recipe.thinking, template)
    recipe = prepared(recipe, splits)
    context = Context.of(recipe, loading.context_length(config))
    with closing(AgentLoop(recipe)) as agents:
        yield Player(recipe, chat, agents, context.for_prompt), context


def prepared(recipe: Recipe, splits: Splits) -> Recipe:
    recipe = recipe.prepare(splits)
    if not isinstance(recipe, Recipe) or not (recipe.env or recipe.agent):
        raise UserError("prepare must return a recipe with an env or an agent.")
    return recipe


def load_model(player: Player, sharded: Callable[..., Model] | None = None) -> Model:
    """A `sharded` model moves its own parts to the device."""
    recipe = player.recipe
    device = loading.choose_device(recipe.device)
    dtype = loading.choose_dtype(recipe.dtype, device)
    # Trainable weights stay in fp32, where small updates are not rounded away.
    stored_as = dtype if recipe.lora_rank else torch.float32
    network = loading.load_network(recipe.model, stored_as, device if recipe.quantize else None)
    if device.type == "cpu":
        reuse_freed_memory()
    return (sharded or Model)(
        network if sharded else network.to(device),
        player.chat.template.tokenizer.get_vocab().values(),
        lora_rank=recipe.lora_rank,
        dtype=dtype,
        seed=recipe.seed,
        roles=recipe.role_adapters,
    )


def learning_for(player: Player, sharded: Callable[..., Model] | None = None) -> Learning:
    recipe, model = player.recipe, load_model(player, sharded)
    fitting = budgets_for(model, _extra_copies(recipe), recipe.cache_gb).batch_tokens
    # Ranks must cut a batch into the same trees.
    return Learning(recipe, model, recipe.batch_tokens or min(model.team.gather(fitting)))


def with_model(
    player: Player, context: Context, lengths: Sequence[tuple[Task, int]], learns: bool = True
) -> Rollouts:
    recipe, template, model = player.recipe, player.chat.template, load_model(player)
    on_cpu = model.device.type == "cpu"
    budgets = budgets_for(model, _extra_copies(recipe) * learns, recipe.cache_gb)
    capacity = int(budgets.cache_gb * 2**30 // model.bytes_per_token)
    if not recipe.cache_gb:  # no more than every episode could fill
        capacity = min(capacity, context.tokens * recipe.episodes_at_once)
    context = context.within(capacity, f"cache_gb={budgets.cache_gb:g}")
    context.check(lengths)
    batch_tokens = recipe.batch_tokens or budgets.batch_tokens
    # On a GPU each accepted guess would wait for the card, and the gain there is unmeasured.
    sampler = Sampler(model, template.stop_ids, capacity, batch_tokens, speculates=on_cpu)
    return Rollouts(player, sampler, context.for_prompt)


def _extra_copies(recipe: Recipe) -> int:
    """A gradient and two moments, the same again with a critic's own weights, and a reference."""
    return 3 + (4 if recipe.chosen_algorithm.critic else 0) + bool(recipe.kl_weight)


def start_from_earlier_run(recipe: Recipe, load: Callable[[Path], object]) -> None:
    if recipe.start_from:
        earlier = Run.open(recipe.start_from)
        if (rank := earlier.info["settings"]["lora_rank"]) != recipe.lora_rank:
            raise UserError(f"start_from needs lora_rank={rank}, as {earlier.path} has.")
        if (roles := earlier.info["settings"]["role_adapters"]) != list(recipe.role_adapters):
            raise UserError(f"start_from needs role_adapters={roles}, as {earlier.path} has.")
        load(earlier.checkpoint())
