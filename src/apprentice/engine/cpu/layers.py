"""The decoder layer that Llama and its relatives share, in a third of the operations.

For one caller, Python's cost for each operation is as large as the arithmetic. For the learner,
each is a pass over memory. Other layers run as Transformers has them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apprentice.engine.attention.interface import AttentionPlan, KeyValueStore
from apprentice.engine.cpu.linears import Linears

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
"""By name, since a difference may show only at a length that the trial at loading never reaches."""


def is_standard(layer: Any) -> bool:
    return (
        type(layer).__name__.removesuffix("DecoderLayer") in _FAMILIES
        and layer.self_attn is not None
        and layer.self_attn.config.hidden_act == "silu"
        and not getattr(layer, "has_experts", False)
    )


class StandardLayer:
    def __init__(self, layer: Any, linears: Linears):
        self.attention = attention = layer.self_attn
        if mlp := getattr(layer, "shared_mlp", None):
            gate_up, down = [mlp.input_linear], mlp.output_linear
        else:
            gate_up, down = [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj
        first = [attention.q_proj, attention.k_proj, attention.v_proj]
        groups = first, [attention.o_proj], gate_up, [down]
        products, self.weights = zip(*map(linears.joined, groups), strict=True)
        self.query_key_value, self.output, self.gate_up, self.down = products
        self.norms = Norm(layer.input_layernorm), Norm(layer.post_attention_layernorm)
        self.head_norms = [Norm(m) for n, m in attention.named_children() if n.endswith("_norm")]
        self.heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.signs = torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2)
        self.share = getattr(layer, "residual_multiplier", 1)

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        return self.feed_forward(self.attend(hidden_states, **inputs)[0])[None]

    def attend(
        self,
        hidden_states: Tensor,
        *,
        attention_mask: int | None,
        position_embeddings: tuple[Tensor, Tensor] | None,
        tree_plan: AttentionPlan,
        tree_store: KeyValueStore | None,
        **_: Any,
    ) -> Tensor:
        hidden, (heads, key_heads) = hidden_states[0], self.heads
        count, width = hidden.shape[0], self.attention.head_dim
        joint = self.query_key_value(self.norms[0](hidden)).view(count, -1, width)
        both, value = joint.split_with_sizes([heads + key_heads, key_heads], 1)
        if self.head_norms:
            parts = zip(self.head_norms, both.split_with_sizes(self.heads, 1), strict=True)
            both = torch.cat([norm(part.float()) for norm, part in parts], 1)
        if position_embeddings:
            cos, sin = (table.view(count, 1, width) for table in position_embeddings)
            both = (both * cos).addcmul_(both.roll(width // 2, 2), sin * self.signs)
        query, key = both.to(value.dtype).split_with_sizes(self.heads, 1)
        if tree_store:
            key, value = tree_store(self.attention, key, value)
        elif value.requires_grad:
            value = value.contiguous()  # or the backward pass would keep all of `joint`
        window, scaling = attention_mask, self.attention.scaling
        seen = tree_plan.attend(query.transpose(0, 1), key, value, window, scaling).flatten(1)
        return hidden_states.add(self.output(seen), alpha=self.share)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        gate_up = self.gate_up(self.norms[1](hidden))
        gated = _Gate.apply(gate_up) if gate_up.requires_grad else _gated(gate_up)
        return hidden.add(self.down(gated), alpha=self.share)


class Norm:
    """RMSNorm. PyTorch's own takes more passes on a CPU."""

    def __init__(self, module: Any):
        self.module, self.epsilon = module, torch.tensor(module.variance_epsilon)

    def __call__(self, rows: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(rows, 2, -1, True)
        scale = self.epsilon.addcmul(length, length, value=1 / rows.shape[-1]).rsqrt_()
        normed: Tensor = rows * scale * self.module.weight
        return normed


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate).mul_(up)


class _Gate(torch.autograd.Function):
    """It keeps only its input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _gated(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_up)
        (gate, up), (for_gate, for_up) = gate_up.chunk(2, 1), result.chunk(2, 1)
        torch.mul(gradient, up, out=for_gate)
        torch.ops.aten.silu_backward(for_gate, gate, grad_input=for_gate)
        torch.ops.aten.silu(gate, out=for_up).mul_(gradient)
        return result
