"""A radix tree that finds the sequences which share the longest prefix with a prompt."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from backends.llama.tokens import Tokens, common_length, pack

Key = TypeVar("Key", bound=Hashable)


class _Node(Generic[Key]):
    __slots__ = ("children", "edge", "keys", "label", "parent")

    def __init__(self, parent: "_Node[Key] | None", label: int | str, edge: Tokens) -> None:
        self.edge = edge
        self.children: dict[int | str, _Node[Key]] = {}
        # Every sequence that runs through the whole edge, oldest first.
        self.keys: dict[Key, None] = {}
        self.hang(parent, label)

    def hang(self, parent: "_Node[Key] | None", label: int | str) -> None:
        self.parent, self.label = parent, label
        if parent:
            parent.children[label] = self


class PrefixTree(Generic[Key]):
    """Each scope has a subtree of its own, so that no lookup can see another's sequences."""

    def __init__(self) -> None:
        self._root: _Node[Key] = _Node(None, "", pack())
        self._ends: dict[Key, _Node[Key]] = {}

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._ends)

    def put(self, key: Key, scope: str, tokens: Tokens) -> None:
        """Add a sequence, or replace the one that has this key."""
        self.discard(key)
        node, depth = self._root.children.get(scope) or _Node(self._root, scope, pack()), 0
        node.keys[key] = None
        while depth < len(tokens):
            child = node.children.get(tokens[depth]) or _Node(node, tokens[depth], tokens[depth:])
            shared = common_length(child.edge, tokens[depth : depth + len(child.edge)])
            node = child if shared == len(child.edge) else _split(child, shared)
            node.keys[key] = None
            depth += shared
        self._ends[key] = node

    def discard(self, key: Key) -> None:
        node = self._ends.pop(key, self._root)
        while parent := node.parent:
            del node.keys[key]
            if not node.keys:
                del parent.children[node.label]
            elif node.edge and len(node.children) == 1:
                (child,) = node.children.values()
                if len(child.keys) == len(node.keys):
                    child.edge = node.edge + child.edge
                    child.hang(parent, node.label)
            node = parent

    def matches(self, scope: str, tokens: Tokens) -> Iterator[tuple[Key, int]]:
        """Each sequence that starts as `tokens` does, with the length they share, longest first."""
        path: list[tuple[_Node[Key], int]] = []
        node, depth = self._root.children.get(scope), 0
        while node and depth < len(tokens) and (node := node.children.get(tokens[depth])):
            shared = common_length(node.edge, tokens[depth : depth + len(node.edge)])
            depth += shared
            path.append((node, depth))
            if shared < len(node.edge):
                break
        deeper: dict[Key, None] = {}
        for node, depth in reversed(path):
            yield from ((key, depth) for key in reversed(node.keys) if key not in deeper)
            deeper = node.keys


def _split(node: _Node[Key], length: int) -> _Node[Key]:
    head = _Node(node.parent, node.label, node.edge[:length])
    head.keys = dict(node.keys)
    node.edge = node.edge[length:]
    node.hang(head, node.edge[0])
    return head
