"""From a function or a JSON schema to a checked tool, and from its result to text."""

import asyncio
import itertools
import json
import sqlite3
import threading
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import Placeholder, partial, update_wrapper, wraps
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from typing import Annotated, Literal

import cloudpickle
import jsonschema
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, ConfigDict, Field
from scripted import CHAT, episode, results

from apprentice import Tool, ToolCall, ToolEnv, UserError
from apprentice.agents import arguments
from apprentice.agents.tool import with_errors
from apprentice.checks.calls import idle_call
from apprentice.errors import StopRun

SECRET = {"Anna": "hunter2"}


def play(tool, *calls):
    replies = [f"<call>{tool.name} {json.dumps(call)}" for call in calls]
    return episode([*replies, "x"], env=lambda _: ToolEnv("?", [tool], outcome=len))


def charged(played):
    return ["malformed" in step.rewards for step in played.steps[:-1]]


def parameters(function):
    return Tool(function, name="f").schema["function"]["parameters"]


def lookup(name: str, records: "NotImported") -> "NotImported":  # noqa: F821
    """Read a record.

    Args:
        records: All of them.
    """
    return records[name]


def records_first(records, name: str):
    """Read a record."""
    return records[name]


def with_options(name: str, **options):
    """Read a record."""
    return options["records"][name]


def logged(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        partial(lookup, records=SECRET),
        partial(records_first, SECRET),
        partial(with_options, records=SECRET),
        partial(logged(lookup), records=SECRET),
        logged(update_wrapper(partial(lookup, records=SECRET), lookup)),
        update_wrapper(partial(records_first, SECRET), records_first),
        partial(update_wrapper(partial(lookup, records={}), lookup), records=SECRET),
    ],
)
@pytest.mark.parametrize("schema", [None, {"properties": {"name": {"type": "string"}}}])
def test_the_model_neither_sees_nor_sets_a_bound_argument(function, schema):
    tool = Tool(function, parameters=schema)
    played = play(tool, {"name": "Anna"}, {"name": "Anna", "records": {"Anna": "forged"}})
    prompt = CHAT.template.decode(played.steps[0].prompt_ids)
    assert "Read a record." in prompt and "hunter2" not in prompt and "records:" not in prompt
    assert list(tool.schema["function"]["parameters"]["properties"]) == ["name"]
    assert results(played)[0] == "hunter2" and charged(played) == [False, True]


class Cabin(Enum):
    ECONOMY = "economy"


class Guest(BaseModel):
    name: str
    born: date | None = None


def test_the_schema_of_an_ordinary_function_is_the_text_that_trained_models_have_read():
    def book(guest: Guest, note, cabin: Cabin = Cabin.ECONOMY, tags: list[str] | None = None):
        """Book.

        Args:
            guest: Who.
            tags: Which.
        """

    assert json.dumps(parameters(book)) == (
        '{"type": "object", "properties": {"guest": {"$ref": "#/$defs/Guest", "description": '
        '"Who."}, "note": {}, "cabin": {"$ref": "#/$defs/Cabin", "default": "economy"}, "tags": '
        '{"anyOf": [{"items": {"type": "string"}, "type": "array"}, {"type": "null"}], "default": '
        'null, "description": "Which."}}, "required": ["guest", "note"], "$defs": {"Cabin": '
        '{"enum": ["economy"], "title": "Cabin", "type": "string"}, "Guest": {"properties": '
        '{"name": {"type": "string"}, "born": {"anyOf": [{"format": "date", "type": "string"}, '
        '{"type": "null"}], "default": null}}, "required": ["name"], "title": "Guest", "type": '
        '"object"}}}'
    )


def test_a_signatures_metadata_is_read_as_pydantic_reads_it():
    def book(
        city: Annotated[str, Field(description="Where.", min_length=2)],
        from_: Annotated[str, "When."] = Field(alias="from"),
        nights: int = Field(default=2, le=7),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        beds: "Annotated[int, Field(gt=0, description='How many.')]" = 1,
    ):
        return [city, from_, nights, tags, beds]

    good = {"city": "Rome", "from": "May"}
    bad = [good | {"nights": 99}, good | {"city": "R"}, good | {"beds": 0}, {"city": "Rome"}]
    played, schema = play(Tool(book), good, *bad), parameters(book)
    assert results(played)[0] == '["Rome", "May", 2, [], 1]'
    assert charged(played) == [False, True, True, True, True]
    assert schema["required"] == ["city", "from"]
    assert schema["properties"]["nights"] == {"default": 2, "maximum": 7, "type": "integer"}
    descriptions = [own.get("description") for own in schema["properties"].values()]
    assert descriptions == ["Where.", "When.", None, None, "How many."]


