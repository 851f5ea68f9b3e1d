from hypothesis import given
from hypothesis import strategies as st

from backends.llama.cache.cells import Cells
from backends.llama.cache.tree import PrefixTree
from backends.llama.tokens import common_length, pack

tokens = st.lists(st.integers(-1, 1), max_size=9)
scopes = st.sampled_from(["", "key"])
edits = st.lists(st.tuples(st.integers(0, 6), st.none() | st.tuples(scopes, tokens)), max_size=30)


def shared_by(first, second):
    return max(length for length in range(len(first) + 1) if first[:length] == second[:length])


def nodes(node):
    return 1 + sum(map(nodes, node.children.values()))


@given(tokens, tokens)
def test_common_length(first, second):
    assert common_length(pack(first), pack(second)) == shared_by(first, second)


@given(edits, scopes, tokens)
def test_the_tree_agrees_with_a_search_of_every_sequence(edits, scope, prompt):
    tree, stored = PrefixTree(), {}
    for key, value in edits:
        if value is None:
            tree.discard(key)
            stored.pop(key, None)
        else:
            tree.put(key, value[0], pack(value[1]))
            stored[key] = value
        found = list(tree.matches(scope, pack(prompt)))
        shared = {key: shared_by(own, prompt) for key, (at, own) in stored.items() if at == scope}
        assert sorted(found) == sorted((key, length) for key, length in shared.items() if length)
        assert [length for _, length in found] == sorted((length for _, length in found), reverse=True)
        # The root, a node for each scope, and at most a leaf and a fork for each sequence.
        assert nodes(tree._root) <= 1 + len({at for at, _ in stored.values()}) + 2 * len(stored)


def test_the_tree_keeps_its_own_copy():
    tree, sequence = PrefixTree(), pack([1, 2, 3])
    tree.put("a", "", sequence)
    sequence[1] = 9
    assert list(tree.matches("", pack([1, 2, 3]))) == [("a", 3)]


slots = st.integers(0, 3)


@given(st.lists(st.tuples(st.sampled_from(["extend", "share", "truncate"]), slots, slots, st.integers(1, 6))))
def test_cells_are_counted_once_however_they_are_shared(actions):
    cells, held = Cells(), {slot: [] for slot in range(4)}
    for action, slot, source, count in actions:
        if action == "extend":
            cells.extend(slot, count)
            held[slot] += [object() for _ in range(count)]
        elif action == "truncate":
            cells.truncate(slot, count - 1)
            del held[slot][count - 1 :]
        elif slot != source:
            cells.truncate(slot, 0)
            cells.share(source, slot)
            held[slot] = list(held[source])
        assert cells.used == len({cell for own in held.values() for cell in own})
        assert cells.held_by([0, 1]) == len({*held[0], *held[1]})
