"""Imitation: demonstrations become steps, and the same learner makes them likelier."""

from __future__ import annotations

import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from apprentice.advice.advisor import Advisor
from apprentice.algorithms.schedules import rate_factor
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.chat.replies import demonstrated_ids
from apprentice.chat.screen import Screen
from apprentice.core.progress import Progress
from apprentice.core.seeds import digest, seed_for
from apprentice.episode import Step, shared_length
from apprentice.errors import UserError, first_line
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.tasks.task import Task
from apprentice.training.interrupts import Interrupts
from apprentice.training.learning import Learning
from apprentice.training.sources import demonstration_files
from apprentice.training.sources.demonstrating import demonstrated, weighted

log = logging.getLogger(__name__)

Demonstration = list[Step]

_SECONDS_BETWEEN_SAVES = 300
_LONG_OPENING = 48
"""In tokens, beyond what all the prompts share."""


def demonstrations(
    player: Player, advisor: Advisor, draw: Callable[[int], list[Task]], task_count: int
) -> list[Demonstration]:
    """Up to `imitation_examples` of them: the files' first, and then the demonstrator's."""
    recipe = player.recipe
    found = _from_files(player)
    wanted = min(task_count, (recipe.imitation_examples or 2**31) - len(found))
    if recipe.demonstrator and wanted:
        found += demonstrated(player, advisor, draw(wanted))
    if not found:
        raise UserError("There are no demonstrations to imitate.")
    lengths = [len(step.action_ids) for example in found for step in example]
    if too_long := sum(length > recipe.max_turn_tokens for length in lengths):
        log.warning(
            "%d demonstrated replies are longer than max_turn_tokens; the longest has %d tokens.",
            too_long,
            max(lengths),
        )
    return found


class Imitation:
    """Its progress is kept in one `file`, which serves only a run with the same `identity`."""

    def __init__(
        self,
        recipe: Recipe,
        learning: Learning,
        examples: list[Demonstration],
        file: Path | None = None,
        identity: object = None,
    ):
        self.recipe, self.learning, self.file = recipe, learning, file
        size, order = recipe.imitation_batch_size, random.Random(seed_for(recipe.seed, "imitation"))
        epochs = (
            in_order(examples, max(1, size // 2), order) for _ in range(recipe.imitation_epochs)
        )
        self.batches = [
            [step for example in shuffled[start : start + size] for step in example]
            for shuffled in epochs
            for start in range(0, len(examples), size)
        ]
        self.key = digest(identity, [digest(example) for example in examples])
        self.done = learning.begin_imitation(file, self.key)

    def run(self) -> None:
        interrupts, saved, total = Interrupts(), time.monotonic(), len(self.batches)
        progress = Progress(self.recipe.reads_terminal).stage("Imitating", total, self.done)
        with interrupts.saving(self._save), progress as stage:
            for steps in self.batches[self.done :]:
                loss = self.learning.imitation_backward(steps)
                # Ending near zero leaves the policy at the demonstrations' mean, not a batch's.
                rate = self.recipe.imitation_rate * rate_factor("cosine", self.done, total)
                with interrupts.held():
                    self.learning.imitation_step(rate)
                    self.done += 1
                if self.done == total or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = time.monotonic()
                stage.advance(f"loss {loss:.3f}")

    def _save(self) -> None:
        if self.file:
            self.learning.save_imitation(self.file, self.key, self.done)


def in_order(
    examples: list[Demonstration], together: int, order: random.Random
) -> list[Demonstration]:
    """Shuffled, but with up to `together` that share a long opening side by side.

    The tree then computes that opening, such as a document or a product, once for them all.
    """
    prompts = [example[0].prompt_ids for example in examples]
    length = shared_length(min(prompts), max(prompts)) + _LONG_OPENING
    alike: defaultdict[object, list[Demonstration]] = defaultdict(list)
    for number, prompt in enumerate(prompts):
        alike[tuple(prompt[:length]) if len(prompt) > length else number].append(examples[number])
    parts = []
    for family in alike.values():
        order.shuffle(family)
        parts += [family[start : start + together] for start in range(0, len(family), together)]
    return [example for part in order.sample(parts, len(parts)) for example in part]


def _from_files(player: Player) -> list[Demonstration]:
    """Up to `imitation_examples` of those that are not marked as bad."""
    recipe, left_out = player.recipe, 0
    found: list[Demonstration] = []
    screen, reported = Screen(recipe.secret_values()), set[tuple[str, str]]()
    for where, record in demonstration_files.records(recipe.demonstrations or []):
        try:
            steps = _from_conversation(record, player.chat, player.max_prompt_tokens, screen)
        except Exception as error:  # templates raise whatever their Jinja runs into
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{where} cannot be imitated: {cause.rstrip('.')}.") from None
        screen.report(where, reported)
        found += [steps] if steps else []
        left_out += not steps
        if len(found) == recipe.imitation_examples:
            break
    if left_out:
        log.warning(
            "%d of %d demonstrations are left out, marked as bad by a weight, label or score.",
            left_out,
            left_out + len(found),
        )
    return found


def _from_conversation(
    record: dict[str, Any], chat: ChatFormat, limit: int, screen: Screen | None = None
) -> Demonstration:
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
