"""Episodes to imitate, from files and from the recipe's demonstrator."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.chat.replies import demonstrated_ids
from apprentice.chat.screen import Screen
from apprentice.core.seeds import digest, seed_for
from apprentice.core.text import folded, message_text
from apprentice.episode import Episode, Step, shared_length
from apprentice.errors import UserError, first_line
from apprentice.rollouts.player import Player
from apprentice.tasks import Splits
from apprentice.tasks.order import endless
from apprentice.tasks.task import Task
from apprentice.training.sources import demonstration_files
from apprentice.training.sources.demonstrator import demonstrated, weighted
from apprentice.training.stage import Source

log = logging.getLogger(__name__)

Example = list[Step]
Draw = Callable[[int], list[Task]]

_LONG_OPENING = 48
"""In tokens, beyond what all the prompts share."""


class Demonstrations(Source):
    """Its checkpoints serve only a run with the same examples and the same `identity`."""

    def __init__(self, player: Player, splits: Splits, draw: Draw, identity: object):
        recipe, examples = player.recipe, demonstrations(player, splits, draw)
        size, order = recipe.imitation_batch_size, random.Random(seed_for(recipe.seed, "imitation"))
        epochs = (in_order(examples, size // 2 or 1, order) for _ in range(recipe.imitation_epochs))
        starts = range(0, len(examples), size)
        self.batches = [shuffled[start : start + size] for shuffled in epochs for start in starts]
        self._key = digest(identity, [digest(example) for example in examples])

    def episodes(self, done: int) -> tuple[list[Episode], list[Episode]]:
        episodes = [Episode(number, steps) for number, steps in enumerate(self.batches[done])]
        return episodes, episodes

    def state(self) -> dict[str, Any]:
        return {"examples": self._key}


def demonstrations(player: Player, splits: Splits, draw: Draw) -> list[Example]:
    """Up to `imitation_examples` of them: the files' first, and then the demonstrator's."""
    recipe, tasks = player.recipe, splits.train
    found = _from_files(
        player, _reserved(splits, recipe.question_field) if recipe.calibrates else []
    )
    wanted = min(len(tasks), (recipe.imitation_examples or 2**31) - len(found))
    if recipe.demonstrator and wanted:
        if any(ability.is_sequential for ability in player.abilities):
            # They teach the ability, so RL takes the order of tasks up where they end.
            found += demonstrated(player, draw(wanted), recipe.tasks_per_update)
        else:
            shown = list(islice(endless(tasks, recipe.seed, "demonstrations"), wanted))
            found += demonstrated(player, shown, wanted)
    if not found:
        raise UserError("There are no demonstrations to imitate.")
    lengths = [len(step.action_ids) for example in found for step in example]
    if too_long := sum(length > recipe.max_turn_tokens for length in lengths):
        message = "%d demonstrated replies are longer than max_turn_tokens; the longest has %d"
        log.warning(message + " tokens.", too_long, max(lengths))
    return found


def in_order(examples: list[Example], together: int, order: random.Random) -> list[Example]:
    """Shuffled, but with up to `together` that share a long opening side by side.

    The tree then computes that opening, such as a document or a product, once for them all.
    """
    prompts = [example[0].prompt_ids for example in examples]
    length = shared_length(min(prompts), max(prompts)) + _LONG_OPENING
    alike: defaultdict[object, list[Example]] = defaultdict(list)
    for number, prompt in enumerate(prompts):
        alike[tuple(prompt[:length]) if len(prompt) > length else number].append(examples[number])
    parts = []
    for family in alike.values():
        order.shuffle(family)
        parts += [family[start : start + together] for start in range(0, len(family), together)]
    return [example for part in order.sample(parts, len(parts)) for example in part]


def _reserved(splits: Splits, field: str) -> list[str]:
    """The questions that only calibration has. A model that had imitated them would seem sure."""
    own, trained = (
        {folded(str(task.data[field])) for task in tasks if task.data.get(field)}
        for tasks in (splits.validation, splits.train)
    )
    return list(own - trained)


def _from_files(player: Player, reserved: list[str]) -> list[Example]:
    """Up to `imitation_examples` of those that are not marked as bad."""
    recipe, left_out, held_out = player.recipe, 0, 0
    found: list[Example] = []
    screen, reported = Screen(recipe.secret_values()), set[tuple[str, str]]()
    for where, record in demonstration_files.records(recipe.demonstrations or []):
        try:
            steps = _from_conversation(record, player.chat, player.context.for_prompt, screen)
        except Exception as error:  # templates raise whatever their Jinja runs into
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{where} cannot be imitated: {cause.rstrip('.')}.") from None
        screen.report(where, reported)
        if reserved and _asks_any(record, reserved):
            held_out += 1
            continue
        found += [steps] if steps else []
        left_out += not steps
        if len(found) == recipe.imitation_examples:
            break
    if left_out:
        message = "%d of %d demonstrations are left out, marked as bad by a weight, label or score."
        log.warning(message, left_out, left_out + len(found))
    if held_out:
        log.warning("%d demonstrations are left out, since calibration has their tasks.", held_out)
    return found


def _asks_any(record: dict[str, Any], questions: list[str]) -> bool:
    messages = demonstration_files.read(record)[0]
    asked = folded(" ".join(message_text(m) for m in messages if m["role"] == "user"))
    return any(f" {question} " in f" {asked} " for question in questions)


def _from_conversation(
    record: dict[str, Any], chat: ChatFormat, limit: int, screen: Screen | None = None
) -> Example:
    messages, tools, weights = demonstration_files.read(record)
    conversation, steps = Conversation(chat, screen), []
    for place, weight in weights.items():
        prompt = conversation.fit(messages[:place], tools, limit)
        if not prompt.ids:
            raise ValueError(f"a prompt takes {prompt.tokens} tokens, and only {limit} fit")
        secrets = conversation.screen.secrets
        ids = demonstrated_ids(chat, prompt.ids, messages[place], prompt.tools, secrets)
        conversation.read(prompt.ids, ids, prompt.tools)
        steps.append(weighted(Step(prompt.ids, ids), weight))
    return steps
