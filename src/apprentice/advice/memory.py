"""Advised answers and lessons, in SQLite, with a vector for each."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import numpy as np

from apprentice.advice.audiences import EVERYONE, UNREVIEWED
from apprentice.advice.memory_format import SCHEMA, read_into
from apprentice.advice.shelf import Shelf
from apprentice.core.files import atomically
from apprentice.core.text import folded
from apprentice.errors import UserError, first_line
from apprentice.models.encoder import Vectors, encode

Kind = Literal["answer", "lesson"]

FROM_THE_START = -1
"""The position of an entry that every task of its stream may see."""

_NEAR_DUPLICATE = 0.95
_VECTORS_COMPARED = 8
_LONGEST_ENCODED = 50_000
"""In characters. Encoders keep less, but would tokenise it all while other callers wait."""


@dataclass(frozen=True)
class Entry:
    kind: Kind
    question: str
    text: str
    """The expert's answer to the question, or the lesson that the agent drew from it."""
    stream: str = ""
    scope: str = ""
    position: int = FROM_THE_START
    """The place in the stream of the task that wrote it. Only later tasks see it."""
    corrected: bool = False
    """A person wrote the text, so no merge replaces it."""
    id: int | None = None
    audience: str = EVERYONE
    """Who may recall it. Training and evaluation recall only what is for everyone."""

    @property
    def key(self) -> str:
        """What a later question is compared with."""
        return self.question if self.kind == "answer" else self.text

    @property
    def subject(self) -> tuple[str, ...]:
        """Answers with equal subjects replace each other."""
        return folded(self.question), self.stream, self.scope, self.audience


_COLUMNS = ", ".join(field.name for field in fields(Entry))


