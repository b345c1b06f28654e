import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import CHAT

from apprentice.chat import syntaxes
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat

A, B, AB, END = CHAT.template.tokenizer.convert_tokens_to_ids(["a", "b", "ab", "<|im_end|>"])
USER = {"role": "user", "content": "go"}
any_reply = st.lists(st.integers(0, END + 1).filter(lambda t: t != END), min_size=1, max_size=6)


def assert_each_prompt_extends_the_last(actions):
    conversation, messages, before = Conversation(CHAT), [USER], []
    for action in [*actions, [END]]:
        prompt = conversation.whole(messages, (), 9999).ids
        assert prompt[: len(before)] == before
        messages = [*messages, conversation.read(prompt, action).message, USER]
        before = prompt + action


def test_sampled_ids_are_not_encoded_again():
    assert_each_prompt_extends_the_last([[A, B, END], [AB, END], [A, B, END]])


@given(st.lists(st.tuples(any_reply, st.booleans()), max_size=4))
def test_any_sampled_ids_survive_even_broken_bytes_and_cut_offs(replies):
    assert_each_prompt_extends_the_last([ids + [END] * ends for ids, ends in replies])


def test_sampled_ids_survive_a_cut_context_and_an_edit_does_not_keep_them():
    conversation = Conversation(CHAT)
    reply = conversation.read(conversation.whole([USER], (), 9999).ids, [A, B, END]).message
    other = {"role": "user", "content": "elsewhere"}
    assert AB not in conversation.whole([other, dict(reply), USER], (), 9999).ids
    assert AB in conversation.whole([USER, reply | {"content": "ab!"}, USER], (), 9999).ids


def test_the_templates_end_of_turn_stops_a_reply_even_if_it_is_not_eos():
    tokenizer = tiny.tokenizer(special=("<eos>", "<|im_end|>", "<|im_start|>"))
    expected = tokenizer.convert_tokens_to_ids(["<eos>", "<|im_end|>"])
    assert ChatFormat.of(tokenizer).template.stop_ids == set(expected)


PIECES = ["<call>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function=f>", "\n"]
PIECES += ["</function>", '{"name"', ': "f"', ', "arguments": ', "{}", "}", "[", "]", "f ", "1"]


@pytest.mark.parametrize("syntax", syntaxes.SYNTAXES)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_reply_makes_a_reader_raise_or_lose_text(syntax, reply):
    text, calls = syntax(reply, [])
    assert text == reply if not calls else reply.startswith(text)
    assert all(call.error or (call.name and isinstance(call.arguments, dict)) for call in calls)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(st.characters(codec="utf-8", exclude_characters="<[")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
WRITTEN = {
    syntaxes.compact: "<call>f {}",
    syntaxes.tagged: '<tool_call>{{"name": "f", "arguments": {}}}</tool_call>',
    syntaxes.bare_json: '{{"name": "f", "parameters": {}}}',
    syntaxes.bracketed: "[TOOL_CALLS]f[ARGS]{}",
}


@pytest.mark.parametrize("syntax", WRITTEN)
@given(st.dictionaries(st.sampled_from("xyz"), JSON))
def test_any_arguments_read_back_as_they_were_written(syntax, arguments):
    _, (call,) = syntax(WRITTEN[syntax].format(json.dumps(arguments, ensure_ascii=False)), [])
    assert (call.name, call.arguments, call.error) == ("f", arguments, None)


@pytest.mark.parametrize("value", ["[" * 100_000, "[" * 50 + "]" * 50, '"\\ud800"', "NaN"])
def test_json_that_could_not_be_rendered_again_is_a_malformed_call(value):
    _, (call,) = syntaxes.compact(f'<call>f {{"x": {value}}}', [])
    assert call.error


def test_a_json_answer_is_not_taken_for_a_call():
    assert syntaxes.bare_json('{"name": "Anna", "age": 30}', [])[1] == []
