"""How a memory is stored, and how one of an earlier format is brought up to date."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from apprentice.advice.audiences import EVERYONE, UNREVIEWED
from apprentice.errors import UserError
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run

FORMAT = 2

_FORMAT_1 = """
    CREATE TABLE encoder (name TEXT NOT NULL);
    CREATE TABLE entries (
        kind TEXT NOT NULL, question TEXT NOT NULL, text TEXT NOT NULL, stream TEXT NOT NULL,
        scope TEXT NOT NULL, position INTEGER NOT NULL, corrected INTEGER NOT NULL,
        id INTEGER PRIMARY KEY AUTOINCREMENT, vector BLOB NOT NULL
    );
    CREATE INDEX shelves ON entries (kind, stream);
"""
_TO_FORMAT_2 = f"""
    ALTER TABLE entries ADD COLUMN audience TEXT NOT NULL DEFAULT '{EVERYONE}';
    CREATE INDEX by_question ON entries (question COLLATE NOCASE);
    -- For a served memory, the last of training's entries that it began with.
    CREATE TABLE branch (last_id INTEGER NOT NULL);
    INSERT INTO branch VALUES (0);
    PRAGMA user_version = 2;
"""
SCHEMA = _FORMAT_1 + _TO_FORMAT_2

_CONTENTS = "SELECT id, kind, question, text, stream, scope FROM entries"


def read_into(copy: sqlite3.Connection, file: Path) -> None:
    """Only the copy is migrated. The file stays as it is."""
    with _reading(file) as source:
        source.backup(copy)
    if (found := copy.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise UserError(f"The memory {file} has format {found}. Upgrade Apprentice.")
    if found == 1:
        copy.executescript(_TO_FORMAT_2)
        if run := run_served_from(file):
            _hold_back_what_was_served(copy, run)


def run_served_from(file: Path) -> Run | None:
    run = Run(file.resolve().parent.parent)
    is_served = run.served_memory_file == file.resolve() and run.info_file.exists()
    return Run.open(run.path) if is_served else None


def _hold_back_what_was_served(copy: sqlite3.Connection, run: Run) -> None:
    """What no checkpoint holds was taught for a caller, and may be that caller's alone."""
    trained: dict[tuple[str, ...], int] = {}
    for folder in run.checkpoints().values():
        with suppress(sqlite3.Error), _reading(folder / MEMORY_FILE) as checkpoint:
            trained |= {tuple(content): n for n, *content in checkpoint.execute(_CONTENTS)}
    for number, *content in copy.execute(_CONTENTS).fetchall():
        if tuple(content) not in trained:
            copy.execute("UPDATE entries SET audience = ? WHERE id = ?", [UNREVIEWED, number])
        elif trained[tuple(content)] == number:
            copy.execute("UPDATE branch SET last_id = max(last_id, ?)", [number])


def _reading(file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True))
