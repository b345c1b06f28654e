"""What a served run keeps: the expert's questions, and the replies with their feedback."""

import json
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from apprentice.advice.audiences import NOBODY, UNREVIEWED, is_known, user_of
from apprentice.advice.experts import Advice
from apprentice.advice.memory import Entry
from apprentice.chat.messages import ToolSchema
from apprentice.core.redaction import redacted
from apprentice.core.text import folded
from apprentice.episode import Message
from apprentice.errors import UserError, first_line
from apprentice.serving.journal_format import bring_up_to_date, reply_fields

_TEXTS = {"questions": "asking, answer, explanation", "replies": "served, correction"}


@dataclass(frozen=True)
class Asking:
    """All that is needed to learn from the answer, even if its caller has gone."""

    task: dict[str, Any]
    messages: list[Message]
    tools: list[ToolSchema]
    caller: str = NOBODY
    recalled: list[tuple[Entry, float]] = field(default_factory=list)
    follows_turns: bool = False
    """The caller sent messages before the question."""
    disputed: Entry | None = None
    """The shared entry that the caller has corrected."""
    proposed: str = ""
    """What the caller would have it say."""
    place: Entry | None = None
    """The entry that the expert's word goes to: the disputed one, if it has the same question."""
    has_own_fields: bool = False
    """The caller sent fields of the task, other than its stream and scope."""
    draft: str = ""
    confidence: float | None = None
    acts: bool = False
    """The draft has calls, which wait for the expert."""

    def is_approved_call(self, advice: Advice) -> bool:
        """That is no answer to the question, so there is nothing to learn from it."""
        return self.acts and advice.answer == self.draft.strip()


@dataclass(frozen=True)
class Served:
    task: dict[str, Any]
    """Empty if the question does not stand without the turns before it."""
    messages: list[Message]
    """The last prompt as the model read it, and the reply that the caller got."""
    tools: list[ToolSchema]
    own_replies: int = 1
    """How many of the last assistant messages the model wrote for this request."""
    by_expert: bool = False
    caller: str = NOBODY
    is_private: bool = False
    """It holds an answer or a lesson that was not shared."""
    recalled: list[tuple[Entry, float]] | None = field(default_factory=list)
    """None if the prompt holds entries of which there is no record."""
    source: Entry | None = None
    """The entry that holds the reply's answer. With no text, the place for one."""
    advice: list[str] = field(default_factory=list)
    """All that the expert answered on the way."""
    question: str = ""
    """As it was asked. The `source` may have another, which only resembles it."""
    shares_all: bool = False

    def place(self, source: Entry) -> Entry:
        """The entry that would give the source's answer to the question that was asked."""
        is_same = folded(self.question) in ("", folded(source.question))
        return source if is_same else replace(source, question=self.question, id=None)


_ASKING, _SERVED = TypeAdapter(Asking), TypeAdapter(Served)


