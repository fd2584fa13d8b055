"""Which trace serves a call.

A call's *outline* is the nesting of its arguments, their dtypes and ranks, and those that are
neither arrays nor numbers. Its *facts* are its lengths and numbers. The first call of an outline is
traced with all its facts fixed, since fixed sizes give the best kernels. A fact that is then seen
to change is left open, as `torch.compile` does it, and facts that have always been equal share one
variable. All of that only ever grows more general, so the number of traces stays small.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from serrano_py.core import trees
from serrano_py.core.device_arrays import DeviceArray
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.core.tensor import Tensor, as_data
from serrano_py.tracing.handles import Handle

#: Each may become an input of its own, so a long list of them should be an array.
_MOST_NUMBERS = 1024
_LONGEST = 2**31
_INT64 = range(-(2**63) + 1, 2**63)
#: The bounds on open ints that traces are made for: see `tracing/arithmetic.py`. Each is the
#: largest of its bit length, which is all that a call's key has of an int.
_BOUNDS = tuple(2**bits - 1 for bits in (15, 31, 47, 63))
_TOO_DEEP = "An argument is nested too deeply, or holds itself."


def read_call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Any], Hashable]:
    """A call's `accepted` leaves, and a key: all that decides its trace but numbers' values."""
    leaves: list[Any] = []
    try:
        if keywords:
            return leaves, _key_of((arguments, keywords), leaves, "with keywords")
        return leaves, _key_of(arguments, leaves, None)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def _key_of(items: Iterable[Any], leaves: list[Any], label: Any) -> Hashable:
    """The key of a container's `items`, which starts with a `label` for the container itself.

    It collects the `leaves` in the order of `trees.flatten`, in a third of the time.
    """
    key: tuple[Any, ...] = (label,)
    for x in items:
        if (kind := type(x)) is ndarray:
            key += x.dtype, x.shape, x.strides
        elif kind is int:
            key += (x.bit_length(),)
        elif kind is float and x:  # the zeros are equal, and yet they differ
            key += (kind,)
        elif kind is dict:
            key += (_key_of(x.values(), leaves, (kind, *x)),)
            continue
        elif trees.is_container(x):
            keys, inner = trees.contents(x)
            key += (_key_of(inner, leaves, (kind, keys)),)
            continue
        elif is_array(x := accepted(x)):
            key += x.dtype, x.shape, x.strides if type(x) is ndarray else None
        else:
            may_be_open = isinstance(x, Traced) or (isinstance(x, np.integer | np.floating) and x)
            key += (kind,) if may_be_open else (_exact(x),)
        leaves.append(x)
    return key


def taken_apart(
    arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> tuple[list[Any], trees.Structure]:
    try:
        return trees.flatten((arguments, keywords))
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def accepted(leaf: Any) -> Any:
    """An array of any library as ours, without a copy. Anything else must be hashable."""
    if isinstance(leaf, Traced):  # outside a trace, a handle is a constant that a cache has kept
        return leaf.read() if isinstance(leaf, Handle) else leaf
    if type(leaf) is ndarray:
        return leaf
    if isinstance(leaf, np.matrix):
        raise InputError("A matrix multiplies otherwise than an array: pass np.asarray(matrix).")
    if isinstance(leaf, ndarray) and leaf.dtype.kind == "c" and not np.ma.is_masked(leaf):
        return np.asarray(leaf)
    if isinstance(leaf, Tensor) or (hasattr(leaf, "__dlpack__") and not isinstance(leaf, type)):
        return as_data(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise InputError(
            f"A traced function takes arrays, numbers and hashable values, in tuples, lists,"
            f" dicts and dataclasses. A {type(leaf).__name__} is none of those: pass its arrays."
        ) from None
    return leaf


def is_array(leaf: Any) -> bool:
    return type(leaf) is ndarray or isinstance(leaf, DeviceArray)


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float, complex) or isinstance(leaf, np.number)


def is_contiguous(array: Any) -> bool:
    return type(array) is ndarray and array.flags.c_contiguous


def holds_symbols(leaves: Sequence[Any]) -> bool:
    return any(isinstance(x, Traced) for x in leaves)


def _exact(x: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 and 0.0 from -0.0, and that finds NaN again."""
    return type(x), np.array(x).tobytes() if is_number(x) and type(x) is not int else x


def outline_of(leaves: Sequence[Any], structure: trees.Structure) -> Hashable:
    def kind(x: Any) -> object:
        if is_array(x):
            return x.dtype, x.ndim, is_contiguous(x)
        return type(x) if is_number(x) else _exact(x)

    if sum(map(is_number, leaves)) > _MOST_NUMBERS:
        raise InputError(f"The arguments hold over {_MOST_NUMBERS:,} numbers: pass an array.")
    return structure, *map(kind, leaves)