def test_a_strict_model_takes_what_its_schema_allows():
    class Stay(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date
        beds: tuple[int, int]

    def book(stay: Stay):
        return [stay.day.year, stay.beds]

    good = {"day": "2024-05-01", "beds": [1, 2]}
    played = play(Tool(book), {"stay": good}, {"stay": good | {"beds": ["1", 2]}})
    assert results(played)[0] == "[2024, [1, 2]]" and charged(played) == [False, True]


def test_a_fields_default_applies_under_a_given_schema():
    def book(city=Field(), nights=Field(default=2), tags=Field(default_factory=list)):  # noqa: B008
        return [city, nights, tags]

    tool = Tool(book, parameters={"properties": {"city": {}, "nights": {}}})
    played = play(tool, {"city": "Rome"}, {"city": "Rome", "nights": 3}, {})
    assert results(played)[:2] == ['["Rome", 2, []]', '["Rome", 3, []]']
    assert charged(played) == [False, False, True]


def test_further_keyword_arguments_are_offered_and_checked():
    def find(table: str, **limits: int):
        return [table, limits]

    played = play(Tool(find), {"table": "t", "age": "7"}, {"table": "t", "age": "old"})
    assert results(played)[0] == '["t", {"age": 7}]' and charged(played) == [False, True]
    assert parameters(find)["additionalProperties"] == {"type": "integer"}


def takes_a_connection(db: sqlite3.Connection): ...


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tool(lambda *words: 1, "f"), r"cannot fill \*words"),
        (lambda: Tool(lambda **options: 1, "f"), r"\*\*options does not tell"),
        (lambda: Tool(takes_a_connection), "functools.partial.*sqlite3.Connection"),
        (lambda: Tool(lookup), "type of records.*NotImported"),
        (lambda: Tool(partial(pow, Placeholder, 2)), "Placeholder.*by name"),
        (lambda: Tool(len, "two words"), "held a space"),
        (lambda: Tool(partial(lambda key: 1, key="hunter2")), "^(?!.*hunter2).*named function"),
        (lambda: ToolEnv("?", [{"type": "function"}], outcome=len), "parameters=SCHEMA"),
        (lambda: Tool(len, parameters={"type": "function"}), '"type": "object"'),
        (lambda: Tool(len, parameters={"properties": {"a": {"type": "str"}}}), "properties.a.type"),
        (lambda: Tool(len, parameters={"properties": {"a": {"type": str}}}), "not JSON serial"),
        (lambda: Tool(len, parameters={"$ref": "#/$defs/Gone"}), "Gone"),
        (lambda: Tool(len, parameters={"properties": {"a": {}}}), "'a', which the function"),
        (lambda: Tool(len, parameters={}), "needs 'obj'"),
    ],
)
def test_what_cannot_work_is_refused_when_the_tool_is_made(make, cause):
    with pytest.raises(UserError, match=cause):
        make()


def closure(annotation, default):
    def f(x: annotation = default):
        return x

    return Tool(f)


@pytest.mark.parametrize("pair", [(1, True), (0.0, 0), ((1,), (True,)), (0.0, -0.0)])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: Field(default=value)])
def test_tools_whose_defaults_are_equal_but_not_the_same_keep_their_own(pair, wrap):
    assert [repr(closure(object, wrap(v)).check({})["x"]) for v in pair] == list(map(repr, pair))


def test_a_schema_does_not_depend_on_the_tools_that_were_made_before_it():
    closure(Literal["x", "y"], "x")
    schema = closure(Literal["y", "x"], "x").schema["function"]["parameters"]
    assert schema["properties"]["x"]["enum"] == ["y", "x"]


def test_a_closure_that_is_made_for_each_episode_builds_its_checks_once(monkeypatch):
    def make():
        closure(Annotated[str, Field(pattern="^a")], Field("a", max_length=3))
        Tool(lambda **_: 1, "f", parameters={"properties": {"once": {}}})

    make()
    monkeypatch.setattr(arguments, "create_model", None)
    monkeypatch.setattr(jsonschema.Draft202012Validator, "check_schema", None)
    make()
    with pytest.raises(TypeError, match="not callable"):
        closure(int, 918273)


ORDER = {
    "type": "object",
    "properties": {
        "year": {"$ref": "#/definitions/Year"},
        "count": {"type": "integer", "maximum": 3},
    },
    "required": ["year", "count"],
    "definitions": {"Year": {"enum": ["2023"]}},
}


def order(year, count, is_free=False):
    return f"{count} of {year}"


def test_a_tool_from_a_schema_is_checked_like_any_other():
    tool = cloudpickle.loads(cloudpickle.dumps(Tool(order, "shop.order", "Buy.", parameters=ORDER)))
    good = {"year": "2023", "count": 2}
    bad = [good | {"count": 4}, {"count": 1}, good | {"is_free": True}, good | {"other": 1}]
    played = play(tool, good, *bad)
    assert tool.schema["function"] == {
        "name": "shop.order",
        "description": "Buy.",
        "parameters": ORDER,
    }
    assert '"enum": ["2023"]' in CHAT.template.decode(played.steps[0].prompt_ids)
    assert charged(played) == [False, True, True, True, True]
    assert results(played)[:2] == [
        "2 of 2023",
        "Error: bad arguments for shop.order: count: 4 is greater than the maximum of 3",
    ]


def test_a_reference_to_a_url_is_never_fetched():
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{server.server_port}/a.json"}}}
        with pytest.raises(UserError, match="is not within the schema"):
            Tool(lambda a: a, "f", parameters=schema)
        with_errors([ToolCall("f", {"a": 1})], [{"name": "f", "parameters": schema}])
        server.shutdown()
    assert not fetched


