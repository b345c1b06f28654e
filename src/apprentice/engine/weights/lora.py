"""PEFT's LoRA layers, run in fewer passes over their outputs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from apprentice.errors import UserError


def add_lora(network: PreTrainedModel, rank: int, seed: int) -> Any:
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            # This changes the network in place, and keeps the adapter in fp32 over a bf16 base.
            adapted = get_peft_model(network, config).eval()
        except ValueError as error:
            raise UserError(f"LoRA does not fit this model; set lora_rank=0. {error}") from None
    for layer in network.modules():
        if is_plain_lora(layer):
            layer.forward = partial(_forward, layer)
    return adapted


def is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and type(layer.base_layer) is torch.nn.Linear


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """The adapter's product adds straight into the base's, with no scaling pass and no sum."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = layer.base_layer(rows)
    low_rank = F.linear(rows, layer.lora_A["default"].weight)
    if own_part := vars(layer).get("own_part"):
        low_rank = own_part(low_rank)
    up = layer.lora_B["default"].weight.to(outputs.dtype)  # autocast leaves in-place calls alone
    outputs.addmm_(low_rank, up.T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)
