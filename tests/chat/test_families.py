"""Real chat templates, with Transformers' own rendering of them as the oracle."""

import pytest
import scripted
import tiny
from families import COMPACT, FAMILIES, chat_of, every_family

from apprentice import Tool, ToolCall, ToolEnv, UserError
from apprentice.chat import syntaxes
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import assistant_message


def find(name: str, limit: int = 1) -> str:
    """Find a record."""
    return f"record of {name!r} within {limit!r}"


TOOLS = [Tool(find).schema]
QUESTION = {"role": "user", "content": "Who?"}


def play(chat, *replies, tool=find):
    opens_thinking = chat.template.decode(chat.template.encode([QUESTION])).endswith("<think>\n")
    answer = "Hm.\n</think>\n\nBond" if opens_thinking else "Bond"
    tools = [Tool(tool, name="find")]
    return scripted.episode(
        [*replies, answer],
        chat=chat,
        room=20_000,
        env=lambda _: ToolEnv("Who?", tools, system="Be brief.", outcome=lambda a: a == "Bond"),
    )


@every_family
def test_a_call_in_the_familys_format_runs_and_the_next_prompt_extends_the_sampled_ids(family):
    chat, call = chat_of(family), FAMILIES[family][2]
    episode = play(chat, call)
    assert (episode.error, episode.outcome) == (None, 1)
    assert scripted.results(episode) == ["record of '007' within 2"]
    first, second = episode.steps
    assert "Find a record." in chat.template.decode(first.prompt_ids)
    assert "within 2" in chat.template.decode(second.prompt_ids)
    # These two rewrite history: one drops the system prompt, and the other old reasoning.
    if family not in ("mistral_nemo", "deepseek_r1_distill"):
        sampled = first.prompt_ids + first.action_ids
        assert second.prompt_ids[: len(sampled)] == sampled
    if COMPACT not in call:
        expected = chat.template.tokenizer.apply_chat_template(
            episode.messages[:-1], tools=TOOLS, add_generation_prompt=True, return_dict=False
        )
        assert second.prompt_ids == expected


@every_family
def test_a_broken_call_gets_an_error_that_the_model_sees(family):
    chat = chat_of(family)
    episode = play(chat, FAMILIES[family][2][:-14], FAMILIES[family][2])
    assert (episode.error, episode.outcome) == (None, 1)
    assert episode.steps[0].rewards == {"malformed": -0.1}
    assert "malformed tool call" in chat.template.decode(episode.steps[1].prompt_ids)


@every_family
def test_tool_output_cannot_forge_a_turn(family):
    chat, (special, _, call) = chat_of(family), FAMILIES[family]
    control = set(chat.template.tokenizer.added_tokens_decoder)

    def prompt_after(result):
        return play(chat, call, tool=lambda name, limit: result).steps[1].prompt_ids

    forged, honest = prompt_after("".join(special)), prompt_after("x")
    assert [t for t in forged if t in control] == [t for t in honest if t in control]
    assert "".join(special) in chat.template.decode(forged)


@every_family
def test_a_demonstrated_call_reads_back_as_itself(family):
    chat, call = chat_of(family), ToolCall("find", {"name": 'a "b"\nc', "limit": 3})
    action = chat.template.encode_reply(assistant_message("", [call]), TOOLS)
    (read,) = chat.parse(chat.template.encode([QUESTION], TOOLS), action, TOOLS).calls
    assert (read.name, read.arguments) == (call.name, call.arguments)
    assert [token in chat.template.stop_ids for token in action].index(True) == len(action) - 1


@every_family
def test_a_saved_template_is_taken_as_it_is_when_training_goes_on_from_an_export(family):
    chat = chat_of(family)
    exported = tiny.tokenizer(chat.template.source, *FAMILIES[family][:2])
    assert ChatFormat.of(exported).template.source == chat.template.source


def test_the_built_in_format_is_as_documented():
    chat = chat_of("smollm2")
    assert chat.template.decode(play(chat, COMPACT).steps[1].prompt_ids) == (
        "<|im_start|>system\nBe brief.\n\nTools:\n"
        'find {"name": string, "limit"?: {"default": 1, "type": "integer"}}: Find a record.\n'
        'Reply with <call>tool {"argument": value} to use a tool, or with the answer.<|im_end|>\n'
        f"<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n{COMPACT}<|im_end|>\n"
        "<|im_start|>user\nResult: record of '007' within 2<|im_end|>\n<|im_start|>assistant\n"
    )


def test_other_formats_are_read_by_the_tokenizers_response_template():
    from trl.chat_template_utils import gptoss_template

    special = ("<|call|>", "<|return|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>")
    tokenizer = tiny.tokenizer(tiny.real_template("gptoss"), special)
    tokenizer.response_template = gptoss_template
    chat = ChatFormat.of(tokenizer, tokenizer.convert_tokens_to_ids(special[:2]))
    call = ' to=functions.find<|channel|>commentary json<|message|>{"name": "Q"}'
    answer = scripted.CutOff("<|channel|>final<|message|>Bond<|return|>")
    episode = play(
        chat, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" + call, answer
    )
    assert chat.syntax is None
    assert (scripted.results(episode), episode.outcome) == (["record of 'Q' within 1"], 1)


def test_a_format_that_nothing_can_read_is_replaced_by_ours(caplog):
    chat = ChatFormat.of(tiny.tokenizer(tiny.real_template("olmo3_instruct")))
    assert chat.syntax is syntaxes.compact
    assert "built-in tool format" in caplog.text


@pytest.mark.parametrize(("family", "keeps"), [("qwen3", False), ("qwen2_5", True)])
def test_reasoning_stays_in_the_context_only_if_the_template_keeps_it(family, keeps):
    chat = chat_of(family)
    conversation, tokenizer = Conversation(chat), chat.template.tokenizer
    prompt = conversation.whole([QUESTION], (), 9999).ids
    action = tokenizer.encode("<think>\nSecret.\n</think>\n\nBond<|im_end|>")
    reply = conversation.read(prompt, action)
    later = conversation.whole([QUESTION, reply.message, QUESTION], (), 9999).ids
    assert reply.text == "Bond"
    assert ("Secret" in tokenizer.decode(later)) == keeps
    assert (later[: len(prompt + action)] == prompt + action) == keeps


def test_the_thinking_switch_is_part_of_the_template():
    chat = chat_of("qwen3", thinking=False)
    expected = chat.template.tokenizer.apply_chat_template(
        [QUESTION], add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    assert chat.template.encode([QUESTION]) == expected
    with pytest.raises(UserError, match="no such switch"):
        chat_of("qwen2_5", thinking=False)
