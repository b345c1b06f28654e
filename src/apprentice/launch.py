"""From a recipe to its parts, with the cheap refusals first.

This is the only place that chooses backends and abilities.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from apprentice.agents.ability import Ability
from apprentice.chat.format import ChatFormat
from apprentice.checks.overlap import overlap
from apprentice.checks.references import REFUSED, broken_references
from apprentice.cluster.vllm_sync import VllmSync
from apprentice.core.files import explaining_a_full_disk
from apprentice.engine.budgets import budgets_for
from apprentice.engine.model import Model
from apprentice.engine.weights import loading
from apprentice.errors import UserError, needs_extra
from apprentice.models.backend import Backend
from apprentice.models.hosted import HostedBackend
from apprentice.models.local import BackgroundBackend, LocalBackend, load_model
from apprentice.models.openai_client import PREFIX
from apprentice.models.vllm import VllmBackend
from apprentice.recipe import Recipe
from apprentice.recipe.description import describe
from apprentice.recipe.file import anchored
from apprentice.recipe.reopening import reopened
from apprentice.recipe.splitting import split_tasks
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.context_length import SECONDS_TO_MEASURE, Context
from apprentice.rollouts.player import Player
from apprentice.runs import checkpoints
from apprentice.runs.run import Run
from apprentice.runs.writer import check_destination, claimed
from apprentice.tasks import Splits, Task
from apprentice.tasks.order import training_order
from apprentice.tasks.streams import label
from apprentice.training.objectives import Objective, PolicyGradient
from apprentice.training.student import Student, WeightSync
from apprentice.training.trainer import RunDescription, Trainer, start_from_earlier_run

if TYPE_CHECKING:
    from apprentice.serving.service import Service

log = logging.getLogger(__name__)


def train(recipe: Recipe, out: Path) -> Run:
    recipe, out = anchored(recipe, Path.cwd()), out.resolve()
    if recipe.wandb_project:
        needs_extra("wandb", "wandb", "wandb_project")
    is_resumed = (run := Run(out)).info_file.exists() and bool(Run.open(out).checkpoints())
    recipe = recipe.of_run(out if is_resumed else None)
    recipe = _asking_as_before(recipe, out if is_resumed else recipe.start_from)
    splits, sides = split_tasks(recipe)
    info = describe(recipe, out, splits)
    check_destination(out, info)
    if is_resumed:
        Run.open(out).check_order(splits.validation)
    if out.is_dir():
        with claimed(out):  # a second process is refused before it loads a model
            pass
    draws = min(len(splits.train), recipe.updates * recipe.tasks_per_update)
    drawn = islice(training_order(splits.train, recipe), draws)
    planned = [*splits.evaluation, *splits.validation, *drawn]
    if recipe.curriculum and not recipe.curriculum_field and draws < len(splits.train):
        log.warning("curriculum has no effect, since no task comes twice. Set curriculum_field.")
    if recipe.start_from and not (is_resumed or recipe.memory):
        from apprentice.advice.memories import warn_of_leaving

        warn_of_leaving(recipe.start_from)
    if shared := overlap(splits, sides.trained_keys if recipe.start_from else ()):
        log.warning(shared["message"])
    with (
        explaining_a_full_disk(out),
        trainer_for(recipe, splits, planned, run) as trainer,
        claimed(out),
    ):
        for caution in trainer.recipe.cautions():
            log.warning(caution)
        check_destination(out, info)  # another process may have written while the model loaded
        return trainer.train(run, RunDescription(info, sides, shared))


def _asking_as_before(recipe: Recipe, earlier: str | Path | None) -> Recipe:
    """A model that was trained to ask in one way goes on in it, unless the recipe names one."""
    if earlier and "asking" not in recipe.model_fields_set:
        settings = Run.open(earlier).info["settings"]
        if recipe.expert and settings["asking"] == "sampled":
            return recipe.with_settings(asking="sampled")
    return recipe


@contextmanager
def trainer_for(
    recipe: Recipe, splits: Splits, planned: Sequence[Task] = (), run: Run | None = None
) -> Iterator[Trainer]:
    """Who samples and who learns, as the settings have it. The loop is the same for all."""
    template = run.template if run and run.checkpoints() else None
    if uses_ray := recipe.learns_on_ray or recipe.rollout_actors:
        needs_extra("ray", "ray", "Training on Ray")
    if not recipe.ray_address:
        loading.choose_device(recipe.device)
    with ExitStack() as stack:
        player = stack.enter_context(without_model(recipe, splits, template))
        _check_prompts(player, splits, planned)
        if not (uses_ray or recipe.is_off_policy):
            shared = _local(player := with_model(player))
            student = Student(player.recipe, shared.model, shared.sampler.batch_tokens)
            yield Trainer(player, student, WeightSync(), splits)
            return
        server = None
        if recipe.vllm_url and run:
            server = stack.enter_context(closing(VllmSync(player, run.vllm_folder)))
        if uses_ray:
            from apprentice.cluster.placing import launched
            from apprentice.cluster.shipping import Builders

            builders = Builders(without_model, separate_backend, student_for)
            cluster = stack.enter_context(launched(recipe, player, template, builders))
        if recipe.rollout_actors:
            player = cluster.player()
        else:
            player = replace(player, backend=separate_backend(player))
        stack.callback(player.close)
        player.context.check()
        student = cluster.student() if recipe.learns_on_ray else student_for(player)

        def publish(version: int) -> None:
            player.backend.adopt(server.send(student) if server else student.weights(), version)

        yield Trainer(player, student, WeightSync(publish), splits)


@contextmanager
def evaluator_for(recipe: Recipe, splits: Splits, run: Run | None = None) -> Iterator[Player]:
    """A player for the held-out tasks. Only without a `run` may the model be a hosted one."""
    if run or not recipe.model.startswith(PREFIX):
        loading.choose_device(recipe.device)
        with without_model(recipe, splits, run.template if run else None) as player:
            _check_prompts(player, splits, splits.evaluation)
            yield with_model(player) if run else at_its_start(player)
        return
    backend = HostedBackend(recipe.model, timeout=recipe.episode_timeout)
    with _playing(recipe, splits) as own, closing(replace(own, backend=backend)) as player:
        check_tasks(player, splits)
        yield player


@contextmanager
def service_for(
    run: Run,
    overrides: Mapping[str, Any],
    recipe_file: str | None = None,
    best: bool = False,
    *,
    expert: str = "inbox",
    records: bool = True,
    shares_all: bool = False,
) -> Iterator[Service]:
    """`expert` is `inbox`, `terminal`, or `recipe` for the one that the agent was trained with."""
    from apprentice.advice import memories
    from apprentice.advice.ability import Advising
    from apprentice.serving.journal import Journal
    from apprentice.serving.service import Service

    (_, recipe), folder = reopened(run, overrides, recipe_file, "served"), run.checkpoint(best)
    if expert == "recipe" and recipe.expert in (None, "dataset"):
        raise UserError("The recipe has no expert that could answer a caller's question.")
    with (
        claimed(run.serving_folder, "serving"),
        closing(Journal(run.journal_file, recipe.secret_values())) as journal,
        without_model(recipe, recipe.splits_to_prepare(), run.template) as player,
    ):
        update = load_checkpoint(player := with_model(player), folder)
        for own in (own for own in player.abilities if isinstance(own, Advising)):
            own.prepare_to_serve(update, asks_a_person=expert != "recipe")
        memory = memories.for_serving(recipe, folder, run.served_memory_file)
        chosen = {"inbox": None, "terminal": "terminal", "recipe": recipe.expert}[expert]
        yield Service(run, player, memory, journal, chosen, records, shares_all)


def without_model(
    recipe: Recipe, splits: Splits, template: str | None = None
) -> AbstractContextManager[Player]:
    """A player with all but the weights, which can already play scripted replies."""
    if recipe.model.startswith(PREFIX):
        raise UserError(f"{recipe.model} is a hosted model, which only `apprentice eval` can use.")
    config = loading.load_config(recipe.model)
    chat = loading.load_chat(recipe.model, config, recipe.thinking, template)
    return _playing(recipe, splits, chat, loading.context_length(config))


@contextmanager
def _playing(
    recipe: Recipe, splits: Splits, chat: ChatFormat | None = None, limit: int | None = None
) -> Iterator[Player]:
    recipe = recipe.prepare(splits)
    if not isinstance(recipe, Recipe) or not (recipe.env or recipe.agent):
        raise UserError("prepare must return a recipe with an env or an agent.")
    if not _extends(objective := cast(Any, recipe.objective or PolicyGradient), Objective):
        raise UserError("objective must be a subclass of apprentice.training.objectives.Objective.")
    objective.check(recipe)
    with closing(AgentLoop(recipe)) as agents:
        yield Player(recipe, chat, agents, Context.of(recipe, limit), abilities_of(recipe))


def abilities_of(recipe: Recipe) -> list[Ability]:
    kinds = list(recipe.abilities)
    if recipe.expert or recipe.memory:
        from apprentice.advice.ability import Advising
        from apprentice.advice.confidence.ability import ConfidentAsking
        from apprentice.advice.sampled.ability import SampledAsking

        asking = ConfidentAsking if recipe.calibrates else SampledAsking
        kinds.insert(0, asking if recipe.expert else Advising)
    if len({kind.__name__ for kind in kinds if _extends(kind, Ability)}) < len(kinds):
        raise UserError("abilities must be subclasses of apprentice.Ability, with distinct names.")
    return [kind(recipe) for kind in kinds]


def check_tasks(player: Player, splits: Splits) -> None:
    for task in splits.train if player.recipe.curriculum else ():
        label(task, player.recipe.curriculum_field, "curriculum_field")
    for ability in player.abilities:
        ability.check(splits)


def _check_prompts(player: Player, splits: Splits, planned: Sequence[Task]) -> None:
    """The `planned` tasks' first prompts are measured, as time allows, before weights are read."""
    check_tasks(player, splits)
    player.measure(planned, SECONDS_TO_MEASURE)
    player.context.check()
    if broken := broken_references(player, planned):
        if broken.kind == REFUSED:
            raise UserError(broken.message)
        log.warning(broken.message)


