"""Between episodes: what a task is told from the memory, and what its episode leaves there."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from apprentice.advice.audiences import EVERYONE
from apprentice.advice.briefing import Briefing, Recalled
from apprentice.advice.memory import FROM_THE_START, Entry, Kind, Memory
from apprentice.advice.shelf import Shelf
from apprentice.core.seeds import seed_for
from apprentice.episode import Episode, TaskId
from apprentice.models.encoder import Vectors
from apprentice.settings import Settings
from apprentice.tasks.streams import by_stream, label
from apprentice.tasks.task import Task

_LOOK_AHEAD = 256


def round_costs(low: float, high: float) -> list[float]:
    """The ends of a range and the round numbers between, which are what an operator will set."""
    digits = -math.floor(math.log10((high - low) / 2 or 1))
    steps = range(math.ceil(low * 10**digits), math.floor(high * 10**digits) + 1)
    return sorted({low, high, *(round(step / 10**digits, digits) for step in steps)})


class Advisor:
    """Serves one list of tasks with one memory."""

    def __init__(
        self, settings: Settings, tasks: Sequence[Task], memory: Memory | None, caller: str = ""
    ):
        """A served `caller` also recalls entries of their own, and has no place in a stream."""
        self.settings, self.memory, self.caller = settings, memory, caller
        self._streams: dict[str, list[Entry]] = {}
        self._places: dict[TaskId, Entry] = {}
        self._ids: dict[str, list[TaskId]] = {}
        for name, stream in by_stream(tasks if memory else [], settings.stream_field).items():
            places = [_place(settings, task, name, number) for number, task in enumerate(stream)]
            self._streams[name], self._ids[name] = places, [task.id for task in stream]
            self._places.update(zip(self._ids[name], places, strict=True))
        self._block = cache(self._encode_block)

    def brief(self, tasks: Sequence[Task], training_key: object = None) -> list[Briefing]:
        """Only training, which gives a key for its draws, varies the cost and looks ahead."""
        settings, trains = self.settings, training_key is not None
        costs = random.Random(seed_for(settings.seed, "costs", training_key))
        reflects, briefings = self.memory is not None and settings.reflection, []
        for task, recalled, bonus in zip(tasks, *self._recall(tasks, trains), strict=True):
            cost = settings.advice_cost
            if trains and settings.advice_cost_range:
                cost = costs.choice(round_costs(*settings.advice_cost_range))
            briefings.append(Briefing(task.data, recalled, None, cost, False, reflects, bonus))
        return briefings

    def remember(self, episodes: Sequence[Episode]) -> None:
        """The stream goes on from each group's first scored episode, as if it were the only one."""
        if not self.memory:
            return
        firsts = {e.group: e for e in reversed(episodes) if e.outcome is not None}
        taught = (self.taught_in(episode) for _, episode in sorted(firsts.items()))
        self.memory.add([entry for entries in taught for entry in entries])

    def taught_in(self, episode: Episode) -> list[Entry]:
        answers = (c.answer for c in episode.consultations if c.is_final)
        lessons = (consultation.lesson for consultation in episode.consultations)
        return [
            *(self.entry("answer", text, episode.task_id) for text in answers if text),
            *(self.entry("lesson", text, episode.task_id) for text in lessons if text),
        ]

    def entry(self, kind: Kind, text: str, task_id: TaskId) -> Entry:
        entry = replace(self._places[task_id], kind=kind, text=text)
        return replace(entry, position=FROM_THE_START) if self.caller else entry

    def later_like(self, task: Task) -> TaskId | None:
        """A later task of its stream, which its lesson could reach and is likely to concern."""
        assert self.memory is not None
        place = self._places[task.id]
        later = self._later(place, self.memory.vectors([place.question])[0])
        return None if later is None else self._ids[place.stream][later]

    def as_recalled(self, lesson: str, task: Task) -> Recalled:
        """What the task would be shown of the lesson, if that were the only one."""
        assert self.memory is not None
        entry = self.entry("lesson", lesson, task.id)
        alike = min(1.0, float(np.dot(*self.memory.vectors([entry.question, lesson]))))
        return [(entry, alike)] if lesson and alike > self.settings.memory_similarity else []

    def _recall(self, tasks: Sequence[Task], trains: bool) -> tuple[list[Recalled], list[float]]:
        """For each task, the entries that it is shown, and its bonus for asking."""
        recalled: list[Recalled] = [[] for _ in tasks]
        bonuses = [0.0] * len(tasks)
        if not self.memory:
            return recalled, bonuses
        places = [self._places[task.id] for task in tasks]
        vectors, numbers = self.memory.vectors([p.question for p in places]), defaultdict(list)
        for n, place in enumerate(places):
            numbers[place.stream].append(n)
        kinds: list[Kind] = ["answer", "lesson"] if self.settings.reflection else ["answer"]
        for kind, (stream, own) in product(kinds, numbers.items()):
            shelf = self.memory.shelf(kind, stream, vectors.shape[1])
            for n, cosines in zip(own, shelf.cosines(vectors[own]), strict=True):
                recalled[n] += self._best(kind, shelf, cosines, places[n], recalled[n])
                if kind == "answer" and trains and self.settings.memory_bonus:
                    bonuses[n] = self._bonus(shelf, cosines, places[n], vectors[n])
        return recalled, bonuses

    def _best(
        self, kind: Kind, shelf: Shelf, cosines: Vectors, place: Entry, answers: Recalled
    ) -> Recalled:
        """A caller's own answer hides what everyone is told on the same question."""
        assert self.memory is not None
        most, above = self.settings.memory_entries, self.settings.memory_similarity
        scope = place.scope if kind == "answer" else self._reach(place)
        before = math.inf if self.caller else place.position
        found: Recalled = []
        for audience in filter(None, [self.caller, EVERYONE]):
            ids, alike = shelf.matches(cosines, above, scope, before, audience)
            private = (e for e, _ in answers + found if e.audience != EVERYONE)
            own = {replace(e, audience=EVERYONE).subject for e in private if e.kind == "answer"}
            for best in _largest(alike, most):
                if (entry := self.memory.entry(int(ids[best]))).subject not in own:
                    found.append((entry, min(1.0, float(alike[best]))))
        return sorted(found, key=lambda pair: -pair[1])[:most]

    def _bonus(self, shelf: Shelf, cosines: Vectors, place: Entry, vector: Vectors) -> float:
        """AGILE's estimate of what one more entry adds to the worth of the memory."""
        above = self.settings.memory_similarity
        earlier, _ = shelf.matches(cosines, above, self._reach(place), place.position, EVERYONE)
        has_later = self._later(place, vector) is not None
        return self.settings.memory_bonus * has_later / (len(earlier) + 1)

    def _reach(self, place: Entry) -> str | None:
        """The scope of the tasks that can gain from this one's advice, or None for all."""
        return None if self.settings.share_lessons and self.settings.reflection else place.scope

    def _later(self, place: Entry, vector: Vectors) -> int | None:
        """The position of the most similar later task, in the first block that has any."""
        stream, reach = self._streams[place.stream], self._reach(place)
        for start in range(place.position // _LOOK_AHEAD * _LOOK_AHEAD, len(stream), _LOOK_AHEAD):
            cosines = self._block(place.stream, start) @ vector
            for index in _largest(cosines, int((cosines > self.settings.memory_similarity).sum())):
                other = stream[start + index]
                if other.position > place.position and reach in (None, other.scope):
                    return other.position
        return None

    def _encode_block(self, stream: str, start: int) -> Vectors:
        # Always the same blocks, since a vector's last bits depend on its batch.
        assert self.memory is not None
        places = self._streams[stream][start : start + _LOOK_AHEAD]
        return self.memory.vectors([place.question for place in places])


def _place(settings: Settings, task: Task, stream: str, position: int) -> Entry:
    """Where the task's answer would go."""
    question = label(task, settings.question_field, "question_field")
    scope = label(task, settings.memory_scope, "memory_scope")
    return Entry("answer", question, "", stream, scope, position)


def _largest(values: Vectors, count: int) -> list[int]:
    if count == 1 and len(values):
        return [int(values.argmax())]
    best = np.argpartition(-values, count)[:count] if len(values) > count else range(len(values))
    return sorted(best, key=lambda index: (-values[index], index))