def test_calls_get_an_error_if_they_name_no_tool_or_break_its_schema():
    def double(number: int): ...

    offered = [double, {"type": "function", "function": {"name": "order", "parameters": ORDER}}]
    calls = {
        None: ToolCall("double", {"number": "7"}, id="first"),
        "number: Input should be a valid integer": ToolCall("double", {"number": "x"}),
        "count: 4 is greater": ToolCall("order", {"year": "2023", "count": 4}),
        "no tool 'other'; the tools are double, order": ToolCall("other"),
        "as it was": ToolCall("", error="as it was"),
    }
    judged = with_errors(list(calls.values()), offered)
    assert judged[0] == calls[None]
    for (cause, call), after in list(zip(calls.items(), judged, strict=True))[1:]:
        assert cause in after.error and after.arguments == call.arguments


@pytest.mark.parametrize(
    "broken", [{"type": "float"}, {"$ref": "#/nowhere"}, {"pattern": "("}, {"enum": 3}, 7]
)
def test_the_senseless_part_of_an_offered_schema_is_not_the_models_mistake(broken):
    schema = {"type": "dict", "properties": {"a": broken, "b": {"type": "string"}}}
    calls = [ToolCall("f", {"a": "x", "b": "y"}), ToolCall("f", {"b": 1})]
    good, bad = with_errors(calls, [{"name": "f", "parameters": schema}])
    assert good.error is None and "not of type 'string'" in bad.error


@pytest.mark.parametrize(
    "schema",
    [
        ORDER,
        {"properties": {"a": {"type": ["null", "integer"], "minimum": 500}, "b": True}},
        {"properties": {"a": {"oneOf": [{"type": "boolean"}]}}},
        {"allOf": [{"properties": {"a": {"type": "integer"}}}, {"required": ["a"]}]},
    ],
)
def test_the_calls_that_check_makes_up_fit_the_schema(schema):
    call = idle_call({"name": "f", "parameters": schema})
    assert call.arguments and jsonschema.Draft202012Validator(schema).is_valid(call.arguments)


@dataclass
class Booking:
    guest: Guest
    token: str = field(default="hunter2", repr=False)


class Plain:
    def __init__(self):
        self.size, self._private = 2, 3


def rows(query="SELECT 1 AS id, x'41ff' AS data"):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    return db.execute(query)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: Booking(Guest(name="Zoë")), {"guest": {"name": "Zoë", "born": None}}),
        (lambda: rows().fetchone(), {"id": 1, "data": "A\ufffd"}),
        (rows, [{"id": 1, "data": "A\ufffd"}]),
        (lambda: {date(2024, 5, 1): Decimal("1.50")}, {"2024-05-01": "1.50"}),
        (lambda: {Cabin.ECONOMY: datetime(2024, 5, 1, 9)}, {"economy": "2024-05-01T09:00:00"}),
        (lambda: {(1, 2): {"b", "c", "a"}, None: 1}, {"[1, 2]": ["a", "b", "c"], "null": 1}),
        (lambda: {np.int64(1): np.array([0.5, np.nan, np.inf])}, {"1": [0.5, None, "inf"]}),
        (lambda: (n * n for n in range(3)), [0, 1, 4]),
        (lambda: [Plain(), SimpleNamespace(a=1)], [{"size": 2}, {"a": 1}]),
        (lambda: pd.DataFrame({"a": [1, None]}, dtype="Int64"), {"a": {"0": 1, "1": None}}),
        (
            lambda: pd.concat([pd.DataFrame({"a": [n]}) for n in (1, 2)]),
            {"a": [{"0": 1}, {"0": 2}]},
        ),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), [{"a": {"0": 1}}, {"a": {"0": 2}}]),
        (lambda: pd.Series([1, 2], ["x", "x"]), [{"x": 1}, {"x": 2}]),
        (
            lambda: rows("SELECT 'Ann' AS n, 'Sales' AS n").fetchone(),
            [{"n": "Ann"}, {"n": "Sales"}],
        ),
        (lambda: {1: "a", "1": "b"}, [{"1": "a"}, {"1": "b"}]),
        (lambda: np.array(["2024-05-01", "NaT"], "datetime64[ns]"), ["2024-05-01T00:00:00", None]),
        (
            lambda: [np.timedelta64(10**9, "ns"), np.datetime64("2024-05-01")],
            ["PT1S", "2024-05-01"],
        ),
    ],
)
def test_a_result_that_is_not_text_is_shown_as_json(function, expected):
    assert results(play(Tool(function, "f"), {})) == [json.dumps(expected, ensure_ascii=False)]


def test_an_endless_result_is_shortened(monkeypatch):
    monkeypatch.setattr("apprentice.agents.results.MAX_RESULT_CHARS", 8)
    assert asyncio.run(Tool(lambda: itertools.count(), "f").run({})).startswith("[0, 1, 2... [")


def test_a_tool_can_stop_the_run():
    def tool():
        raise StopRun("no key")

    with pytest.raises(StopRun):
        asyncio.run(Tool(tool).run({}))
