import sqlite3
from contextlib import closing

import pytest
import scripted

from apprentice import InfrastructureError, Tool, ToolEnv, UserError
from apprentice.tools import Database

COUNTING = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"


@pytest.fixture
def file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "my shop #1?.db")) as db:
        db.executescript("""
            CREATE TABLE items (name TEXT, price REAL);
            INSERT INTO items VALUES ('pan', 9.5), ('a | b' || char(10) || 'c', NULL);
            CREATE VIRTUAL TABLE notes USING fts5(body);
            INSERT INTO notes VALUES ('a good pan');
        """)
    return tmp_path / "my shop #1?.db"


@pytest.fixture(params=["file", "bytes"])
def database(request, file):
    return Database(file if request.param == "file" else file.read_bytes(), 2, seconds=0.2)


@pytest.mark.parametrize(
    ("query", "result"),
    [
        ("SELECT * FROM items", 'name | price\npan | 9.5\n"a | b\\nc" | NULL'),
        ("SELECT * FROM items WHERE 0", "No rows."),
        ("SELECT body FROM notes('pan')", "body\na good pan"),
        ("SELECT value FROM json_each('[7]')", "value\n7"),
        ("SELECT name FROM pragma_table_info('items')", "name\nname\nprice"),
        ("SELECT x'0011' AS b", "b\n<2 bytes>"),
        (COUNTING.format("n"), "n\n1\n2\n(only the first 2 rows)"),
        (COUNTING.format("max(n)"), "Error: the query took more than 0.2 seconds."),
        ("SELECT randomblob(900000000)", "Error: string or blob too big"),
        ("SELECT nope FROM items", "Error: no such column: nope"),
    ],
)
def test_results_and_errors_are_text(database, query, result):
    assert database.sql(query) == result


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM items",
        "WITH x AS (SELECT 1) UPDATE items SET price = 0",
        "SELECT 1; DROP TABLE items",
        "CREATE TEMP TABLE t (a)",
        "ATTACH '{folder}/new.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "PRAGMA writable_schema = ON",
        "UPDATE sqlite_master SET sql = ''",
        "SELECT load_extension('nothing')",
        "BEGIN EXCLUSIVE",
    ],
)
def test_nothing_but_reading_is_allowed(database, file, query):
    before = file.read_bytes()
    assert database.sql(query.format(folder=file.parent)).startswith("Error: ")
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == before


def test_a_lost_file_is_not_the_agents_fault(file):
    database = Database(file)
    assert "CREATE TABLE items (name TEXT, price REAL)" in database.schema()
    file.unlink()
    with pytest.raises(InfrastructureError):
        database.sql("SELECT 1")
    with pytest.raises(UserError, match="as a SQLite database"):
        Database(file)


def test_a_query_runs_again_after_the_database_was_locked(database, monkeypatch):
    outages, run = [InfrastructureError("locked")], database._run

    def flaky(*arguments):
        if outages:
            raise outages.pop()
        return run(*arguments)

    monkeypatch.setattr(database, "_run", flaky)
    env = ToolEnv("?", [database.sql], outcome=len)
    played = scripted.episode(['<call>sql {"query": "SELECT 7 AS n"}', "x"], env=lambda _: env)
    assert (scripted.results(played), outages) == (["n\n7"], [])
    assert Tool(database.sql, name="query").idempotent
    assert not Tool(database.sql, idempotent=False).idempotent
