"""Takes a nested state apart into tensors with flat keys and a tree, and puts it together again.

A node of the tree is a pair of a tag and its content, made of what MessagePack can hold:

- `["map", [[key, node], ...]]`, `["list", [node, ...]]` and `["tuple", [node, ...]]`;
- `["tensor", flat key]`, where the flat key is the path to the tensor, joined by dots;
- `["value", v]`, for None, a bool, a number, a str or bytes.

A state that maps strings straight to tensors needs no tree, and has None.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from meshrdma._errors import VersionUnavailable

Node = Any
_PLAIN = (type(None), bool, int, float, str, bytes)
_NOT_TENSORS = (*_PLAIN, Mapping, list, tuple, numpy.generic)


def flatten(state: Mapping[Any, Any]) -> tuple[Mapping[str, Any], Node]:
    """Return the tensors by flat key, and the tree."""
    is_flat = set(map(type, state)) <= {str}
    if is_flat and not any(issubclass(it, _NOT_TENSORS) for it in set(map(type, state.values()))):
        return state, None
    tensors: dict[str, Any] = {}

    def visit(value: Any, path: tuple[Any, ...]) -> Node:
        if isinstance(value, Mapping):
            return ["map", [[_key(key), visit(it, (*path, key))] for key, it in value.items()]]
        if isinstance(value, list | tuple):
            tag = "list" if isinstance(value, list) else "tuple"
            return [tag, [visit(it, (*path, index)) for index, it in enumerate(value)]]
        if isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, _PLAIN):
            if isinstance(value, int) and not -(2**63) <= value < 2**64:
                raise ValueError(f"the integer at {path} does not fit in 64 bits")
            return ["value", value]
        if (key := ".".join(map(str, path))) in tensors:
            raise ValueError(f"the state has two tensors at {key!r}")
        tensors[key] = value
        return ["tensor", key]

    return tensors, visit(state, ())


def _key(key: object) -> object:
    if not isinstance(key, str | int):
        raise TypeError(f"the keys of a state must be str or int, not {type(key).__name__}")
    return key


def build(node: Node, tensor: Callable[[str], Any]) -> Any:
    """Return the nested state, with `tensor(flat key)` at each tensor."""
    match node:
        case ["map", entries]:
            return {key: build(it, tensor) for key, it in entries}
        case ["list", items]:
            return [build(it, tensor) for it in items]
        case ["tuple", items]:
            return tuple(build(it, tensor) for it in items)
        case ["tensor", key]:
            return tensor(key)
    return node[1]


def tensors_in(node: Node) -> Iterator[str]:
    match node:
        case ["map", entries]:
            for _, it in entries:
                yield from tensors_in(it)
        case ["list" | "tuple", items]:
            for it in items:
                yield from tensors_in(it)
        case ["tensor", key]:
            yield key


def top_level(tree: Node, keys: list[str]) -> dict[Any, Node]:
    """Return the node of each top-level key. `keys` has every flat key, also of flat ranks."""
    entries = {} if tree is None else dict(map(tuple, tree[1]))
    nested = set(tensors_in(tree))
    return entries | {key: ["tensor", key] for key in keys if key not in nested}


def merge(trees: list[Node]) -> Node:
    """Join the ranks' trees. They may have different keys, but not different plain values."""
    merged = None
    for tree in trees:
        merged = (
            merged if tree is None else tree if merged is None else _merge(merged, tree, "state")
        )
    return merged


def _merge(one: Node, other: Node, place: str) -> Node:
    if one[0] == other[0] == "map":
        entries = dict(map(tuple, one[1]))
        for key, node in other[1]:
            entries[key] = (
                _merge(entries[key], node, f"{place}[{key!r}]") if key in entries else node
            )
        return ["map", [list(entry) for entry in entries.items()]]
    check_equal(place, one, other)
    return one


def check_equal(what: str, one: object, other: object) -> None:
    if repr(one) != repr(other):  # Unlike ==, this takes NaN for equal to itself.
        raise VersionUnavailable(f"two ranks have published different values for {what}")
