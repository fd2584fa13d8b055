"""Values nested in tuples, named tuples, lists, dicts and dataclasses: what JAX calls pytrees.

A tree is taken apart into its *leaves* and its *structure*, which is hashable. None is a tree
without leaves.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import NoneType, SimpleNamespace
from typing import Any, TypeAlias

from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced

#: None for a leaf. Else a container's type, its keys if it has any, and its items' structures.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"
IsLeaf: TypeAlias = Callable[[Any], bool]

_DICTS = (dict, OrderedDict)
_CONTAINERS = frozenset[type]({list, NoneType, SimpleNamespace, *_DICTS})


def is_container(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS or issubclass(kind, tuple):
        return True
    return _is_record(kind) and not _is_constant(value)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_record(kind: type) -> bool:
    """Whether it is a dataclass that compares by its fields, and so can be rebuilt from them."""
    options = getattr(kind, "__dataclass_params__", None)
    return options is not None and options.eq and not issubclass(kind, Traced)


def _is_constant(value: Any) -> bool:
    """Whether it is hashable through and through, as a frozen dataclass of settings is."""
    if type(value).__hash__ is None or isinstance(value, Traced):
        return False
    if _is_record(type(value)):  # type: ignore[arg-type]
        return all(
            _is_constant(getattr(value, x.name)) for x in dataclasses.fields(value) if x.compare
        )
    return not isinstance(value, tuple) or all(map(_is_constant, value))


def contents(container: Any) -> tuple[tuple[Any, ...] | None, Iterable[Any]]:
    """Its keys, or None if its items go by position; and its items."""
    kind = type(container)
    if kind is list or kind is NoneType or issubclass(kind, tuple):
        return None, container or ()
    items = container if kind in _DICTS else _attributes(container)
    return tuple(items), items.values()


def _attributes(record: Any) -> dict[str, Any]:
    """Those in slots and those from `__post_init__` too, but none that is only cached."""
    kind = type(record)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {
        name: getattr(record, name)
        for name in [*(field.name for field in fields), *getattr(record, "__dict__", ())]
        if not isinstance(getattr(kind, name, None), functools.cached_property)  # noqa: TID251
        and hasattr(record, name)
    }


def flatten(tree: Any, is_leaf: IsLeaf | None = None) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _visit(tree, is_leaf, leaves)


def _visit(node: Any, is_leaf: IsLeaf | None, leaves: list[Any]) -> Structure:
    # As a closure this would refer to itself, and keep the leaves until the next collection.
    if not is_container(node) or (is_leaf is not None and is_leaf(node)):
        leaves.append(node)
        return None
    keys, items = contents(node)
    return type(node), keys, tuple([_visit(item, is_leaf, leaves) for item in items])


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
        pairs = zip(keys, items)  # noqa: B905
        return kind(pairs) if kind in _DICTS else _record(kind, pairs)
    if kind is tuple or kind is list:
        return kind(items)
    return None if kind is NoneType else getattr(kind, "_make", kind)(items)


def _record(kind: Any, attributes: Iterable[tuple[str, Any]]) -> Any:
    """It is made as `copy` makes one, so `__post_init__` does not run again."""
    record = kind.__new__(kind)
    for name, value in attributes:
        object.__setattr__(record, name, value)
    return record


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
    if not is_container(tree):
        return None
    own_keys, items = contents(tree)
    if keys is not None and own_keys is not None and set(keys) == set(own_keys):
        items = [*map(dict(zip(own_keys, items, strict=True)).get, keys)]
    elif keys is not None or own_keys is not None or len(tree or ()) != len(children):
        return None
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
