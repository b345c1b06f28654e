"""What a served run keeps: the expert's questions, and the replies with their feedback."""

from __future__ import annotations

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from apprentice.advice.experts import Advice
from apprentice.chat.messages import ToolSchema
from apprentice.episode import Message
from apprentice.errors import UserError, first_line
from apprentice.redaction import redacted

FORMAT = 1
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS questions (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL, time TEXT NOT NULL,
        asking TEXT NOT NULL, answer TEXT, explanation TEXT,
        delivered INTEGER NOT NULL DEFAULT 0, learned INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX IF NOT EXISTS undelivered ON questions (key) WHERE NOT delivered;
    CREATE TABLE IF NOT EXISTS replies (
        id TEXT PRIMARY KEY, time TEXT NOT NULL, served TEXT NOT NULL, score REAL, correction TEXT
    );
    PRAGMA user_version = {FORMAT};
"""


@dataclass(frozen=True)
class Asking:
    """All that is needed to learn from the answer, even if its caller has gone."""

    task: dict[str, Any]
    messages: list[Message]
    tools: list[ToolSchema]


@dataclass(frozen=True)
class Served:
    task: dict[str, Any]
    """Empty if the question does not stand without the turns before it."""
    messages: list[Message]
    """The last prompt as the model read it, and the reply that the caller got."""
    tools: list[ToolSchema]
    own_replies: int = 1
    """How many of the last assistant messages belong to this request."""
    by_expert: bool = False


class Journal:
    """Every change is on disk when its method returns. Any thread may call them."""

    def __init__(self, file: Path, secrets: Sequence[str] = ()):
        self._secrets = [json.dumps(secret)[1:-1] for secret in secrets]
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
            if (found := self._rows("PRAGMA user_version")[0][0]) > FORMAT:
                raise UserError(f"{file} has format {found}. Upgrade Apprentice.")
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise UserError(f"Cannot read {file}: {first_line(error)}.") from None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def ask(self, key: str, asking: Asking) -> int:
        """The question's number. One whose answer no caller has had yet is not asked twice."""
        query = "INSERT INTO questions (key, time, asking) VALUES (?, ?, ?) RETURNING id"
        earlier = self._rows("SELECT id FROM questions WHERE key = ? AND NOT delivered", key)
        return int((earlier or self._rows(query, key, _now(), self._json(asking)))[0][0])

    def open_questions(self) -> list[tuple[int, str, Asking]]:
        rows = self._rows("SELECT id, time, asking FROM questions WHERE answer IS NULL")
        return [(number, time, Asking(**json.loads(text))) for number, time, text in rows]

    def answer(self, number: int, advice: Advice) -> bool:
        query = "UPDATE questions SET answer = ?, explanation = ? WHERE id = ? AND answer IS NULL"
        return bool(self._rows(f"{query} RETURNING id", advice.answer, advice.explanation, number))

    def dismiss(self, number: int) -> bool:
        query = "DELETE FROM questions WHERE id = ? AND answer IS NULL RETURNING id"
        return bool(self._rows(query, number))

    def advice(self, number: int) -> Advice | None:
        query = "SELECT answer, explanation FROM questions WHERE id = ? AND answer IS NOT NULL"
        return next((Advice(*row) for row in self._rows(query, number)), None)

    def mark(self, number: int, *, delivered: bool) -> None:
        """Its answer is in the memory."""
        query = "UPDATE questions SET learned = 1, delivered = max(delivered, ?) WHERE id = ?"
        self._rows(query, delivered, number)

    def unlearned(self) -> list[tuple[int, Asking, Advice]]:
        query = "SELECT id, asking, answer, explanation FROM questions"
        rows = self._rows(f"{query} WHERE answer IS NOT NULL AND NOT learned")
        return [(n, Asking(**json.loads(text)), Advice(*advice)) for n, text, *advice in rows]

    def record(self, reply_id: str, served: Served) -> None:
        query = "INSERT INTO replies (id, time, served) VALUES (?, ?, ?)"
        self._rows(query, reply_id, _now(), self._json(served))

    def rate(self, reply_id: str, score: float | None, correction: str | None) -> bool:
        changes = "score = coalesce(?, score), correction = coalesce(?, correction)"
        query = f"UPDATE replies SET {changes} WHERE id = ? RETURNING id"
        return bool(
            self._rows(query, score, correction and redacted(correction, self._secrets), reply_id)
        )

    def replies(self) -> Iterator[tuple[str, Served, float | None, str | None]]:
        for name, text, score, correction in self._db.execute(
            "SELECT id, served, score, correction FROM replies ORDER BY rowid"
        ):
            yield name, Served(**json.loads(text)), score, correction

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _json(self, record: Asking | Served) -> str:
        return redacted(json.dumps(asdict(record), default=str), self._secrets)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
