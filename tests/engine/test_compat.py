"""The private interfaces of PyTorch and Transformers still are what the engine takes them for."""

import pytest
import tiny
import torch

from apprentice.engine import compat


def test_the_flash_operator_takes_our_options():
    arguments = torch.ops.aten._flash_attention_forward.default._schema.arguments
    names = [argument.name for argument in arguments]
    assert names[:7] == ["query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    assert {"is_causal", "scale", "window_size_left", "window_size_right"} <= set(names)


@pytest.mark.parametrize("window", [None, 3])
def test_the_flash_operator_accepts_our_call(window):
    """Tensors without data get as far as the operator's own check of its arguments."""
    query, key = (torch.empty(5, heads, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    inputs = query, key, key, starts, starts, 5, 5
    assert compat.causal_flash_attention(*inputs, window=window, scale=0.5).shape == query.shape


def test_the_attention_that_was_set_is_read_back():
    (network := tiny.network()).set_attn_implementation("eager")
    assert compat.attention_implementation(network.config) == "eager"


def test_parameters_are_swapped_and_put_back():
    layer = torch.nn.Linear(1, 1, bias=False)
    own = layer.weight
    with compat.swapped(layer, {own: torch.full((1, 1), 3.0)}):
        assert layer(torch.ones(1)) == 3
    assert layer.weight is own


def test_weights_get_the_names_of_their_files():
    weights = dict((network := tiny.network()).named_parameters())
    assert compat.as_in_files(network, weights).keys() == weights.keys()


def test_attention_on_a_cpu_gives_the_log_of_each_sum():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    output, sums = compat.cpu_attention(query, key, value, None, 0.5)
    scores = 0.5 * query @ key.mT
    torch.testing.assert_close([output, sums], [scores.softmax(-1) @ value, scores.logsumexp(-1)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies_by_packed_weights():
    rows, weight = torch.randn(3, 8), torch.randn(5, 8)
    found = compat.onednn_linear(rows, compat.packed_for_onednn(weight))
    torch.testing.assert_close(found, rows @ weight.T)
