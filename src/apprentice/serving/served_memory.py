"""The memory of a served agent, which keeps what each caller was told from all the others."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apprentice.advice.advisor import Advisor
from apprentice.advice.audiences import EVERYONE, NOBODY, UNREVIEWED
from apprentice.advice.briefing import Briefing
from apprentice.advice.experts import Advice, Expert
from apprentice.advice.memory import Entry, Memory, same_numbers
from apprentice.core.text import folded
from apprentice.episode import Episode
from apprentice.recipe import Recipe
from apprentice.tasks import Task


@dataclass(frozen=True)
class Visit:
    """One request's use of the memory and the expert."""

    caller: str
    advisor: Advisor
    task: Task
    briefing: Briefing
    shares_all: bool

    @property
    def place(self) -> Entry:
        """Where the caller's own answer would go."""
        return replace(self.advisor.entry("answer", "", self.task.id), audience=self.caller)

    @property
    def advice(self) -> list[Advice]:
        asked = self.briefing.asked.values()
        return [a.result() for a in asked if a.done() and not (a.cancelled() or a.exception())]

    @property
    def unshared(self) -> set[str]:
        return {advice.answer for advice in self.advice if not (advice.share or self.shares_all)}

    @property
    def is_private(self) -> bool:
        """Whether the model has read anything that is the caller's alone."""
        return bool(self.unshared) or any(e.audience != EVERYONE for e, _ in self.briefing.recalled)

    def taught_in(self, episode: Episode, is_personal: bool) -> list[Entry]:
        """A lesson can repeat anything in its prompt, so it is public only if all of that is."""
        hides_lessons = self.is_private or is_personal
        entries = []
        for entry in self.advisor.taught_in(episode):
            hides = hides_lessons if entry.kind == "lesson" else entry.text in self.unshared
            entries.append(replace(entry, audience=self.caller if hides else EVERYONE))
        return [entry for entry in entries if entry.audience != NOBODY]

    def source_of(self, reply: str) -> Entry:
        """The recalled answer that a reply rests on, or else the place for the caller's own."""
        own = self.place
        answers = [entry for entry, _ in self.briefing.recalled if entry.kind == "answer"]
        to_this = (e for e in answers if folded(e.question) == folded(own.question))
        said = (e for e in answers if folded(e.text) in folded(reply))
        repeated = (e for e in said if same_numbers(e.question, own.question))
        return next(to_this, None) or next(repeated, own)


class ServedMemory:
    """Every change is on disk when its method returns."""

    def __init__(self, memory: Memory | None, file: Path, shares_all: bool):
        self._memory, self._file, self.shares_all = memory, file, shares_all
        self._in_use = asyncio.Lock()
        self.unreviewed = list(memory.entries(UNREVIEWED)) if memory else []

    async def visit(
        self, recipe: Recipe, data: dict[str, Any], caller: str, expert: Expert | None
    ) -> Visit:
        advisor = Advisor(recipe, [task := Task("served", data)], self._memory, caller)
        (briefing,) = await self._alone(lambda: advisor.brief([task]))
        return Visit(caller, advisor, task, replace(briefing, expert=expert), self.shares_all)

    async def store(self, entries: list[Entry], caller: str, overrules: bool) -> list[Entry]:
        """Returns the stored answers. A shared one also ends its caller's older, private one."""

        def add(memory: Memory) -> list[Entry]:
            for entry in entries:
                if entry.kind == "answer" and entry.audience == EVERYONE:
                    memory.forget([e for e in memory.on_question(entry) if e.audience == caller])
            return memory.add(entries, overrules)

        return await self._change(add) if entries else []

    async def correct(self, entry: Entry, text: str, caller: str) -> None:
        if entry.audience != NOBODY:
            await self.store([replace(entry, text=text, corrected=False)], caller, overrules=True)

    async def share_unreviewed(self) -> int:
        return await self._change(Memory.share_unreviewed) if self._memory else 0

    async def _change[T](self, change: Callable[[Memory], T]) -> T:
        def saving() -> T:
            assert self._memory is not None
            result = change(self._memory)
            self._memory.save(self._file)
            self.unreviewed = list(self._memory.entries(UNREVIEWED))
            return result

        return await self._alone(saving)

    async def _alone[T](self, work: Callable[[], T]) -> T:
        """One user at a time. A caller that leaves does not free it while its thread still runs."""

        async def use() -> T:
            async with self._in_use:
                return await asyncio.to_thread(work)

        return await asyncio.shield(use()) if self._memory else work()