class Memory:
    """A working copy in a temporary file. The file that it came from changes only by `save`."""

    def __init__(self, encoder: str):
        self.encoder = encoder
        # Training and evaluation use it from different threads, but never at once.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(SCHEMA)
        self._db.execute("INSERT INTO encoder VALUES (?)", [encoder])
        self._db.commit()
        self._shelves: dict[tuple[Kind, str], Shelf] = {}

    @classmethod
    def open(cls, file: str | Path, encoder: str | None = None) -> Memory:
        """`encoder` is the name that the memory's own encoder has today, if it has moved."""
        memory = cls("")
        try:
            read_into(memory._db, Path(file))
            (memory.encoder,) = memory._db.execute("SELECT name FROM encoder").fetchone()
        except sqlite3.Error as error:
            raise UserError(f"Cannot read {file} as a memory: {first_line(error)}.") from None
        if encoder and encoder != memory.encoder and not memory.move_encoder(encoder):
            raise UserError(f"The vectors in {file} need memory_encoder={memory.encoder}.")
        return memory

    def save(self, file: Path) -> None:
        self._db.execute("UPDATE encoder SET name = ?", [self.encoder])
        self._db.commit()
        with atomically(file) as partial:
            try:
                # Unlike a backup, this leaves deleted text behind.
                self._db.execute("VACUUM INTO ?", [str(partial)])
            except sqlite3.Error as error:
                raise OSError(f"Cannot write {file}: {error}") from None

    def move_encoder(self, encoder: str) -> bool:
        """Take the same encoder under another name. False if it gives other vectors."""
        query = f"SELECT {_COLUMNS}, vector FROM entries LIMIT {_VECTORS_COMPARED}"
        rows = self._db.execute(query).fetchall()
        vectors = encode(encoder, [_entry(row[:-1]).key for row in rows])
        for row, vector in zip(rows, vectors, strict=True):
            stored = np.frombuffer(row[-1], "<f4")
            if stored.shape != vector.shape or not np.allclose(stored, vector, atol=1e-3):
                return False
        self.encoder = encoder
        return True

    def encode_again(self, encoder: str) -> None:
        """Take another encoder."""
        entries = list(self.entries())
        self.encoder, self._shelves = encoder, {}
        for entry, vector in zip(entries, self.vectors([e.key for e in entries]), strict=True):
            query = "UPDATE entries SET vector = ? WHERE id = ?"
            self._db.execute(query, [vector.astype("<f4").tobytes(), entry.id])

    def as_start(self) -> Memory:
        """A copy for other tasks than those that filled it, which may all see all of it."""
        copy = Memory(self.encoder)
        self._db.commit()
        self._db.backup(copy._db)
        copy._db.execute("UPDATE entries SET position = ?", [FROM_THE_START])
        return copy

    def branch(self) -> None:
        """From here on it is served, and training may fill its own memory further."""
        self._db.execute("UPDATE branch SET last_id = (SELECT coalesce(max(id), 0) FROM entries)")

    def catch_up(self, trained: Memory) -> None:
        """Add what training stored after the `branch`, on questions that serving has not met."""
        (last,) = self._db.execute("SELECT last_id FROM branch").fetchone()
        met = {entry.subject for entry in self.entries()}
        self.add([e for e in trained._where("id > ?", last) if e.subject not in met])

    def entries(self, audience: str | None = None) -> Iterator[Entry]:
        return self._where("audience = coalesce(?, audience)", audience)

    def entry(self, entry_id: int) -> Entry:
        if abs(entry_id) >= 2**63 or not (entry := next(self._where("id = ?", entry_id), None)):
            raise UserError(f"The memory has no entry {entry_id}.")
        return entry

    def add(self, entries: Sequence[Entry], overrules: bool = False) -> list[Entry]:
        """Store the entries in order. One that repeats a stored entry merges with it.

        Returns what stands for each answer. With `overrules`, corrected entries give way too.
        """
        answers: list[Entry] = []
        lessons: dict[int | None, Entry] = {}
        latest: dict[tuple[str, ...], tuple[Entry, Entry]] = {}
        for entry, vector in zip(entries, self.vectors([e.key for e in entries]), strict=True):
            place = (entry.question, entry.stream, entry.scope)
            if entry.kind == "answer":
                answers.append(self._merge(entry, vector, overrules))
                latest[place] = entry, answers[-1]
                continue
            # A lesson goes under the question of its answer, so that it can go with it.
            given, stored = latest.get(place, (entry, entry))
            if _same(given.text, stored.text):
                entry = replace(entry, question=stored.question)
                lessons[self._merge(entry, vector, overrules).id] = entry
        # Older lessons may restate older advice, which has no entry unless it was the last reply.
        for new in (lesson for lesson in lessons.values() if not lesson.corrected):
            self.forget([e for e in self._siblings(new) if not (e.id in lessons or e.corrected)])
        return answers

    def share_unreviewed(self) -> int:
        """Give everyone what was served under format 1, unless a newer answer has been shared."""
        public = {e.subject for e in self.entries(EVERYONE) if e.kind == "answer"}
        for entry in list(self.entries(UNREVIEWED)):
            if replace(entry, audience=EVERYONE).subject in public:
                self.forget([entry])
        self._shelves = {}
        query = "UPDATE entries SET audience = ? WHERE audience = ?"
        return self._db.execute(query, [EVERYONE, UNREVIEWED]).rowcount

    def correct(self, entry_id: int, text: str) -> None:
        entry = replace(self.entry(entry_id), text=text, corrected=True)
        self._write(entry, self.vectors([entry.key])[0])
        self.forget(self.lessons_from(entry))

    def on_question(self, of: Entry) -> list[Entry]:
        """The answers and lessons of every audience that have its question, stream and scope."""
        condition = "question = ? COLLATE NOCASE AND +stream = ? AND scope = ?"
        return list(self._where(condition, of.question, of.stream, of.scope))

    def lessons_from(self, answer: Entry) -> list[Entry]:
        """They often restate the answer, so they go when it is replaced, corrected or deleted."""
        related = self.on_question(answer) if answer.kind == "answer" else []
        # A caller with no answer of their own drew their lesson from the shared one.
        answered = {e.audience for e in related if e.kind == "answer"}
        lessons = (e for e in related if e.kind == "lesson" and not e.corrected)
        sources = ((e, e.audience if e.audience in answered else EVERYONE) for e in lessons)
        return [lesson for lesson, audience in sources if audience == answer.audience]

    def forget(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._db.execute("DELETE FROM entries WHERE id = ?", [entry.id])
            if entry.id and (shelf := self._shelves.get((entry.kind, entry.stream))):
                shelf.remove(entry.id)

    def vectors(self, texts: Sequence[str]) -> Vectors:
        return encode(self.encoder, [text[:_LONGEST_ENCODED] for text in texts])

    def shelf(self, kind: Kind, stream: str, width: int) -> Shelf:
        if (kind, stream) not in self._shelves:
            shelf = self._shelves[kind, stream] = Shelf(width)
            query = "SELECT id, scope, position, audience, vector FROM entries"
            rows = self._db.execute(f"{query} WHERE kind = ? AND stream = ?", [kind, stream])
            for entry_id, scope, position, audience, vector in rows:
                shelf.put(entry_id, scope, position, audience, np.frombuffer(vector, "<f4"))
        return self._shelves[kind, stream]

    def _where(self, condition: str, *values: object) -> Iterator[Entry]:
        query = f"SELECT {_COLUMNS} FROM entries WHERE {condition} ORDER BY id"
        return map(_entry, self._db.execute(query, values))

    def _siblings(self, of: Entry) -> list[Entry]:
        return [e for e in self.on_question(of) if (e.kind, e.audience) == (of.kind, of.audience)]

    def _merge(self, new: Entry, vector: Vectors, overrules: bool) -> Entry:
        shelf = self.shelf(new.kind, new.stream, len(vector))
        cosines = shelf.cosines(vector)
        ids, _ = shelf.matches(cosines, _NEAR_DUPLICATE, new.scope, np.inf, new.audience)
        # To an encoder that tells capitals apart, the same question may not be close.
        same = (e for e in self._siblings(new) if _same(e.key, new.key))
        close = [*map(self.entry, ids.tolist()), *same]
        twins = [twin for twin in close if _repeats(new, twin)]
        if not (old := min(twins, key=lambda twin: not _same(twin.key, new.key), default=None)):
            return self._write(replace(new, id=None), vector)
        if not (overrules or new.corrected or _supersedes(new, old)):
            return old
        if not _same(new.text, old.text):
            self.forget(self.lessons_from(old))
        elif new.kind == "answer" and new.question != old.question:  # its lessons name that one
            new, vector = replace(new, question=old.question), self.vectors([old.question])[0]
        return self._write(replace(new, id=old.id), vector)

    def _write(self, entry: Entry, vector: Vectors) -> Entry:
        shelf = self.shelf(entry.kind, entry.stream, len(vector))
        values = [*astuple(entry), vector.astype("<f4").tobytes()]
        marks = ", ".join("?" * len(values))
        query = f"INSERT OR REPLACE INTO entries ({_COLUMNS}, vector) VALUES ({marks})"
        entry_id = self._db.execute(query, values).lastrowid
        assert entry_id is not None
        shelf.put(entry_id, entry.scope, entry.position, entry.audience, vector)
        return replace(entry, id=entry_id)


def _entry(row: tuple[object, ...]) -> Entry:
    entry = Entry(*row)  # type: ignore[arg-type]
    return replace(entry, corrected=bool(entry.corrected))


def same_numbers(first: str, second: str) -> bool:
    return re.findall(r"\d+", first) == re.findall(r"\d+", second)


def _same(first: str, second: str) -> bool:
    return folded(first) == folded(second)


def _repeats(new: Entry, old: Entry) -> bool:
    """Close vectors are not enough: "part 12" and "part 13" have them, with other answers."""
    if _same(new.key, old.key):
        return True
    return same_numbers(new.key, old.key) and (new.kind == "lesson" or _same(new.text, old.text))


def _supersedes(new: Entry, old: Entry) -> bool:
    """Newer advice wins. Where both say the same, the one that more tasks may see does."""
    return not old.corrected and (not _same(new.text, old.text) or new.position < old.position)