def with_model(player: Player) -> Player:
    recipe, model = player.recipe, load_model(player.recipe, player.chat)
    backend = LocalBackend(recipe, player.chat, model, player.context.tokens, _copies(recipe))
    (player := replace(player, backend=backend)).context.check()
    return player


def at_its_start(player: Player) -> Player:
    """With the weights that training would begin with."""
    model = _local(player := with_model(player)).model
    start_from_earlier_run(player.recipe, lambda folder: checkpoints.load(folder, model))
    return player


def separate_backend(player: Player) -> Backend:
    """One that does not share the student's weights."""
    recipe, chat = player.recipe, player.chat
    if recipe.vllm_url:
        return VllmBackend(recipe, chat)
    return BackgroundBackend(recipe, chat, load_model(recipe, chat), player.context.tokens)


def student_for(player: Player, sharded: Callable[..., Model] | None = None) -> Student:
    recipe, model = player.recipe, load_model(player.recipe, player.chat, sharded)
    fitting = budgets_for(model, _copies(recipe), recipe.cache_gb).batch_tokens
    # Ranks must cut a batch into the same trees.
    return Student(recipe, model, recipe.batch_tokens or min(model.team.gather(fitting)))


def load_checkpoint(player: Player, checkpoint: Path) -> int:
    """Into a local backend, and into the abilities. Returns its update."""
    for ability in player.abilities:
        ability.load(checkpoint)
    return int(checkpoints.load(checkpoint, _local(player).model)["update"])


def _extends(kind: object, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _local(player: Player) -> LocalBackend:
    assert isinstance(player.backend, LocalBackend)
    return player.backend


def _copies(recipe: Recipe) -> int:
    """A gradient and two moments, the same again with a critic's own weights, and a reference."""
    return 3 + (4 if recipe.chosen_algorithm.critic else 0) + bool(recipe.kl_weight)
