"""A base model in 4 bits, through bitsandbytes."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import BitsAndBytesConfig

from apprentice.errors import needs_extra


def import_without_the_hub() -> None:
    """PEFT imports bitsandbytes wherever it is installed, which on some CPUs fetches a kernel.

    That kernel has no backward pass, so it would never be used here.
    """
    if find_spec("bitsandbytes") and "bitsandbytes" not in sys.modules:
        with patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
            import_module("bitsandbytes")


def in_four_bits(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    needs_extra("bitsandbytes", "quantize", "quantize")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    # Always rounded from bf16, so that training and export get the same codes.
    return {"quantization_config": config, "device_map": {"": device}, "dtype": torch.bfloat16}


def compute_in(quantized: Any, dtype: torch.dtype) -> None:
    for parameter in quantized.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
        else:
            parameter.quant_state.dtype = dtype
    for module in quantized.modules():
        # On some CPUs bitsandbytes would repack a layer for inference, with no backward pass.
        vars(module)["support_avx512bf16_for_cpu"] = False
