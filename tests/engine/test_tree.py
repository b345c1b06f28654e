from hypothesis import given
from hypothesis import strategies as st

from apprentice.engine.sampling.cache import PrefixCache
from apprentice.engine.tree import TokenTree, split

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


@given(sequences, st.integers(1, 20), st.booleans())
def test_a_split_keeps_every_sequence_and_the_budget(rows, budget, forks):
    trees = split(rows, budget, forks=forks)
    assert sorted(index for tree in trees for index in tree) == list(range(len(rows)))
    for indices in trees:
        tree = TokenTree([rows[index] for index in indices])
        assert len(tree.branches) == 1 or (forks and tree.size <= budget)


def test_a_split_falls_between_groups_and_not_within_one():
    rows = [[group] * 100 + [reply] * 10 for group in range(3) for reply in range(10, 14)]
    assert split(rows, 260) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@given(sequences)
def test_a_full_cache_never_gives_a_slot_with_another_prefix(rows):
    cache, contents, held = PrefixCache(16), {}, []
    for row in rows:
        path = []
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
