"""Attention on a CPU against its formula, with costs that send small trees down every route."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apprentice.engine.attention import cascade, sparse
from apprentice.engine.tree import Branch, TokenTree

rows = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=8)


def by_formula(tree, query, key, value, window):
    outputs = {}
    for path in tree.paths:
        for end, node in enumerate(path, 1):
            seen = np.array(path[max(0, end - (window or end)) : end])
            keys, values = (nodes[seen].repeat_interleave(2, 1) for nodes in (key, value))
            weights = (0.5 * (keys * query[node]).sum(-1, keepdim=True)).softmax(0)
            outputs[node] = (weights * values).sum(0)
    return torch.stack([outputs[node] for node in range(tree.size)])


@pytest.mark.parametrize("call_cost", [0, 20, 3000])
@pytest.mark.parametrize("window", [None, 3])
@given(rows)
def test_each_node_attends_to_its_own_path_alone(window, call_cost, rows):
    tree, seeded = TokenTree(rows), torch.Generator().manual_seed(0)
    inputs = [torch.randn(tree.size, n, 8, generator=seeded).requires_grad_() for n in (4, 2, 2)]
    (query, key, value), expected = inputs, by_formula(tree, *inputs, window)
    slots = torch.randperm(tree.size, generator=seeded)  # a cache has its nodes in any order
    scattered = [Branch(slots.numpy()[branch.path], branch.tokens) for branch in tree.branches]

    def attend(branches, key, value):
        plan = cascade.CascadePlan(branches, torch.device("cpu"))
        return plan.attend(query.transpose(0, 1), key, value, window, 0.5)

    with (
        patch.multiple(cascade, CALL_COST=call_cost, _MERGE_COST=0, _QUERIES_AT_ONCE=4),
        patch.object(sparse, "_FEWEST_KEYS", 0),
    ):
        learned = attend(tree.branches, key, value)
        moved = attend(scattered, key[slots.argsort()], value[slots.argsort()])
        with torch.no_grad():
            sampled = attend(scattered, key[slots.argsort()], value[slots.argsort()])
    direction = torch.randn(expected.shape, generator=seeded)
    slopes = torch.autograd.grad(expected, inputs, direction)
    torch.testing.assert_close([learned, moved, sampled], [expected] * 3)
    for output in (learned, moved):
        torch.testing.assert_close(torch.autograd.grad(output, inputs, direction), slopes)


@given(rows)
def test_the_sparse_mask_is_a_valid_tensor(rows):
    tree = TokenTree(rows)
    mask = sparse.mask_of(tree.branches, 3, 4, 2, tree.size)
    parts = mask.crow_indices(), mask.col_indices(), mask.values(), mask.shape
    torch.sparse_csr_tensor(*parts, check_invariants=True)


def test_a_shared_prompt_is_read_once_and_in_place():
    replies = [Branch(np.append(np.arange(4000), 4000 + n), [0]) for n in range(32)]
    layout = cascade._layout(replies, None, torch.float32)
    assert [(part.rows, part.nodes) for part in layout.shared] == [(slice(0, 32), slice(0, 4000))]
