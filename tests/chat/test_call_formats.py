"""Calls as real templates write them, and as models do, in every format."""

import json
from functools import cache
from typing import Literal

import families
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from apprentice import Tool, ToolCall
from apprentice.chat import json_text, syntaxes
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import assistant_message

QUESTION = {"role": "user", "content": "Who?"}
IN_JSON = ["qwen2_5", "qwen3", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "smollm2"]
IN_XML = ["qwen3_5_nothink", "nemotron_3_nano", "glm4moe"]
IN_PYTHON = ["qwen3_coder_v2"]  # XML whose lists and objects are written as Python prints them


@cache
def chat_of(family):
    if family in families.FAMILIES:
        return families.chat_of(family)
    return ChatFormat.of(tiny.tokenizer(tiny.real_template(family), families.IM, families.TAGS))


def offering(schema, name="shop.find"):
    return [{"type": "function", "function": {"name": name, "parameters": schema}}]


def written(family, arguments, tools, count=1):
    calls = [ToolCall(tools[0]["function"]["name"], arguments)] * count
    return chat_of(family).template.encode_reply(assistant_message("", calls), tools)


def read(family, reply, tools):
    template = chat_of(family).template
    ids = template.tokenizer.encode(reply) if isinstance(reply, str) else reply
    calls = chat_of(family).parse(template.encode([QUESTION], tools), ids, tools).calls
    return [call.error or json.dumps(call.arguments) for call in calls]  # 1 is not True


def as_text(family, arguments, tools):
    chat = chat_of(family)
    return chat.template.decode(chat.body(written(family, arguments, tools)))


MARKERS = ["<call>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
MARKERS += ["<function=f>", "</function>", "</parameter>", "</arg_value>", "<think>", "</think>"]
MARKERS += ["<|im_end|>", "\n", " ", '"', "\\", "}", "7", "null", "True", "[]"]
TEXT = st.lists(st.sampled_from(MARKERS) | st.text(max_size=3), max_size=5).map("".join)
KEY = TEXT.filter(lambda key: "<|" not in key)  # Transformers escapes control tokens only in values
NUMBER = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBER | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEY, inner, max_size=3),
    max_leaves=4,
)
WORDS = TEXT.map("word {}".format)  # where a schema also allows other types, "7" reads as 7
TYPED = st.one_of(
    st.tuples(st.just(schema), values)
    for schema, values in [
        ({"type": "string"}, TEXT),
        ({"type": "number"}, NUMBER),
        ({"type": "boolean"}, st.booleans()),
        ({"type": "array"}, st.lists(JSON, max_size=2)),
        ({"type": "object"}, st.dictionaries(KEY, JSON, max_size=2)),
        ({"type": ["string", "null"]}, st.none() | WORDS | st.integers().map(str)),
        ({"$ref": "#/$defs/Year"}, st.sampled_from(["2023", "true", 7])),
        ({"allOf": [{"$ref": "#/$defs/Text"}]}, TEXT),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, WORDS | st.lists(TEXT, max_size=2)),
        ({}, WORDS | JSON.filter(lambda value: not isinstance(value, str))),
    ]
)
DEFINITIONS = {"Year": {"enum": ["2023", "true", 7]}, "Text": {"type": "string"}}


def ends_an_xml_call(value):
    text = "".join(str(value).replace("\\n", "").split())
    return "</parameter></function></tool_call>" in text or "</arg_value></tool_call>" in text


@pytest.mark.parametrize("family", IN_JSON + IN_XML)
@given(st.dictionaries(st.sampled_from(["a", "name", "arguments", "é-b"]), TYPED, max_size=3))
def test_any_valid_arguments_survive_writing_and_parsing(family, typed):
    if family in IN_XML:
        typed = {name: pair for name, pair in typed.items() if not ends_an_xml_call(pair[1])}
    properties = {name: schema for name, (schema, _) in typed.items()}
    tools = offering({"type": "object", "properties": properties, "$defs": DEFINITIONS})
    arguments, count = {name: value for name, (_, value) in typed.items()}, 2 - ("llama" in family)
    reply = written(family, arguments, tools, count)
    assert read(family, reply, tools) == [json.dumps(arguments)] * count


