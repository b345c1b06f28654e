import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apprentice.engine.attention.sparse import SparsePlan, _mask
from apprentice.engine.tree import TokenTree

rows = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=8)


@pytest.mark.parametrize("window", [None, 3])
@given(rows)
def test_each_node_attends_to_its_own_path_alone(window, rows):
    tree, seeded = TokenTree(rows), torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(tree.size, n, 8, generator=seeded) for n in (4, 2, 2))
    plan = SparsePlan(tree.branches, torch.device("cpu"))
    output = plan.attend(query.transpose(0, 1), key, value, window, 0.5)
    for path in tree.paths:
        for end, node in enumerate(path, 1):
            seen = np.array(path[max(0, end - (window or end)) : end])
            keys, values = (nodes[seen].repeat_interleave(2, 1) for nodes in (key, value))
            weights = (0.5 * (keys * query[node]).sum(-1, keepdim=True)).softmax(0)
            torch.testing.assert_close(output[node], (weights * values).sum(0))
    mask = _mask(tree.branches, window, 4, 2, tree.size)
    parts = mask.crow_indices(), mask.col_indices(), mask.values(), mask.shape
    torch.sparse_csr_tensor(*parts, check_invariants=True)
