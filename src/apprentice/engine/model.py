"""The one set of weights that sampler and learner share, and the one distribution it defines."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from apprentice.engine import compat
from apprentice.engine.attention.block import BlockPlan
from apprentice.engine.attention.interface import TREE_ATTENTION, AttentionPlan, KeyValueStore
from apprentice.engine.attention.sparse import SparsePlan
from apprentice.engine.attention.varlen import VarlenPlan, is_available
from apprentice.engine.team import Team
from apprentice.engine.tree import Branch, TokenTree, tokens_and_depths
from apprentice.engine.weights.loading import fingerprint
from apprentice.engine.weights.lora import add_lora
from apprentice.engine.weights.roles import RoleAdapters
from apprentice.errors import UserError, first_line

log = logging.getLogger(__name__)

_EXCLUDED = -1e30  # finite, so that probability times log-probability stays 0


class Trainable:
    trainable: dict[str, torch.nn.Parameter]

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.trainable.items()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            parameter.copy_(weights[name])


class Model(Trainable):
    def __init__(
        self,
        network: PreTrainedModel,
        token_ids: Collection[int],
        *,
        lora_rank: int = 0,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        roles: Sequence[str] = (),
    ):
        """`token_ids` are the tokenizer's. The network's other outputs are never sampled."""
        self.network: Any = network
        decoder = network.get_decoder()
        self.decoder: Any = network.model if decoder is network else decoder  # Llama 4
        self.head: Any = network.get_output_embeddings()
        self.config: Any = network.config.get_text_config()
        self.dtype, self.team = dtype, Team()
        self.vocabulary = min(max(token_ids) + 1, self.head.weight.shape[0])
        self.fingerprint = fingerprint(network)
        self.roles = RoleAdapters(roles)
        joint_rank = lora_rank * self.roles.count
        self.adapter: Any = add_lora(network, joint_rank, seed) if lora_rank else None
        if roles:
            self.roles.attach(network, self.decoder)
        self.device = self._place()
        gaps = sorted(set(range(self.vocabulary)).difference(token_ids))
        self._gaps = torch.tensor(gaps, dtype=torch.long, device=self.device)
        self.bytes_per_token = 0
        """What the sampler's cache holds for one token."""
        self.plan: type[BlockPlan | VarlenPlan] = BlockPlan
        self.shares_prefixes = self._adopt_tree_attention()
        self.trainable = self._trainable()

    def _place(self) -> torch.device:
        device: torch.device = self.network.device
        return device

    def _trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def _abandon_pass(self) -> None:
        """Called after a forward pass that failed."""

    def layers(self) -> list[torch.nn.Module]:
        return [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]

    def finish_passes(self) -> None:
        """Called after a batch's last tree. A sharded model then hands over its gradients."""

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def hidden(self, branches: Sequence[Branch], store: KeyValueStore | None = None) -> Tensor:
        """The last layer's output for the branches' new tokens, in order."""
        tokens, depths = (torch.from_numpy(a).to(self.device) for a in tokens_and_depths(branches))
        if self.shares_prefixes:
            samples_on_cpu = store and self.device.type == "cpu" and self.dtype == torch.float32
            plan = SparsePlan if samples_on_cpu and self.plan is BlockPlan else self.plan
            return self.on_tree(tokens, depths, plan(branches, self.device), store)
        assert len(branches) == 1, "without tree attention, a tree is one row"
        return self._decode(tokens)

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
        with self.autocast():
            logits: Tensor = self.head(hidden)[:, : self.vocabulary].float()
        scale = getattr(self.config, "logit_scale", None) or 1.0  # Cohere
        scale /= getattr(self.config, "logits_scaling", None) or 1.0  # Granite
        if cap := getattr(self.config, "final_logit_softcapping", None):  # Gemma
            logits, scale = torch.tanh(logits * (scale / cap)), cap
        if scale != temperature:
            logits = logits * (scale / temperature)
        if len(self._gaps):
            logits = logits.index_fill(1, self._gaps, _EXCLUDED)
        return logits.log_softmax(-1)

    def using(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Run the network with other trainable weights: the reference's, or the critic's."""
        return compat.swapped(self.network, {self.trainable[n]: w for n, w in weights.items()})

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
        expected = logits.index_fill(1, self._gaps, _EXCLUDED).log_softmax(-1)

        def agrees(hidden: Tensor) -> bool:
            error = (self.logprobs(hidden) - expected).abs()
            if self.dtype == torch.float32:
                return bool(error.max() < 2e-3)
            return bool(error.mean() < 0.25)  # bf16 logits of real models differ by about 0.1

        self.shares_prefixes = False
        if not agrees(torch.cat([self.hidden(TokenTree([row]).branches) for row in rows])):
            raise UserError(
                f"{type(self.network).__name__} turns hidden states into logits in a way that "
                "Apprentice does not know, so it would be trained wrongly."
            )
        sizes: dict[torch.nn.Module, int] = {}

        def measure(layer: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if layer in sizes:
                raise ValueError("it uses a layer twice")
            sizes[layer] = key[0].nbytes + value[0].nbytes
            return key, value

        reason = "its layers do not all attend in the standard way"
        # Recurrent and convolution layers ignore masks, so siblings would leak into each other.
        kinds = set(getattr(self.config, "layer_types", None) or ())
        plans: list[type[BlockPlan | VarlenPlan]] = [BlockPlan]
        if is_available(self.device, self.dtype):
            plans.insert(0, VarlenPlan)
        tree, original = TokenTree(rows), compat.attention_implementation(self.config)
        for plan in plans if kinds <= {"full_attention", "sliding_attention"} else ():
            self.plan, self.shares_prefixes = plan, True
            sizes.clear()
            try:
                self.network.set_attn_implementation(TREE_ATTENTION)
                hidden = self.hidden(tree.branches, measure)
                if not sizes or not agrees(hidden[np.concatenate(tree.paths)]):
                    raise ValueError("a tree changes its outputs")
            except Exception as error:  # any model that balks still runs correctly as rows
                reason = first_line(error)
                self.network.set_attn_implementation(original)
                self._abandon_pass()
                continue
            if plan is not plans[0]:
                log.warning("This model runs without FlashAttention, which is slower: %s.", reason)
            self.bytes_per_token = sum(sizes.values()) + hidden[0].nbytes
            return True
        log.warning("This model runs as separate rows, which is slower: %s.", reason)
        width = 2 * self.config.num_hidden_layers * self.config.hidden_size
        self.bytes_per_token = width * self.dtype.itemsize  # an upper bound
        return False
