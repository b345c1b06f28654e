"""A run's weights as a folder that plain Transformers loads."""

import gc
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig

from apprentice.core.files import atomically
from apprentice.engine.model import Model
from apprentice.engine.tree import TokenTree
from apprentice.engine.weights.loading import fingerprint, load_chat, load_config, load_network
from apprentice.engine.weights.roles import RoleAdapters
from apprentice.errors import UserError
from apprentice.runs import checkpoints
from apprentice.runs.folder import RunFolder


@torch.no_grad()
def export(
    run: RunFolder,
    folder: Path,
    *,
    best: bool,
    adapter: bool,
    role: str | None,
    base: str | Path | None,
) -> Path:
    folder = folder.resolve()
    settings = run.info["settings"] | ({"model": str(base)} if base else {})
    name, rank = settings["model"], settings["lora_rank"]
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} already holds something. Choose a new or empty folder.")
    if adapter and not rank:
        raise UserError("This run trained all weights (lora_rank=0), so it has no adapter.")
    roles = RoleAdapters(settings["role_adapters"])
    if roles.roles and role not in (*roles.roles, "agent"):
        raise UserError(f"Choose a role: {', '.join(roles.roles)}, or agent for all the others.")
    if role and not roles.roles:
        raise UserError("This run's roles share their weights, so there is no role to choose.")
    checkpoint = run.checkpoint(best)

    template = load_chat(name, load_config(name), template=run.template).template
    tokenizer: Any = template.tokenizer
    tokenizer.sanitize_control_tokens = True
    # In fp32 whatever the run's dtype: bf16 would round small updates away in the merge.
    network, trained_on = _base(settings)
    model = Model(network, tokenizer.get_vocab().values(), lora_rank=rank * roles.count)
    model.fingerprint = trained_on
    checkpoints.load(checkpoint, model)
    if role:
        roles.keep_only(role, model.weights())
    sample = template.encode([{"role": "user", "content": "Is this the trained model?"}])
    trained = model.head(model.hidden(TokenTree([sample]).branches))

    with atomically(folder) as partial:
        # The base model's sampling defaults are not the distribution that was trained.
        model.network.generation_config = GenerationConfig(
            eos_token_id=sorted(template.stop_ids), pad_token_id=tokenizer.pad_token_id
        )
        if adapter:
            model.adapter.save_pretrained(partial, save_embedding_layers=False)
        else:
            (model.adapter.merge_and_unload() if rank else model.network).save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        del model, network  # make room for the copy that checks the files
        gc.collect()
        _check(settings if adapter else None, partial, sample, trained)
    return folder


def _base(settings: dict[str, Any]) -> tuple[Any, str]:
    """The weights that the adapter was trained over, and their fingerprint."""
    device = torch.device("cpu") if settings["quantize"] else None
    network: Any = load_network(settings["model"], torch.float32, device)
    trained_on = fingerprint(network)
    if device:
        network = network.dequantize(torch.float32)
        network.config.dtype = torch.float32
    return network, trained_on


def _check(
    base: dict[str, Any] | None, folder: Path, sample: list[int], trained: torch.Tensor
) -> None:
    network: Any
    if base:
        network = PeftModel.from_pretrained(_base(base)[0], folder).get_base_model()
    else:
        network = load_network(str(folder), torch.float32)
    hidden = network.get_decoder()(torch.tensor([sample])).last_hidden_state[0]
    error = (network.get_output_embeddings()(hidden) - trained).abs().max().item()
    if not error < 1e-2:
        raise RuntimeError(f"The export does not reload with the trained logits (off by {error}).")
