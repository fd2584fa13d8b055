"""Values nested in tuples, named tuples, lists and dicts: what JAX calls pytrees.

A tree is taken apart into its *leaves* and its *structure*, which is hashable. None is a tree
without leaves.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any, TypeAlias

from serrano_py.core.errors import InputError

#: None for a leaf. Else a container's type, its keys if it is a dict, and its items' structures.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"
IsLeaf: TypeAlias = Callable[[Any], bool]

_DICTS = (dict, OrderedDict)
_CONTAINERS = frozenset[type]({list, NoneType, *_DICTS})


def is_container(value: Any) -> bool:
    kind = type(value)
    return kind in _CONTAINERS or issubclass(kind, tuple)


def flatten(tree: Any, is_leaf: IsLeaf | None = None) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []

    def visit(node: Any) -> Structure:
        if not is_container(node) or (is_leaf is not None and is_leaf(node)):
            leaves.append(node)
            return None
        if type(node) in _DICTS:
            return type(node), tuple(node), tuple(map(visit, node.values()))
        return type(node), None, tuple(map(visit, node or ()))

    return leaves, visit(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _built(structure, iter(leaves))


def _built(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = []
    for child in children:
        items.append(next(leaves) if child is None else _built(child, leaves))
    if keys is not None:
        return kind(zip(keys, items))  # noqa: B905
    if kind is tuple or kind is list:
        return kind(items)
    return None if kind is NoneType else getattr(kind, "_make", kind)(items)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def like(
    structure: Structure, tree: Any, first: str, second: str, is_leaf: IsLeaf | None = None
) -> list[Any]:
    """The leaves of a `tree` that must have this `structure`. `first` and `second` name the two."""
    leaves = aligned(structure, tree)
    if leaves is None or any(is_container(x) and not (is_leaf and is_leaf(x)) for x in leaves):
        actual = outline(flatten(tree, is_leaf)[1])
        raise InputError(f"{first} {outline(structure)}, and {second} {actual}.")
    return leaves


def aligned(structure: Structure, tree: Any) -> list[Any] | None:
    """What `tree` has in the place of each leaf of `structure`, or None if it is built otherwise.

    A list may stand for a tuple, and a dict's keys may come in any order.
    """
    if structure is None:
        return [tree]
    _, keys, children = structure
    if not is_container(tree) or (keys is not None) != (type(tree) in _DICTS):
        return None
    if len(tree or ()) != len(children) or (keys is not None and tree.keys() != set(keys)):
        return None
    items = (tree or ()) if keys is None else map(tree.get, keys)
    found = []
    for child, item in zip(children, items, strict=True):
        if (part := aligned(child, item)) is None:
            return None
        found += part
    return found


def outline(structure: Structure) -> str:
    """A structure as text for a message, such as `(tensor, {'rate': tensor})`."""
    if structure is None:
        return "tensor"
    _, keys, children = structure
    items = map(outline, children)
    if keys is None:
        return f"({', '.join(items)})"
    return f"{{{', '.join(f'{key!r}: {item}' for key, item in zip(keys, items, strict=True))}}}"
