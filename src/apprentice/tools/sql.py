"""A read-only SQL tool for SQLite."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from apprentice.agents.tool import read_only
from apprentice.chat.messages import shorten
from apprentice.errors import InfrastructureError, UserError

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# The clock cannot stop a function in mid-call, so these keep every single call short.
_LIMITS = {
    sqlite3.SQLITE_LIMIT_LENGTH: 250_000,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 10_000,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 500,
}
_NOT_THE_QUERYS_FAULT = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
}
_LONGEST_CELL = 1000


class Database:
    """Give `database.sql` to the agent. One object serves any number of episodes.

    Args:
        source: A SQLite file, or the bytes of `Connection.serialize()`.
    """

    def __init__(self, source: str | Path | bytes, max_rows: int = 20, seconds: float = 2.0):
        self.source = source if isinstance(source, bytes) else Path(source).resolve()
        self.max_rows, self.seconds = max_rows, seconds
        try:
            self.schema()
        except sqlite3.Error as error:
            name = "the given bytes" if isinstance(source, bytes) else source
            raise UserError(f"Cannot read {name} as a SQLite database: {error}.") from None

    def schema(self) -> str:
        """The statements that made the tables and views, for a prompt."""
        query = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB ?"
        with closing(self._connect()) as db:
            return "\n".join(statement for (statement,) in db.execute(query, ["sqlite_*"]))

    @read_only
    def sql(self, query: str) -> str:
        """Run one SQLite SELECT."""
        try:
            with closing(self._connect()) as db:
                return self._run(db, query)
        except (sqlite3.Error, UnicodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _NOT_THE_QUERYS_FAULT:
                raise InfrastructureError(f"the database failed: {error}") from None
            if code == sqlite3.SQLITE_INTERRUPT:
                return f"Error: the query took more than {self.seconds:g} seconds."
            if code == sqlite3.SQLITE_AUTH or "not authorized" in str(error):
                return "Error: not allowed. The database is read-only, so use SELECT."
            return f"Error: {error}"

    def _connect(self) -> sqlite3.Connection:
        if isinstance(self.source, Path):
            return sqlite3.connect(f"{self.source.as_uri()}?mode=ro", uri=True)
        db = sqlite3.connect(":memory:")
        db.deserialize(self.source)
        return db

    def _run(self, db: sqlite3.Connection, query: str) -> str:
        db.text_factory = lambda text: text.decode(errors="replace")
        db.execute("SELECT 1 FROM sqlite_master")  # reads the schema, which the limits might refuse
        for limit, value in _LIMITS.items():
            db.setlimit(limit, value)
        db.set_authorizer(_only_reading)
        deadline = time.monotonic() + self.seconds
        db.set_progress_handler(lambda: time.monotonic() > deadline, 100)
        cursor = db.execute(query)
        if not (rows := cursor.fetchmany(self.max_rows + 1)):
            return "No rows."
        table = [[column[0] for column in cursor.description], *rows[: self.max_rows]]
        more = [f"(only the first {self.max_rows} rows)"] if len(rows) > self.max_rows else []
        return "\n".join([*(" | ".join(map(_cell, row)) for row in table), *more])


def _only_reading(action: int, subject: str | None, *_: str | None) -> int:
    # Opening a virtual table, such as json_each or a full-text index, asks for these two.
    is_pragma = action == sqlite3.SQLITE_PRAGMA and subject in ("table_info", "data_version")
    harmless = is_pragma or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
    return sqlite3.SQLITE_OK if action in _READING or harmless else sqlite3.SQLITE_DENY


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    text = f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)
    text = shorten(text, _LONGEST_CELL)
    # Quoted where it could pass for more cells or rows.
    return text if text.isprintable() and "|" not in text else json.dumps(text, ensure_ascii=False)
