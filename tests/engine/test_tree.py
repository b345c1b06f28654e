from array import array
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from apprentice.engine import tree
from apprentice.engine.sampling.cache import PrefixCache
from apprentice.engine.tree import TokenTree

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


def prefixes(rows):
    return {tuple(row[: n + 1]) for row in rows for n in range(len(row))}


@given(sequences)
def test_each_distinct_prefix_is_exactly_one_node(rows):
    tree = TokenTree(rows)
    tokens = [token for branch in tree.branches for token in branch.tokens]
    assert tree.size == len(tokens) == len(prefixes(rows))
    assert [[tokens[node] for node in path] for path in tree.paths] == rows
    assert len(prefixes([path.tolist() for path in tree.paths])) == tree.size


@given(sequences, st.integers(1, 20))
def test_pieces_hold_each_node_once_below_its_own_ancestors(rows, budget):
    trunk, found = [], []
    for piece in TokenTree(rows).pieces(budget):
        assert piece.size <= budget and piece.trunk == len(trunk)
        tokens = trunk + [token for branch in piece.branches for token in branch.tokens]
        for branch in piece.branches:
            row = [tokens[node] for node in branch.path]
            found += [tuple(row[: depth + 1]) for depth in range(branch.start, len(row))]
        trunk = trunk[: piece.fork] + [tokens[piece.trunk + node] for node in piece.handed_on]
    assert sorted(found) == sorted(prefixes(rows))


def test_a_cut_falls_between_groups_and_not_within_one():
    rows = [[group] * 100 + [reply] * 10 for group in range(3) for reply in range(10, 14)]
    assert [(p.trunk, p.size) for p in TokenTree(rows).pieces(260)] == [(0, 140)] * 3


@given(sequences, st.integers(1, 4))
def test_dealing_and_rows_keep_every_sequence(rows, hands):
    trees = [own for hand in tree.dealt(rows, hands) for own in tree.rows(rows, hand)]
    assert sorted(index for own in trees for index in own) == list(range(len(rows)))
    assert all(len(TokenTree([rows[index] for index in own]).branches) == 1 for own in trees)


def test_a_long_shared_prompt_does_not_unbalance_the_hands():
    rows = [[0] * 1000 + [reply] * 10 for reply in range(1, 9)]
    assert tree.dealt(rows, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@patch("apprentice.engine.sampling.cache._RUN", 2)
@given(sequences)
def test_a_full_cache_never_gives_a_slot_with_another_prefix(rows):
    cache, contents, held = PrefixCache(16), {}, []
    for row in rows:
        path = array("q")
        new = cache.extend(path, row)
        for depth in range(len(row) - new, len(row)):
            contents[path[depth]] = row[: depth + 1]
        held.append((row, path))
        for tokens, slots in held:
            assert [contents[slot] for slot in slots] == [
                tokens[: n + 1] for n in range(len(tokens))
            ]
        if len(held) == 2:
            cache.release(held.pop(0)[1])
        assert cache.held == len(held[0][0])
