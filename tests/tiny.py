"""Tiny random models, and plain Transformers as the oracle for what they compute."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from apprentice import Step
from apprentice.engine.learning.learner import Sample
from apprentice.engine.model import Model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MIXED = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
TREE_FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "sliding-and-full": ("gemma3_text", MIXED),
    "scaled-logits": ("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5}),
    "shared-mlp": (
        "granitemoehybrid",
        {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 24,
            "position_embedding_type": "rope",
            "residual_multiplier": 0.5,
            "mamba_n_heads": 4,
        },
    ),
}
ROW_FAMILIES = {
    "convolution-hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent-hybrid": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 16,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    "softcapped": (
        "gemma2",
        MIXED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
}
FAMILIES = TREE_FAMILIES | ROW_FAMILIES


def network(family="llama", vocabulary=40, seed=0, **changes):
    kind, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocabulary, **SHAPE | options | changes
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def model(family="llama", vocabulary=40, **options):
    return Model(network(family, vocabulary), range(vocabulary), **options)


def tokenizer(template=CHATML, special=("<|im_end|>", "<|im_start|>"), added=()):
    """Bytes, and the one merge a + b = ab. The first special token is EOS."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    result = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], bos_token=special[-1]
    )
    result.chat_template = template
    return result


@cache
def real_template(name):
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def save_model(folder, family="llama", with_tokenizer=None, seed=0):
    with_tokenizer = with_tokenizer or tokenizer()
    network(family, len(with_tokenizer), seed).save_pretrained(folder)
    with_tokenizer.save_pretrained(folder)
    return str(folder)


def row_logprobs(plain, step, temperature=1.0):
    """One step as one row."""
    logits = plain(torch.tensor([step.prompt_ids + step.action_ids])).logits[0]
    logprobs = (logits[len(step.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[range(len(step.action_ids)), step.action_ids]


def forked_steps(seed=0):
    """Two tasks under one system prompt: siblings, a twin, later turns and a rewritten context."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count):
        return torch.randint(40, (count,), generator=generator).tolist()

    system, steps = ids(6), []
    for _ in range(2):
        prompt, start = system + ids(5), ids(2)
        for action in (start + ids(3), start + ids(1), ids(1)):
            steps += [Step(prompt, action), Step(prompt + action + ids(4), ids(3))]
        steps.append(Step(prompt, steps[-2].action_ids))
        steps.append(Step(system + ids(3) + prompt[-2:], ids(2)))
    for step in steps:
        step.advantages = torch.randn(len(step.action_ids), generator=generator).tolist()
    return steps


def token_mean(steps):
    """Samples whose loss is the mean over all their action tokens."""
    weight = 1 / sum(len(step.action_ids) for step in steps)
    return [Sample(step, weight) for step in steps]


def save_encoder(folder, reverse=False):
    """A real sentence-transformers model that counts words, so cosines can be worked out."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    words = ["[UNK]", *"red green blue black white hat coat shoe cost size weight".split()]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    weights = torch.eye(len(words))
    weights[0, 0] = 0.01
    weights = weights.flip(1) if reverse else weights
    SentenceTransformer(modules=[StaticEmbedding(backend, weights)], device="cpu").save(str(folder))
    return str(folder)
