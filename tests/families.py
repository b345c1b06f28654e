"""Real chat templates, each with its control tokens and a call as its models write one."""

import pytest
import tiny

from apprentice.chat.format import ChatFormat

IM = ("<|im_end|>", "<|im_start|>")
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
LLAMA = ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>")
MISTRAL = ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[ARGS]", "<s>")
GLM = ("<|observation|>", "<|user|>", "<|assistant|>", "<|system|>")
DEEPSEEK = tuple(f"<\uff5c{name}\uff5c>" for name in ("end▁of▁sentence", "User", "Assistant"))
HERMES = '<tool_call>\n{"name": "find", "arguments": {"name": "007", "limit": 2}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=find>\n<parameter=name>\n007\n</parameter>\n"
    "<parameter=limit>\n2\n</parameter>\n</function>\n</tool_call>"
)
COMPACT = '<call>find {"name": "007", "limit": 2}'
FAMILIES = {
    "qwen2_5": (IM, TAGS, HERMES),
    "qwen3": (IM, TAGS, HERMES),
    "qwen3_5_nothink": (IM, TAGS, XML),
    "qwen3_5_think": (IM, TAGS, "Hm.\n</think>\n\n" + XML),
    "nemotron_3_nano": (IM, TAGS, f"Hm.\n</think>\n{XML}\n"),
    "glm4moe": (
        GLM,
        TAGS,
        "\n<think>Hm.</think>\n<tool_call>find\n<arg_key>name</arg_key>\n<arg_value>007</arg_value>"
        "\n<arg_key>limit</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ),
    "llama3_1": (LLAMA, (), '{"name": "find", "parameters": {"name": "007", "limit": 2}}'),
    "mistral_nemo": (
        MISTRAL,
        (),
        '[TOOL_CALLS][{"name": "find", "arguments": {"name": "007", "limit": 2}, '
        '"id": "a1b2c3d4e"}]',
    ),
    "mistral_medium_3_5": (MISTRAL, (), '[TOOL_CALLS]find[ARGS]{"name": "007", "limit": 2}'),
    "deepseek_r1_distill": (DEEPSEEK, TAGS[-2:], f"Hm.\n</think>\n\n{COMPACT}"),
    "smollm2": (IM, (), COMPACT),
    "gemma": (("<end_of_turn>", "<start_of_turn>", "<bos>"), (), COMPACT),
    "gemma3": (("<end_of_turn>", "<start_of_turn>", "<bos>"), (), COMPACT),
    "phi3": (("<|end|>", "<|user|>", "<|assistant|>", "<|system|>"), (), COMPACT),
    None: (("</s>", "<s>"), (), COMPACT),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def chat_of(family, **options):
    special, added, _ = FAMILIES[family]
    template = family and tiny.real_template(family)
    return ChatFormat.of(tiny.tokenizer(template, special, added), **options)
