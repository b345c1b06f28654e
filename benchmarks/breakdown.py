"""Where one of our updates spends its time, and the least that its arithmetic could take."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from common import now

from apprentice.engine.cpu.kernels import KERNELS, is_usable
from apprentice.engine.learning.batch import sequence_of
from apprentice.engine.tree import TokenTree

PARTS = ("Prefill", "Decode", "Forward", "Backward", "Tools", "Overhead")


@contextmanager
def timed_parts(loop):
    """Yields the seconds of each part, which are whole once the block has ended."""
    seconds, sampler = Counter(), loop.stage.source.player.backend.sampler

    def timing(owner, method, part):
        original = getattr(owner, method)

        def timed(*arguments, **options):
            name, started = part(), now()
            result = original(*arguments, **options)
            seconds[name] += now() - started
            return result

        return patch.object(owner, method, timed)

    def kind_of_pass():
        return "Decode" if all(r.step.action_ids for r in sampler._active) else "Prefill"

    with ExitStack() as stack:
        stack.enter_context(timing(sampler, "_step", kind_of_pass))
        stack.enter_context(timing(sampler, "_collect", lambda: "Tools"))  # templates too
        stack.enter_context(timing(loop.student.learner, "backward", lambda: "Forward"))
        stack.enter_context(timing(torch.Tensor, "backward", lambda: "Backward"))
        started = now()
        yield seconds
        whole = now() - started
    seconds["Forward"] -= seconds["Backward"]
    seconds["Overhead"] = whole - seconds.total()


def matrix_rate(model):
    """Operations a second in large products: the best of several, with the fastest kernel."""
    size = 8192 if model.device.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=model.device, dtype=model.dtype), []
    names = [name for name in KERNELS if is_usable(name, model.dtype)] if model.cpu else ["plain"]
    for product in (KERNELS[name](matrix) for name in names):
        for _ in range(6):
            started = now()
            product(matrix)
            times.append(now() - started)
    return 2 * size**3 / min(times)


def operations(model, steps):
    """The distinct tokens, and the arithmetic of sampling them, forward and backward, with LoRA."""
    tree = TokenTree([sequence_of(model, step) for step in steps])
    tokens, config = tree.size, model.config
    ends = (path[-len(step.action_ids) :] for path, step in zip(tree.paths, steps, strict=True))
    adapter = sum(weight.numel() for weight in model.trainable.values())
    layers = sum(p.numel() for p in model.decoder.layers.parameters() if p.ndim == 2) - adapter
    pairs = int((tree.depths + 1).sum())
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = 2 * pairs * width * config.num_attention_heads * config.num_hidden_layers
    last = 3 * config.hidden_size * config.intermediate_size  # only rows that predict need it
    read = len({node for end in ends for node in end})
    frozen = (layers - last) * tokens + (last + model.head.weight.numel()) * read
    # On the way back, a frozen weight needs one product, and attention needs two. So does the
    # adapter, which on the way forward can be merged.
    return tokens, 2 * (3 * frozen + 2 * adapter * tokens + 4 * attention)