class Journal:
    """Every change is on disk when its method returns. Any thread may call them."""

    def __init__(self, file: Path, secrets: Sequence[str] = ()):
        self._secrets = [json.dumps(secret)[1:-1] for secret in secrets]
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
            bring_up_to_date(self._db, file)
        except sqlite3.Error as error:
            raise UserError(f"Cannot read {file}: {first_line(error)}.") from None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def ask(self, key: str, asking: Asking, taken: Collection[int] = ()) -> int:
        """The question's number. It is an earlier one only for its own caller, or once shared."""
        query = "SELECT id FROM questions WHERE key = ? AND NOT delivered AND NOT declined"
        own = asking.caller if is_known(asking.caller) else None
        found = self._rows(f"{query} AND (shared OR caller = ?)", key, own)
        earlier = [int(number) for (number,) in found if number not in taken]
        return earlier[0] if earlier else self._insert(key, asking)

    def dispute(self, reply_id: str, asking: Asking) -> None:
        """A second correction of one reply takes the place of the first."""
        self._rows("DELETE FROM questions WHERE key = ? AND answer IS NULL", reply_id)
        self._insert(reply_id, asking)

    def open_questions(self, only: int | None = None) -> list[tuple[int, str, Asking]]:
        query = "SELECT id, time, asking, caller FROM questions WHERE id = coalesce(?, id)"
        rows = self._rows(f"{query} AND answer IS NULL AND NOT declined", only)
        return [(number, time, _asking(*stored)) for number, time, *stored in rows]

    def answer(self, number: int, advice: Advice) -> None:
        query = "UPDATE questions SET answer = ?, explanation = ?, shared = ? WHERE id = ?"
        self._rows(query, advice.answer, advice.explanation, advice.share, number)

    def decline(self, number: int, is_declined: bool) -> bool:
        query = "UPDATE questions SET declined = ? WHERE id = ? AND answer IS NULL"
        query += " AND declined != ? RETURNING id"
        return bool(self._rows(query, is_declined, number, is_declined))

    def advice(self, number: int) -> Advice | None:
        return next((advice for _, _, advice in self._answered("id = ?", number)), None)

    def answered(self) -> list[tuple[int, Asking, Advice]]:
        return self._answered("TRUE")

    def mark(self, number: int, *, delivered: bool) -> None:
        """Its answer is in the memory."""
        query = "UPDATE questions SET learned = 1, delivered = max(delivered, ?) WHERE id = ?"
        self._rows(query, delivered, number)

    def unlearned(self) -> list[tuple[int, Asking, Advice]]:
        return self._answered("NOT learned")

    def record(self, reply_id: str, served: Served) -> None:
        query = "INSERT INTO replies (id, time, served, caller) VALUES (?, ?, ?, ?)"
        update = "ON CONFLICT (id) DO UPDATE SET served = excluded.served"
        self._rows(f"{query} {update}", reply_id, _now(), self._json(served), served.caller)

    def reply(self, reply_id: str) -> Served | None:
        rows = self._rows("SELECT served, caller FROM replies WHERE id = ?", reply_id)
        return next((_served(*row) for row in rows), None)

    def rate(self, reply_id: str, score: float | None, correction: str | None) -> None:
        changes = "score = coalesce(?, score), correction = coalesce(?, correction)"
        correction = correction and redacted(correction, self._secrets)
        self._rows(f"UPDATE replies SET {changes} WHERE id = ?", score, correction, reply_id)

    def replies(self) -> Iterator[tuple[str, Served, float | None, str | None]]:
        query = "SELECT id, score, correction, served, caller FROM replies ORDER BY rowid"
        for name, score, correction, *stored in self._db.execute(query):
            yield name, _served(*stored), score, correction

    def share_unreviewed(self) -> None:
        self._rows("UPDATE questions SET shared = 1 WHERE caller = ?", UNREVIEWED)
        self._rows("UPDATE replies SET caller = ? WHERE caller = ?", NOBODY, UNREVIEWED)

    def erase(self, holds: Callable[[Any], bool], dry_run: bool) -> int:
        """Delete the questions and replies with a value that `holds` a text, and count them."""
        count = 0
        for table, columns in _TEXTS.items():
            rows = self._db.execute(f"SELECT rowid, caller, {columns} FROM {table}")
            found = [
                [number]
                for number, caller, record, *texts in rows
                if holds([user_of(caller), json.loads(record), texts])
            ]
            count += len(found)
            if not dry_run:
                self._db.executemany(f"DELETE FROM {table} WHERE rowid = ?", found)
        if not dry_run:  # free pages and the log keep what is deleted
            self._db.execute("VACUUM")
            if self._rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise UserError("Another program has the journal open. Close it, and erase again.")
        return count

    def _insert(self, key: str, asking: Asking) -> int:
        query = "INSERT INTO questions (key, time, asking, caller) VALUES (?, ?, ?, ?) RETURNING id"
        return int(self._rows(query, key, _now(), self._json(asking), asking.caller)[0][0])

    def _answered(self, condition: str, *values: object) -> list[tuple[int, Asking, Advice]]:
        query = "SELECT id, answer, explanation, shared, asking, caller FROM questions"
        rows = self._rows(f"{query} WHERE answer IS NOT NULL AND {condition}", *values)
        return [
            (number, _asking(*stored), Advice(answer, explanation, bool(shared)))
            for number, answer, explanation, shared, *stored in rows
        ]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _json(self, record: Asking | Served) -> str:
        return redacted(json.dumps(asdict(record), default=str), self._secrets)


def _asking(text: str, caller: str) -> Asking:
    """The caller has a column of its own, since redaction could give two callers one name."""
    return _ASKING.validate_python(json.loads(text) | {"caller": caller})


def _served(text: str, caller: str) -> Served:
    return _SERVED.validate_python(reply_fields(text, caller) | {"caller": caller})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
