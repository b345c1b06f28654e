"""The one set of weights that sampler and learner share, and the one distribution it defines."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from apprentice.engine import compat
from apprentice.engine.attention.block import BlockPlan
from apprentice.engine.attention.cascade import CascadePlan
from apprentice.engine.attention.interface import TREE_ATTENTION, AttentionPlan, KeyValueStore
from apprentice.engine.attention.varlen import VarlenPlan, is_available
from apprentice.engine.cpu.network import CpuNetwork
from apprentice.engine.team import Team
from apprentice.engine.tree import Branch, TokenTree, tokens_and_depths
from apprentice.engine.weights.loading import fingerprint
from apprentice.engine.weights.lora import add_lora
from apprentice.engine.weights.roles import RoleAdapters
from apprentice.errors import UserError, first_line

log = logging.getLogger(__name__)

_EXCLUDED = -1e30  # finite, so that probability times log-probability stays 0

Plan = type[BlockPlan | CascadePlan | VarlenPlan]


class Trainable:
    trainable: dict[str, torch.nn.Parameter]

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.trainable.items()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            parameter.copy_(weights[name])


class Model(Trainable):
    _is_whole = True

    def __init__(
        self,
        network: PreTrainedModel,
        token_ids: Collection[int],
        *,
        lora_rank: int = 0,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        roles: Sequence[str] = (),
        device: torch.device | None = None,
    ):
        """`token_ids` are the tokenizer's. The network's other outputs are never sampled."""
        self.network: Any = network
        decoder = network.get_decoder()
        self.decoder: Any = network.model if decoder is network else decoder  # Llama 4
        self.head: Any = network.get_output_embeddings()
        self.config: Any = network.config.get_text_config()
        self.dtype, self.team = dtype, Team()
        self.device: torch.device = device or network.device
        self.vocabulary = min(max(token_ids) + 1, self.head.weight.shape[0])
        self.fingerprint = fingerprint(network)
        # In bf16 a logit of 20 is rounded by up to 0.06, which parts sampler from learner.
        self._head_dtype = torch.float32 if self.device.type == "cpu" else dtype
        if self._head_dtype != dtype:  # and from fp32 embeddings, the residual stream stays fp32
            norms = (module for module in network.modules() if "Norm" in type(module).__name__)
            for module in (self.head, network.get_input_embeddings(), *norms):
                module.float()
        self.roles = RoleAdapters(roles)
        joint_rank = lora_rank * self.roles.count
        self.adapter: Any = add_lora(network, joint_rank, seed) if lora_rank else None
        if roles:
            self.roles.attach(network, self.decoder)
        self._place()
        is_gap = ~np.isin(np.arange(self.vocabulary), list(token_ids))
        self._is_gap = torch.from_numpy(is_gap).to(self.device) if is_gap.any() else None
        self.bytes_per_token = 0
        """What the sampler's cache holds for one token."""
        self.plan: Plan = BlockPlan
        self.cpu: CpuNetwork | None = None
        if self.device.type == "cpu":
            self.cpu = CpuNetwork(network, self.layers(), dtype, self._is_whole, bool(roles))
        self.shares_prefixes = self._adopt_tree_attention()
        self.trainable = self._trainable()

    def _place(self) -> None:
        """Move the weights to the device, if they are not there."""

    def _trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def _abandon_pass(self) -> None:
        """Called after a forward pass that failed."""

    def layers(self) -> list[torch.nn.Module]:
        return [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]

    def finish_passes(self) -> None:
        """Called after a batch's last tree. A sharded model then hands over its gradients."""

    def autocast(self, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
        is_bf16 = (dtype or self.dtype) == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16) if is_bf16 else nullcontext()

    def hidden(self, branches: Sequence[Branch], store: KeyValueStore | None = None) -> Tensor:
        """A row for each of the branches' new tokens, in order. See `finished`."""
        tokens, depths = (torch.from_numpy(a).to(self.device) for a in tokens_and_depths(branches))
        if self.shares_prefixes:
            return self.on_tree(tokens, depths, self.plan(branches, self.device), store)
        assert len(branches) == 1, "without tree attention, a tree is one row"
        return self._decode(tokens)

    def finished(self, hidden: Tensor) -> Tensor:
        """The last layer's output. A `prepared` model puts its end off, since few rows need it."""
        with self.autocast():
            output: Tensor = self.cpu.rest(hidden) if self.cpu else hidden
        return output

    def on_tree(
        self, tokens: Tensor, depths: Tensor, plan: AttentionPlan, store: KeyValueStore | None
    ) -> Tensor:
        return self._decode(tokens, position_ids=depths[None], tree_plan=plan, tree_store=store)

    def _decode(self, tokens: Tensor, **inputs: Any) -> Tensor:
        with self.autocast():
            output = self.decoder(input_ids=tokens[None], **inputs, use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logprobs(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """The distribution of the next token, in fp32."""
        with self.autocast(self._head_dtype):
            outputs = self.head(hidden)[:, : self.vocabulary].float()
        return self.logits(outputs, temperature).log_softmax(-1)

    def logits(self, logits: Tensor, temperature: float, tokens: Any = slice(None)) -> Tensor:
        """From the head's outputs for these `tokens`."""
        scale = getattr(self.config, "logit_scale", None) or 1.0  # Cohere
        scale /= getattr(self.config, "logits_scaling", None) or 1.0  # Granite
        if cap := getattr(self.config, "final_logit_softcapping", None):  # Gemma
            logits, scale = torch.tanh(logits * (scale / cap)), cap
        if scale != temperature:
            logits = logits * (scale / temperature)
        return self._without_gaps(logits, tokens)

    def _without_gaps(self, logits: Tensor, tokens: Any = slice(None)) -> Tensor:
        if self._is_gap is None:
            return logits
        return logits.masked_fill(self._is_gap[tokens], _EXCLUDED)

    def using(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Run the network with other trainable weights: the reference's, or the critic's."""
        return compat.swapped(self.network, {self.trainable[n]: w for n, w in weights.items()})

    def prepared(self, is_sampling: bool = False) -> AbstractContextManager[None]:
        """Run in the fastest way that this machine has. The weights must not change meanwhile."""
        return self.running(self.cpu.forwards(is_sampling) if self.cpu else {})

    @contextmanager
    def running(self, forwards: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
        """Run some modules in another way, which must not change what they compute."""
        with ExitStack() as stack:
            for module, forward in forwards.items():
                stack.enter_context(patch.object(module, "forward", forward))
            yield

    @torch.no_grad()
    def _adopt_tree_attention(self) -> bool:
        """Switch to tree attention if a sample tree gives what the unchanged model gives."""
        ids = np.random.default_rng(0).integers(self.vocabulary, size=24).tolist()
        rows = [ids[:12], ids[:4] + ids[12:18], ids[18:]]
        with self.autocast():
            plain = [self.network(torch.tensor([r], device=self.device)).logits[0] for r in rows]
        logits = torch.cat(plain)[:, : self.vocabulary].float()
        expected = self._without_gaps(logits).log_softmax(-1)

        def agrees(hidden: Tensor) -> bool:
            error = (self.logprobs(self.finished(hidden)) - expected).abs()
            if self.dtype == torch.float32:
                return bool(error.max() < 2e-3)
            return bool(error.mean() < 0.25)  # bf16 logits of real models differ by about 0.1

        sizes: dict[torch.nn.Module, int] = {}

        def measure(layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if layer in sizes:
                raise ValueError("it uses a layer twice")
            sizes[layer] = key[0].nbytes + value[0].nbytes
            return key, value

        def fault_on_a_tree() -> str | None:
            sizes.clear()
            try:
                self.network.set_attn_implementation(TREE_ATTENTION)
                hidden = self.hidden(tree.branches, measure)
                if not sizes or not agrees(hidden[np.concatenate(tree.paths)]):
                    raise ValueError("a tree changes its outputs")
            except Exception as error:  # any model that balks still runs correctly in a slower way
                self._abandon_pass()
                return first_line(error)
            self.bytes_per_token = sum(sizes.values()) + hidden[0].nbytes
            return None

        reason = "its layers do not all attend in the standard way"
        # Recurrent and convolution layers ignore masks, so siblings would leak into each other.
        kinds = set(getattr(self.config, "layer_types", None) or ())
        plans: list[Plan] = [CascadePlan, BlockPlan] if self.cpu else [BlockPlan]
        if is_available(self.device, self.dtype):
            plans.insert(0, VarlenPlan)
        tree, original = TokenTree(rows), compat.attention_implementation(self.config)
        self.plan, self.shares_prefixes = plans[0], True
        if self.cpu and self.cpu.standard:
            with self.running(self.cpu.fused()):
                if not fault_on_a_tree():
                    return True
            self.cpu.standard = []
        for plan in plans if kinds <= {"full_attention", "sliding_attention"} else ():
            self.plan = plan
            if not (fault := fault_on_a_tree()):
                if plan is not plans[0]:
                    log.warning("This model runs with a slower kind of attention: %s.", reason)
                return True
            reason = fault
        self.network.set_attn_implementation(original)
        self.shares_prefixes = False
        if not agrees(torch.cat([self.hidden(TokenTree([row]).branches) for row in rows])):
            raise UserError(
                f"{type(self.network).__name__} turns hidden states into logits in a way that "
                "Apprentice does not know, so it would be trained wrongly."
            )
        log.warning("This model runs as separate rows, which is slower: %s.", reason)
        width = 2 * self.config.num_hidden_layers * self.config.hidden_size
        self.bytes_per_token = width * self.dtype.itemsize  # an upper bound
        return False
