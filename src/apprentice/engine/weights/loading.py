"""A model's files, from the Hub or a folder, with short errors when they are not there."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from apprentice.chat.format import ChatFormat
from apprentice.core.hub import NO_REMOTE_CODE, source_of
from apprentice.engine.weights import quantizing
from apprentice.errors import UserError, first_line


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = next((kind for kind, found in present.items() if found), "cpu")
    device = torch.device(name)
    missing_gpu = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if missing_gpu or not present.get(device.type, True):
        raise UserError(f"device is {name!r}, but PyTorch finds no such device here.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if native else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def gpu_size(device: torch.device) -> float:
    """What to scale working memory by: 1 for 64 GB or more, and less for a smaller GPU."""
    if device.type != "cuda":
        return 1.0
    return min(1.0, float(torch.cuda.get_device_properties(device).total_memory) / 2**36)


@contextmanager
def _reading(model: str) -> Iterator[str]:
    if Path(model).is_absolute() and not Path(model).is_dir():
        raise UserError(f"The model folder {model} does not exist. Set model to where it is.")
    try:
        yield source_of(model)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the model {model!r}, which must be a Hugging Face id or a folder: "
            f"{first_line(error)}"
        ) from None


def load_config(model: str) -> Any:
    with _reading(model) as source:
        return AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()


def context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length a token's encoding depends on the longest sequence in its batch.
        return int(rope["original_max_position_embeddings"])
    length: int | None = getattr(config, "max_position_embeddings", None)
    return length


def load_chat(
    model: str, config: Any, thinking: bool | None = None, template: str | None = None
) -> ChatFormat:
    """`template` is one that a run began with. It has the run's `thinking` written into it."""
    with _reading(model) as source:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
        raise UserError(f"The model {model!r} has no tokenizer files.")
    if template:
        tokenizer.chat_template, thinking = template, None
    try:
        generation = transformers.GenerationConfig.from_pretrained(source)
    except OSError:
        generation = transformers.GenerationConfig.from_model_config(config)
    # Only its stop tokens are used. Its sampling defaults would part sampler from learner.
    eos = generation.eos_token_id
    return ChatFormat.of(tokenizer, [eos] if isinstance(eos, int) else eos or [], thinking)


def load_network(
    model: str, dtype: torch.dtype, quantized_on: torch.device | None = None
) -> PreTrainedModel:
    """On the CPU, or with its linear layers rounded to 4 bits as they reach `quantized_on`."""
    transformers.utils.logging.disable_progress_bar()
    quantizing.import_without_the_hub()
    options = quantizing.in_four_bits(dtype, quantized_on) if quantized_on else {"dtype": dtype}
    with _reading(model) as source:
        result: Any = AutoModelForCausalLM.from_pretrained(
            source, output_loading_info=True, **NO_REMOTE_CODE, **options
        )
    network, report = result
    network.name_or_path = model  # an exported adapter names its base by this
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The model {model!r} lacks weights for {', '.join(missing[:3])}.")
    if quantized_on:
        quantizing.compute_in(network, dtype)
    loaded: PreTrainedModel = network.eval()  # dropout would part sampler from learner
    return loaded


def fingerprint(network: PreTrainedModel) -> str:
    """Tells base models apart, whichever dtype they were loaded in, without reading them whole."""
    digest = hashlib.sha256()
    # 4-bit codes are left out, since they depend on the device that rounded them.
    for parameter in (p for p in network.parameters() if p.is_floating_point()):
        sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 1024)]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