class Fact(NamedTuple):
    """The length of one `axis` of a leaf, or the leaf itself if that is a number."""

    leaf: int
    axis: int | None


def facts_of(leaves: Sequence[Any]) -> dict[Fact, Any]:
    facts = {}
    for index, x in enumerate(leaves):
        if is_array(x):
            facts.update({Fact(index, axis): length for axis, length in enumerate(x.shape)})
        elif is_number(x):
            facts[Fact(index, None)] = x
    return facts


class Open(NamedTuple):
    """In a pattern, a fact that may have any value. Those of one `group` are equal."""

    group: int
    #: Whether the graph holds it as a size, which keeps the shapes that follow from it known; None
    #: if it does not, but could. Each new size has to be bound to the plan, and a number need not.
    is_size: bool | None


class Pattern(NamedTuple):
    """For each fact, its value or `Open`; and a bound on all the open ints and sizes."""

    facts: tuple[Hashable, ...]
    largest: int = 0

    @staticmethod
    def fixed(values: Sequence[Any]) -> Pattern:
        return Pattern(tuple(map(_exact, values)))

    def takes_any_value(self, item: Hashable) -> bool:
        """Whether this one of its `facts` is open, may be negative, and need equal no other."""
        return type(item) is Open and not item.is_size and self.facts.count(item) == 1

    def to_fix_first(self, facts: Iterable[Fact]) -> set[int]:
        """The open groups that hold no array's length, or all of them if each holds one."""
        opened = [(fact, x) for fact, x in zip(facts, self.facts, strict=True) if type(x) is Open]
        groups = {x.group for _, x in opened}
        return groups - {x.group for fact, x in opened if fact.axis is not None} or groups


@dataclass(frozen=True)
class History:
    """What the calls of one outline have shown of its facts, which go by their positions here."""

    first: tuple[Hashable, ...]
    #: For each fact, the first one that it has always been equal to.
    groups: tuple[int, ...]
    changed: frozenset[int] = frozenset()
    #: Those that the function needs as Python values.
    needed: frozenset[int] = frozenset()
    #: The ints that go into a shape, and those that have been negative or huge and so are no sizes.
    shaping: frozenset[int] = frozenset()
    signed: frozenset[int] = frozenset()
    largest: int = 0

    @staticmethod
    def starting_with(values: Sequence[Any]) -> History:
        return History(Pattern.fixed(values).facts, (0,) * len(values))

    def after(self, values: Sequence[Any], elements: int) -> History:
        """With one more call, whose largest array has this many `elements`."""
        ints = {i: x for i, x in enumerate(values) if type(x) is int and x in _INT64}
        # A group splits by its members' values now, and the first of each part leads that part.
        leaders: dict[tuple[int, int], int] = {}
        groups = tuple(
            leaders.setdefault((group, ints[i]), i) if i in ints else i
            for i, group in enumerate(self.groups)
        )
        changed = self.changed.union(i for i, x in enumerate(values) if _exact(x) != self.first[i])
        signed = self.signed.union(i for i, x in ints.items() if not 0 <= x < _LONGEST)
        largest = max(self.largest, elements, *(abs(ints[i]) for i in changed & ints.keys()))
        largest = next(bound for bound in _BOUNDS if largest <= bound)
        return History(self.first, groups, changed, self.needed, self.shaping, signed, largest)

    def learning(self, needed: Collection[int], shaping: Collection[int] = ()) -> History:
        """With what a trace has found out about these groups."""

        def members(groups: Collection[int]) -> set[int]:
            return {i for i, group in enumerate(self.groups) if group in groups}

        return replace(
            self, needed=self.needed | members(needed), shaping=self.shaping | members(shaping)
        )

    def pattern_for(self, facts: Mapping[Fact, Any]) -> Pattern:
        """A length of 0 or 1 is never open, since NumPy has rules of its own for those."""
        with_axes = {self.groups[i] for i, fact in enumerate(facts) if fact.axis is not None}

        def item(i: int, x: Any) -> Hashable:
            group, is_int = self.groups[i], type(x) is int
            is_special = is_int and (x not in _INT64 or (group in with_axes and x < 2))
            if is_special or i in self.needed or i not in self.changed:
                return _exact(x)
            if group in with_axes or not is_int or group in self.signed:
                return Open(group, group in with_axes)
            return Open(group, group in self.shaping or None)

        items = tuple(item(i, x) for i, x in enumerate(facts.values()))
        return Pattern(items, self.largest if any(type(x) is Open for x in items) else 0)
