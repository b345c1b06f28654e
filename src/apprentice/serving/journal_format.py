"""How the journal is stored, and how one of an earlier format is brought up to date."""

import json
import sqlite3
from pathlib import Path
from typing import Any

from apprentice.advice.audiences import NOBODY, UNREVIEWED
from apprentice.advice.briefing import ALIKE
from apprentice.errors import UserError

_TO_FORMAT_1 = """
    CREATE TABLE IF NOT EXISTS questions (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL, time TEXT NOT NULL,
        asking TEXT NOT NULL, answer TEXT, explanation TEXT,
        delivered INTEGER NOT NULL DEFAULT 0, learned INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX IF NOT EXISTS undelivered ON questions (key) WHERE NOT delivered;
    CREATE TABLE IF NOT EXISTS replies (
        id TEXT PRIMARY KEY, time TEXT NOT NULL, served TEXT NOT NULL, score REAL, correction TEXT
    );
"""
# Format 1 kept no callers, so whatever may hold an expert's words waits for a review.
_TO_FORMAT_2 = f"""
    ALTER TABLE questions ADD COLUMN caller TEXT NOT NULL DEFAULT '{NOBODY}';
    ALTER TABLE questions ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE questions ADD COLUMN declined INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE replies ADD COLUMN caller TEXT NOT NULL DEFAULT '{NOBODY}';
    UPDATE questions SET caller = '{UNREVIEWED}' WHERE answer IS NOT NULL;
    UPDATE questions SET asking = json_set(asking, '$.follows_turns', json('true'))
        WHERE json_valid(asking) AND 1 < (
            SELECT count(*) FROM json_each(asking, '$.messages')
            WHERE json_extract(value, '$.role') = 'user'
        );
    UPDATE replies SET caller = '{UNREVIEWED}'
        WHERE instr(served, '"by_expert": true') OR instr(served, '{ALIKE}');
"""
_MIGRATIONS = (_TO_FORMAT_1, _TO_FORMAT_2)
FORMAT = len(_MIGRATIONS)


def bring_up_to_date(db: sqlite3.Connection, file: Path) -> None:
    """Each step is one transaction, so a crash leaves a whole journal of some format."""
    if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise UserError(f"{file} has format {found}. Upgrade Apprentice.")
    db.execute("PRAGMA journal_mode = WAL")
    for reached, script in enumerate(_MIGRATIONS[found:], found + 1):
        db.executescript(f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {reached}; COMMIT;")


def reply_fields(stored: str, caller: str) -> dict[str, Any]:
    """Format 1 kept neither whether a reply is private, nor which entries it had recalled."""
    recalled: list[object] | None = None if ALIKE in stored else []
    return {"is_private": caller == UNREVIEWED, "recalled": recalled, **json.loads(stored)}
