"""Advised answers and lessons, in SQLite, with a vector for each."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import numpy as np

from apprentice.advice.shelf import Shelf
from apprentice.encoder import Vectors, encode
from apprentice.errors import UserError, first_line
from apprentice.runs.files import atomically

Kind = Literal["answer", "lesson"]

FORMAT = 1
FROM_THE_START = -1
"""The position of an entry that every task of its stream may see."""

_NEAR_DUPLICATE = 0.95
_VECTORS_COMPARED = 8
_SCHEMA = f"""
    PRAGMA user_version = {FORMAT};
    CREATE TABLE encoder (name TEXT NOT NULL);
    CREATE TABLE entries (
        kind TEXT NOT NULL, question TEXT NOT NULL, text TEXT NOT NULL, stream TEXT NOT NULL,
        scope TEXT NOT NULL, position INTEGER NOT NULL, corrected INTEGER NOT NULL,
        id INTEGER PRIMARY KEY AUTOINCREMENT, vector BLOB NOT NULL
    );
    CREATE INDEX shelves ON entries (kind, stream);
"""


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

    @property
    def key(self) -> str:
        """What a later question is compared with."""
        return self.question if self.kind == "answer" else self.text


_COLUMNS = ", ".join(field.name for field in fields(Entry))


class Memory:
    """A working copy in a temporary file. The file that it came from changes only by `save`."""

    def __init__(self, encoder: str):
        self.encoder = encoder
        # Training and evaluation use it from different threads, but never at once.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._db.execute("INSERT INTO encoder VALUES (?)", [encoder])
        self._db.commit()
        self._shelves: dict[tuple[Kind, str], Shelf] = {}

    @classmethod
    def open(cls, file: str | Path) -> Memory:
        memory = cls("")
        try:
            address = f"{Path(file).resolve().as_uri()}?mode=ro"
            with closing(sqlite3.connect(address, uri=True)) as source:
                source.backup(memory._db)
            if (found := memory._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise UserError(f"The memory {file} has format {found}. Upgrade Apprentice.")
            (memory.encoder,) = memory._db.execute("SELECT name FROM encoder").fetchone()
        except sqlite3.Error as error:
            raise UserError(f"Cannot read {file} as a memory: {first_line(error)}.") from None
        return memory

    def save(self, file: Path) -> None:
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
        self._db.execute("UPDATE encoder SET name = ?", [encoder])
        return True

    def as_start(self) -> Memory:
        """A copy for other tasks than those that filled it, which may all see all of it."""
        copy = Memory(self.encoder)
        self._db.commit()
        self._db.backup(copy._db)
        copy._db.execute("UPDATE entries SET position = ?", [FROM_THE_START])
        return copy

    def entries(self) -> Iterator[Entry]:
        for row in self._db.execute(f"SELECT {_COLUMNS} FROM entries ORDER BY id"):
            yield _entry(row)

    def streams(self) -> set[str]:
        return {name for (name,) in self._db.execute("SELECT DISTINCT stream FROM entries")}

    def entry(self, entry_id: int) -> Entry:
        query = f"SELECT {_COLUMNS} FROM entries WHERE id = ?"
        if abs(entry_id) >= 2**63 or not (row := self._db.execute(query, [entry_id]).fetchone()):
            raise UserError(f"The memory has no entry {entry_id}.")
        return _entry(row)

    def add(self, entries: Sequence[Entry]) -> None:
        """Store the entries in order. One that repeats a stored entry merges with it."""
        for entry, vector in zip(entries, self.vectors([e.key for e in entries]), strict=True):
            shelf = self.shelf(entry.kind, entry.stream, len(vector))
            ids, _ = shelf.matches(shelf.cosines(vector), _NEAR_DUPLICATE, entry.scope)
            twins = (self.entry(int(number)) for number in ids)
            old = next((twin for twin in twins if _repeats(entry, twin)), None)
            if old is None or entry.corrected or _supersedes(entry, old):
                self._write(replace(entry, id=old.id if old else None), vector)

    def correct(self, entry_id: int, text: str) -> None:
        entry = replace(self.entry(entry_id), text=text, corrected=True)
        self._write(entry, self.vectors([entry.key])[0])
        self._forget(self.lessons_from(entry))

    def delete(self, entry_id: int) -> None:
        entry = self.entry(entry_id)
        self._forget([entry, *self.lessons_from(entry)])

    def lessons_from(self, answer: Entry) -> list[Entry]:
        """They often restate the answer, so they go when it is corrected or deleted."""
        source = ("answer", answer.question, answer.stream, answer.scope)
        lessons = (e for e in self.entries() if e.kind == "lesson" and not e.corrected)
        return [e for e in lessons if (answer.kind, e.question, e.stream, e.scope) == source]

    def vectors(self, texts: Sequence[str]) -> Vectors:
        return encode(self.encoder, texts)

    def shelf(self, kind: Kind, stream: str, width: int) -> Shelf:
        if (kind, stream) not in self._shelves:
            shelf = self._shelves[kind, stream] = Shelf(width)
            query = "SELECT id, scope, position, vector FROM entries WHERE kind = ? AND stream = ?"
            for entry_id, scope, position, vector in self._db.execute(query, [kind, stream]):
                shelf.put(entry_id, scope, position, np.frombuffer(vector, "<f4"))
        return self._shelves[kind, stream]

    def _forget(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._db.execute("DELETE FROM entries WHERE id = ?", [entry.id])
            self._shelves.pop((entry.kind, entry.stream), None)

    def _write(self, entry: Entry, vector: Vectors) -> None:
        shelf = self.shelf(entry.kind, entry.stream, len(vector))
        values = [*astuple(entry), vector.astype("<f4").tobytes()]
        marks = ", ".join("?" * len(values))
        query = f"INSERT OR REPLACE INTO entries ({_COLUMNS}, vector) VALUES ({marks})"
        entry_id = self._db.execute(query, values).lastrowid
        assert entry_id is not None
        shelf.put(entry_id, entry.scope, entry.position, vector)


def _entry(row: tuple[object, ...]) -> Entry:
    entry = Entry(*row)  # type: ignore[arg-type]
    return replace(entry, corrected=bool(entry.corrected))


def _same(first: str, second: str) -> bool:
    return first.casefold().split() == second.casefold().split()


def _repeats(new: Entry, old: Entry) -> bool:
    """Close vectors are not enough: "part 12" and "part 13" have them, with other answers."""
    if _same(new.key, old.key):
        return True
    same_numbers = re.findall(r"\d+", new.key) == re.findall(r"\d+", old.key)
    return same_numbers and (new.kind == "lesson" or _same(new.text, old.text))


def _supersedes(new: Entry, old: Entry) -> bool:
    """Newer advice wins. Where both say the same, the one that more tasks may see does."""
    return not old.corrected and (not _same(new.text, old.text) or new.position < old.position)
