"""Messages in any usual layout give the prompt that Transformers gives for the plain ones."""

import pytest
import scripted
import tiny
from pydantic import BaseModel

from apprentice import ToolEnv, UserError
from apprentice.chat.format import ChatFormat
from apprentice.chat.normalising import normalized

IM = ("<|im_end|>", "<|im_start|>")
SPECIAL = {
    "qwen2_5": IM,
    "qwen3": IM,
    "qwen3_5_nothink": IM,
    "smollm2": IM,
    "smollm3": IM,
    "gemma3": ("<end_of_turn>", "<start_of_turn>", "<bos>"),
    "mistral_nemo": ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "<s>"),
    "deepseek_r1_distill": ("<\uff5cend▁of▁sentence\uff5c>", "<s>"),
}
TEXTS = ["Be brief.", "Who?", "Bond.", "Where?"]
ROLES = ["system", "user", "assistant", "user"]
PLAIN = [{"role": role, "content": text} for role, text in zip(ROLES, TEXTS, strict=True)]


class Sdk(BaseModel):
    role: str
    content: str | None
    tool_calls: list | None = None


def renamed(role_field, text_field, *roles):
    return [{role_field: r, text_field: t} for r, t in zip(roles, TEXTS, strict=True)]


def in_parts(part):
    return [m | {"content": [*map(part, m["content"].partition(" "))]} for m in PLAIN]


LAYOUTS = {
    "developer": renamed("role", "content", "developer", "human", "ai", "User"),
    "sharegpt": renamed("from", "value", "system", "human", "gpt", "human"),
    "langchain": renamed("type", "content", "system", "human", "ai", "human"),
    "pairs": list(zip(ROLES, TEXTS, strict=True)),
    "parts": in_parts(lambda text: {"type": "text", "text": text, "image_url": None}),
    "responses": in_parts(lambda text: {"type": "input_text", "text": text}),
    "anthropic": in_parts(lambda text: {"type": "text", "text": text, "cache_control": {}}),
    "gemini": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in PLAIN],
    "objects": [Sdk(**message) for message in PLAIN],
}


def chat_of(family):
    think = ("<think>", "</think>")
    return ChatFormat.of(tiny.tokenizer(tiny.real_template(family), SPECIAL[family], think))


def act_on(messages, chat=scripted.CHAT):
    async def agent(policy, task):
        await policy.act(messages)
        return 1

    return scripted.episode(["ok"], chat=chat, agent=agent)


@pytest.mark.parametrize("family", ["qwen3", "smollm2"])
def test_every_usual_layout_gives_the_prompt_of_plain_messages(family):
    chat = chat_of(family)
    expected = chat.template.tokenizer.apply_chat_template(
        PLAIN, add_generation_prompt=True, return_dict=False
    )
    for name, messages in LAYOUTS.items():
        env = {"env": lambda _, m=messages: ToolEnv(m, outcome=len), "context": "window"}
        for played in (act_on(messages, chat), scripted.episode(["ok"], chat=chat, **env)):
            assert played.error is None, name
            assert (played.steps[0].prompt_ids, played.messages[:4]) == (expected, PLAIN), name
        assert normalized(messages) == PLAIN


@pytest.mark.parametrize("family", SPECIAL)
def test_every_system_message_is_shown_wherever_it_stands(family):
    chat, roles = chat_of(family), {"s": "system", "u": "user", "a": "assistant"}
    for shape in ("ssu", "usu", "suasu", "suaus", "s"):
        messages = [{"role": roles[r], "content": f"text {n}."} for n, r in enumerate(shape)]
        played = act_on(messages, chat)
        assert played.error is None, shape
        shown = chat.template.decode(played.steps[0].prompt_ids)
        assert [shown.count(m["content"]) for m in messages] == [1] * len(shape), shape


def calling(arguments, role="assistant"):
    return {"role": role, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "x"}, "'narrator' is not a role"),
        ({"content": "x"}, "no role"),
        ({"role": "user", "text": "x"}, "no content"),
        ({"role": "user", "content": [{"type": "image", "image": b""}]}, "'image'"),
        ({"role": "user", "content": [{"type": "input_image", "text": "x"}]}, "'input_image'"),
        ({"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"role": "user", "content": "x", "images": ["a.png"]}, "'images'"),
        ({"role": "user", "content": b"x"}, "bytes"),
        ({"role": "user", "content": float("nan")}, "nan"),
        ({"role": "user", "content": "\ud83d"}, "half of a character"),
        (calling("{"), "not valid JSON"),
        (calling({}, "user"), "its role is user"),
        ("hello", "must be a JSON object"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(message, cause):
    with pytest.raises(ValueError, match=f"Message 2 .*{cause}") as refusal:
        normalized([PLAIN[1], message])
    assert isinstance(refusal.value, UserError)
    played = act_on([PLAIN[1], message])
    assert not played.steps and cause in played.error


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]},
        {"tool_calls": [{"name": "f", "args": {"x": 1}, "id": "a", "type": "tool_call"}]},
        {"function_call": {"name": "f", "arguments": '{"x": 1}'}},
    ],
)
def test_calls_and_results_of_any_layout_are_shown(fields):
    call, result = {"role": "assistant", "content": None} | fields, {"rows": [True, None]}
    played = act_on([PLAIN[1], call, {"role": "function", "content": result}])
    shown = scripted.CHAT.template.decode(played.steps[0].prompt_ids)
    assert '<call>f {"x": 1}' in shown and 'Result: {"rows": [true, null]}' in shown


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_text_parts_do_not_run_into_each_other(role):
    parts = [{"type": "text", "text": t} for t in ("Price: 1", "", "2 items ", "left", "\n", "now")]
    (message,) = normalized([{"role": role, "content": parts}])
    assert message["content"] == "Price: 1\n2 items left\nnow"


def test_a_reply_that_comes_back_as_parts_keeps_its_sampled_ids():
    async def agent(policy, task):
        reply = await policy.act(PLAIN[1:2])
        again = {"from": "gpt", "value": [{"type": "output_text", "text": t} for t in reply.text]}
        await policy.act([PLAIN[1], again, PLAIN[3]])

    first, second = scripted.episode(["ab"], agent=agent).steps
    sampled = first.prompt_ids + first.action_ids
    assert second.prompt_ids[: len(sampled)] == sampled
