"""A prompt that is built from the one before has the ids of one that is built afresh."""

import random
import re
from copy import deepcopy
from datetime import date
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from families import chat_of, every_family
from jinja2 import TemplateError
from tokenizers import AddedToken, normalizers, pre_tokenizers

from apprentice import ToolCall
from apprentice.chat import loops
from apprentice.chat.compat import Internals
from apprentice.chat.conversation import Conversation, _arranged
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import assistant_message, tool_schema
from apprentice.chat.normalising import normalized
from apprentice.chat.syntaxes import compact, with_arguments_as_objects
from apprentice.chat.template import ANSWER, CALLING, QUESTION, TOOL, Template

_FILES = (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja")
REAL = sorted(file.stem for file in _FILES if not re.search("_training|llava_next", file.stem))
"""Those for training differ only in marks around the replies, and LLaVA's takes no plain text."""
OTHER = tool_schema("other", "Says <|im_end|>.", {"type": "object", "properties": {}})
CONTROL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|</?[a-z_]+>|\[/?[A-Z_]+\]")


def chat_with(source):
    tokens = dict.fromkeys(["</s>", *CONTROL.findall(source), "<s>"])
    template = Template.of(tiny.tokenizer(source, tuple(tokens)), (), None)
    return ChatFormat(template if template.shows_tools else template.with_compact_tools(), compact)


def afresh(chat, messages, tools, sampled):
    """All of it through Transformers, and then each turn that was sampled gets its ids back."""
    template, ids = chat.template, []
    for is_stop, run in groupby(template.encode(messages, tools), template.stop_ids.__contains__):
        run = list(run)
        alike = [] if is_stop else sampled.get(template.decode(run), [])
        in_place = [turn for prompt, turn in alike if prompt[: len(ids)] == ids]
        ids += in_place[0] if in_place else alike[-1][1] if alike else run
    return ids


class Agent:
    """Mostly it appends. Now and then it edits its history, in place or in a copy."""

    def __init__(self, chat, seed):
        self.chat, self.random, self.sampled = chat, random.Random(seed), {}
        self.words = ["ab", "ab", "ab", " x\n", "", "é", "\U000f0000", "<think>hm</think>yes"]
        self.words += [*sorted(chat.template.tokenizer.get_added_vocab())[:4], "</s>"]
        self.words += ["<tool_response>r</tool_response>"]
        self.tools = self.random.choice([[], [deepcopy(TOOL)], [deepcopy(TOOL), OTHER]])
        rules = [{"role": "system", "content": "rules"}] * self.random.randrange(2)
        self.messages = [*rules, self.user()]

    def user(self):
        return {"role": "user", "content": self.random.choice(self.words)}

    def reply(self, conversation, prompt):
        template, choice = self.chat.template, self.random.choice
        letters = template.tokenizer.convert_tokens_to_ids
        if choice([True, False]):
            action = choice([letters(["a", "b"]), letters(["ab"])])
            start = max((n + 1 for n, t in enumerate(prompt) if t in template.stop_ids), default=0)
            text = template.decode(turn := prompt[start:] + action)
            for spelling in {text, with_arguments_as_objects(text)}:
                self.sampled.setdefault(spelling, []).append((prompt, turn))
            self.messages += [conversation.read(prompt, action).message, self.user()]
            return
        names = [f"call{self.random.randrange(99_999):05d}" for _ in range(choice([0, 1, 1, 1, 2]))]
        calls = [
            ToolCall("sample_tool", {"count": 1, "text": choice(self.words)}, n) for n in names
        ]
        thought = choice([{}, {"reasoning_content": "because"}])
        results = [call.result(choice(self.words)) for call in calls] or [self.user()]
        self.messages += [assistant_message(choice(self.words), calls) | thought, *results]

    def edit(self):
        choice, messages = self.random.choice, self.messages
        calls = [call["function"] for m in messages for call in m.get("tool_calls", [])]
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        match self.random.randrange(24):
            case 0:
                choice(messages)["content"] += "!"
            case 1 if calls:
                choice(calls)["arguments"]["count"] = choice([1, 1.0, True])
            case 2 if calls:
                arguments = choice(calls)["arguments"]
                arguments["count"] = arguments.pop("count")
            case 3 if replies:
                del messages[choice(replies) :]
            case 4 if replies:
                del messages[replies[0] : choice(replies)]
            case 5:
                self.messages = deepcopy(messages)
            case 6 if self.tools:
                self.tools[0]["function"]["description"] += "!"
            case 7:
                self.tools = choice([[], [deepcopy(TOOL)]])


def assert_exact(chat, seeds, steps):
    """Returns how many prompts the template took."""
    taken = 0
    for seed in seeds:
        agent, conversation = Agent(chat, seed), Conversation(chat)
        for _ in range(steps):
            shown = normalized(agent.messages)
            try:
                expected = afresh(chat, _arranged(chat.template, shown), agent.tools, agent.sampled)
            except (TemplateError, TypeError) as error:
                with pytest.raises(type(error), match=re.escape(str(error))):
                    conversation.fit(agent.messages, agent.tools, 10**6)
                del agent.messages[max(1, len(agent.messages) - 2) :]
                continue
            assert conversation.fit(agent.messages, agent.tools, 10**6).ids == expected
            agent.reply(conversation, expected)
            agent.edit()
            taken += 1
    return taken


@pytest.mark.parametrize("name", REAL)
def test_every_real_template_gives_the_ids_of_a_whole_rendering(name):
    chat = chat_with(tiny.real_template(name))
    assert chat.renderer and assert_exact(chat, [name], 12)


@every_family
def test_so_do_long_episodes_in_each_family(family, monkeypatch):
    monkeypatch.setattr(loops, "_LAST_TURNS", 6)
    assert (chat := chat_of(family)).renderer and assert_exact(chat, range(2), 30)


TURN = "<|im_start|>{{ m.role }} {{ m.content }}{{ m.tool_calls }}<|im_end|>"
ODD = {
    "index": ("", "{{ loop.index }}{{ loop.first }}{{ loop.last }}"),
    "from the end": ("", "{% if loop.revindex > 5 %}old{% endif %}"),
    "length": ("", "{{ messages|length > 9 }}"),
    "last few": ("", "{{ loop.index0 >= messages|length - 4 }}"),
    "last message": ("", "{{ messages[-1].role }}"),
    "wrapping round": ("", "{{ messages[loop.index0 - 1].content }}"),
    "ahead": ("", "{{ (messages[loop.index0 + 3] or {}).content }}"),
    "neighbours": ("", "{{ (loop.previtem or {}).role }}{{ (loop.nextitem or {}).content }}"),
    "the rest": ("", "{% for o in messages[loop.index0:] %}{{ loop.index }}{% endfor %}"),
    "inner filter": ("", "{% for c in 'ab' if loop.last %}{{ c }}{% else %}-{% endfor %}"),
    "counting": ("", "{% set ns.n = ns.n + m.content|length %}{{ ns.n }}"),
    "counting down": ("{% set ns.n = messages|length %}", "{% set ns.n = ns.n - 1 %}{{ ns.n }}"),
    "last result": (
        "{% for m in messages %}{% if m.role == 'tool' %}{% set ns.n = loop.index0 %}{% endif %}"
        "{% endfor %}",
        "{{ ns.n > loop.index0 }}{{ loop.index == ns.n - 1 }}",
    ),
    "macro that reads": ("{% macro f() %}{{ messages[7] }}{% endmacro %}", "{{ f() }}"),
    "macro that writes": (
        "{% macro f() %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endmacro %}",
        "{{ f() }}",
    ),
    "namespace by another name": ("", "{% set o = ns %}{% set o.n = o.n + 1 %}{{ o.n }}"),
    "cycler": ("{% set c = cycler(1, 2, 3) %}", "{{ c.next() }}"),
    "generator": (
        "",
        "{% if loop.first %}{% set ns.g = range(999)|select %}{% endif %}{{ ns.g|first }}",
    ),
    "continue": ("", "{% if loop.index0 == 4 %}{% continue %}{% endif %}"),
    "break": ("", "{% if loop.index0 == 9 %}{% break %}{% endif %}"),
    "tools": ("", "{% if loop.last %}{{ tools }}{% endif %}"),
    "a name set outside": ("{% set x = messages[-1].content %}", "{{ x }}{% set x = 1 %}{{ x }}"),
}


@pytest.mark.parametrize("name", ODD)
def test_so_do_templates_that_look_elsewhere(name):
    before, within = ODD[name]
    loop = f"{{% for m in messages %}}{within}{TURN}{{% endfor %}}"
    source = "{% set ns = namespace(n=0) %}" + before + loop + "{{ ns.n }}<|im_start|>assistant "
    chat = ChatFormat(Template.of(tiny.tokenizer(source), (), None), compact)
    assert chat.renderer and assert_exact(chat, range(3), 14)


def test_a_date_is_never_kept_from_an_earlier_prompt(monkeypatch):
    source = "{% for m in messages %}{{ strftime_now('%Y') }}" + TURN + "{% endfor %}"
    chat = ChatFormat(Template.of(tiny.tokenizer(source), (), None), compact)
    assert chat.renderer and Conversation(chat).whole([QUESTION], (), 9999).ids
    later = SimpleNamespace(now=lambda: date(3000, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", later)
    assert chat.template.decode(Conversation(chat).whole([QUESTION], (), 9999).ids).startswith(
        "3000"
    )


def test_the_sandbox_still_holds():
    source = "{% set ns = namespace(a=1) %}{{ messages[0].items is callable }}"
    source += "{{ ns._Namespace__attrs is defined }}{{ ns.__doc__ is defined }}"
    source += (
        "{% for m in messages if m %}{{ loop.__module__ is defined }}{% endfor %}" + tiny.CHATML
    )
    chat = ChatFormat(Template.of(tiny.tokenizer(source), (), None), compact)
    text = chat.renderer.render([QUESTION | {"items": "x"}], [], None).text
    assert text.startswith("TrueFalseFalseFalse")


def with_space_first(tokenizer):
    spaces = pre_tokenizers.Metaspace("_", prepend_scheme="first", split=False)
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, bytes_])


def with_end(**flags):
    def change(tokenizer):
        tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\n<", "<")
        end = AddedToken("<|im_end|>", special=True, **{"normalized": False} | flags)
        tokenizer.backend_tokenizer.add_special_tokens([end])

    return change


TOKENIZERS = {
    "a space at the start": with_space_first,
    "swallows space before": with_end(lstrip=True),
    "swallows space after": with_end(rstrip=True),
    "normalized": with_end(normalized=True),
    "a token that overlaps": lambda t: t.add_tokens([AddedToken("b<|im", normalized=False)]),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_so_do_tokenizers_that_look_across_the_end_of_a_turn(name):
    TOKENIZERS[name](tokenizer := tiny.tokenizer())
    chat = ChatFormat(Template.of(tokenizer, (), None), compact)
    assert chat.renderer and assert_exact(chat, range(3), 14)


@pytest.mark.parametrize("change", [lambda self, value: value, None], ids=["other", "gone"])
def test_prompts_are_encoded_whole_if_transformers_has_other_ways(change, monkeypatch):
    monkeypatch.setattr(Internals, "data", change)
    assert not (chat := chat_of("qwen3")).renderer and assert_exact(chat, range(2), 14)


@every_family
@pytest.mark.parametrize("reply", [ANSWER, CALLING], ids=["answer", "call"])
def test_a_reply_is_encoded_without_the_tools_before_it(family, reply, monkeypatch):
    template, offered = chat_of(family).template, []
    with monkeypatch.context() as patch:
        patch.setattr(template, "_after_question", lambda _, tools: tools)
        expected = template.encode_reply(reply, [TOOL, OTHER])
    encode = template.encode
    monkeypatch.setattr(
        template, "encode", lambda m, t, **o: offered.extend(t) or encode(m, t, **o)
    )
    assert template.encode_reply(reply, [TOOL, OTHER]) == expected and not offered


def test_a_reply_is_encoded_with_the_tools_if_they_change_it():
    source = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if tools }}")
    template = Template.of(tiny.tokenizer(source), (), None)
    assert template.decode(template.encode_reply(ANSWER, [TOOL])) == "sample answer!<|im_end|>"


def test_a_reply_is_encoded_with_the_tools_if_the_template_needs_them():
    source = tiny.CHATML.replace("<|im_end|>", "{{ tools|length if m.tool_calls }}<|im_end|>")
    template = Template.of(tiny.tokenizer(source), (), None)
    assert template.decode(template.encode_reply(CALLING, [TOOL])) == "1<|im_end|>"