TEXTS = offering(
    {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
)


@pytest.mark.parametrize("family", IN_JSON + IN_XML)
def test_a_marker_or_a_whole_call_within_a_string_stays_text(family):
    call = as_text(family, {"a": "x", "b": "y"}, TEXTS)
    for text in (*MARKERS, call, f"Write\n{call}\nor {call}."):
        arguments = {"a": text, "b": text}
        assert read(family, written(family, arguments, TEXTS), TEXTS) == [json.dumps(arguments)]


@pytest.mark.parametrize("family", IN_JSON + IN_XML)
@pytest.mark.parametrize(
    "after", [" I will wait.", '\n\nIt has "a": {x}', ", then I answer", "\n1. Wait </tool_call>"]
)
def test_a_sentence_after_a_valid_call_leaves_it_valid(family, after):
    assert read(family, as_text(family, {"a": "x"}, TEXTS) + after, TEXTS) == ['{"a": "x"}']


@pytest.mark.parametrize("family", IN_JSON)
@pytest.mark.parametrize("indent", [None, 2])
def test_arguments_may_be_a_json_string(family, indent):
    arguments = {"a": 'é "<tool_call>"\n'}
    quoted = json.dumps(json.dumps(arguments, indent=indent))
    assert read(family, as_text(family, {}, TEXTS).replace("{}", quoted), TEXTS) == [
        json.dumps(arguments)
    ]


@pytest.mark.parametrize("family", IN_JSON)
@pytest.mark.parametrize("broken", ['"[1]"', '"a"', '{"a": "x"}}', '{"a": "x"} {"b": "y"}'])
def test_no_part_of_a_broken_call_is_run(family, broken):
    (error,) = read(family, as_text(family, {}, TEXTS).replace("{}", broken), TEXTS)
    assert error.startswith("malformed")


@pytest.mark.parametrize("family", [f for f in IN_JSON + IN_XML if "llama" not in f])
def test_a_call_that_breaks_off_in_a_string_does_not_swallow_the_next(family):
    call = as_text(family, {"a": "xyz"}, TEXTS)
    first, second = read(family, f"{call.partition('yz')[0]}\n{call}", TEXTS)
    assert first.startswith("malformed") and second == '{"a": "xyz"}'


def test_a_second_call_is_not_dropped_as_text_after_the_first():
    call = as_text("llama3_1", {}, TEXTS)
    assert "one call at most" in read("llama3_1", f"{call}\nAnd:\n{call}", TEXTS)[0]
    assert read("smollm2", "<call>f {} <call>g {}", TEXTS) == ["{}", "{}"]


class Stay(BaseModel):
    nights: int


def book(code: str, stay: Stay, cities: str | list[str], year: Literal["2023", 7], fee: float): ...


@pytest.mark.parametrize("family", IN_XML + IN_PYTHON)
def test_xml_arguments_get_the_types_of_a_functions_signature(family):
    arguments = {
        "code": "12",
        "stay": {"nights": 2},
        "cities": ["Rome"],
        "year": "2023",
        "fee": 1.5,
    }
    tools = [Tool(book).schema]
    assert read(family, written(family, arguments, tools), tools) == [json.dumps(arguments)]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (
            {
                "$ref": "#/definitions/A",
                "definitions": {"A": {"properties": {"a": {"const": "7"}}}},
            },
            "7",
        ),
        ({"oneOf": [{"properties": {"a": {"type": "string"}}}]}, "7"),
        ({"additionalProperties": {"type": "string"}}, "7"),
        ({"type": "dict", "properties": {"a": {"type": "string"}}}, "7"),
        ({"properties": {"a": True}}, 7),
        # An invalid value keeps the type that was meant, so that its error makes sense.
        ({"properties": {"a": {"type": ["string", "null"], "minLength": 3}}}, "7"),
        (
            {"properties": {"a": {"anyOf": [{"type": "integer", "maximum": 3}, {"type": "null"}]}}},
            7,
        ),
        ({"properties": {"a": {"type": "array", "items": {"type": "integer"}}}}, ["7", "8"]),
    ],
)
def test_xml_arguments_are_typed_by_the_whole_schema(schema, value):
    reply = written("glm4moe", {"a": value}, offering(schema))
    assert read("glm4moe", reply, offering(schema)) == [json.dumps({"a": value})]


def test_a_call_that_transformers_reads_is_typed_by_the_whole_schema_too():
    from trl.chat_template_utils import minicpm5_template

    tokenizer = tiny.tokenizer(tiny.real_template("minicpm5"), families.IM)
    tokenizer.response_template = minicpm5_template
    chat, tools = ChatFormat.of(tokenizer), [Tool(book).schema]
    call = ToolCall("book", {"code": "A1", "stay": {"nights": 2}})
    reply = chat.template.encode_reply(assistant_message("", [call]), tools)
    (found,) = chat.parse(chat.template.encode([QUESTION], tools), reply, tools).calls
    assert chat.syntax is None and found.arguments == call.arguments


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_a_call_with_quoted_arguments_can_be_found_in_the_templates_text(family):
    arguments = {"a": "é\n"}
    own = as_text(family, {}, TEXTS).replace("{}", json.dumps(json.dumps(arguments, indent=2)))
    assert syntaxes.with_arguments_as_objects(own) == as_text(family, arguments, TEXTS)


@pytest.mark.parametrize("syntax", syntaxes.SYNTAXES)
@pytest.mark.parametrize("rest", ['{"', '{"a": "', '{"a": [', '{"a": \\"', '{"a": ["", "'])
def test_no_part_of_a_reply_is_read_over_and_over(syntax, rest, monkeypatch):
    scanned, pattern = [], json_text._COULD_BE_JSON

    class Counting:
        def match(self, text, start):
            found = pattern.match(text, start)
            scanned.append(len(found[0]))
            return found

    monkeypatch.setattr(json_text, "_COULD_BE_JSON", Counting())
    markers = ("\n<call>f ", "<tool_call>", "[TOOL_CALLS]f[ARGS]")
    for reply in ('{"name": ' + (marker + rest) * 500 for marker in markers):
        scanned.clear()
        syntax(reply, [])
        assert sum(scanned) <= 2 * len(reply)
