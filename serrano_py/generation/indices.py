"""Arithmetic on the indices of tensors whose shapes depend on how a text is cut into runs.

An index is a polynomial, like a size. Its variables are the two lengths of a run, those of the
context, and an `Index` for each axis, which knows its range. Those ranges settle comparisons such
as `key < past + new`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from serrano_py.core import sizes
from serrano_py.core.sizes import Application, Atom, Dim, Dims, Monomial, Size, Variable, of_atom

#: How many tokens are in the KV cache before a run, and how many the run is given. Both can be
#: assumed to be positive, since a run with an empty cache has 0 in place of `PAST`.
PAST, NEW = Variable("past", -1), Variable("new", -1)

#: Values for variables, as pairs, which can be a cache's key.
Binding: TypeAlias = tuple[tuple[Atom, Dim], ...]

_memoized = functools.lru_cache(4096)  # layers repeat, and so do their indices


@dataclass(frozen=True, slots=True)
class Index(Variable):
    """An integer in `range(length)`. Its `serial` is the axis that it runs over."""

    length: Dim = 0


@dataclass(frozen=True, slots=True)
class ContextLength(Variable):
    """The length of an axis of the context, which is the same in every run of a conversation."""


def are_lengths(variables: Iterable[Atom]) -> bool:
    """Whether all of them are known before a run starts."""
    return all(x in (PAST, NEW) or isinstance(x, ContextLength) for x in variables)


@_memoized
def index(axis: int, length: Dim) -> Dim:
    return 0 if length == 1 else of_atom(Index("index", axis, length))


def indices(dims: Dims) -> list[Dim]:
    return [index(axis, length) for axis, length in enumerate(dims)]


def binding(variables: Sequence[Dim], values: Sequence[Dim]) -> Binding:
    """Pair `variables` with `values`. An axis of length 1 has the index 0, and is left out."""
    pairs = zip(variables, values, strict=True)
    return tuple((x.atom, y) for x, y in pairs if isinstance(x, Size) and x.atom and x != y)


@_memoized
def variables_of(x: Dim) -> frozenset[Atom]:
    return frozenset(atom for atom in sizes.atoms_of(x) if isinstance(atom, Variable))


@_memoized
def substituted(x: Dim, values: Binding) -> Dim:
    """`x` with all the `values` put in at once."""
    return _substituted(x, dict(values))


def _substituted(x: Dim, values: Mapping[Atom, Dim]) -> Dim:
    def value(atom: Atom) -> Dim:
        if isinstance(atom, Application) and atom.function is sizes.quotient:
            return quotient(*(_substituted(each, values) for each in atom.arguments))
        return sizes.substitute(of_atom(atom), values)

    if isinstance(x, int):
        return x
    return sum(factor * sizes.product(map(value, atoms)) for atoms, factor in x.terms.items())


@_memoized
def quotient(a: Dim, b: Dim) -> Dim:
    """`a // b`, where `(head * 64 + feature) // 64` is `head` if there are 64 features."""
    whole = a // b
    if isinstance(a, Size) and isinstance(b, Size):
        # The multiples of an open length are found index by index.
        slopes = {x: slope(a, x) for x in variables_of(a) if isinstance(x, Index)}
        multiples = {x: n // b for x, n in slopes.items() if n is not None and n % b == 0}
        part = sum(of_atom(x) * n for x, n in multiples.items())
        whole = part + (a - part * b) // b
    elif isinstance(a, Size) and isinstance(b, int):
        # With a common factor g, (g * q + r) // b is q // (b / g) whenever 0 <= r < g.
        for factor in sorted({math.gcd(n, b) for n in a.terms.values()} - {1, b}, reverse=True):
            coarse = {m: n // factor for m, n in a.terms.items() if m and n % factor == 0}
            if coarse and is_within(a - Size(coarse) * factor, factor):
                return quotient(Size(coarse), b // factor)
    zeros: dict[Atom, Dim] = {
        atom: 0
        for atom in sizes.atoms_of(whole)
        if isinstance(atom, Application)
        and atom.function is sizes.quotient
        and is_within(*atom.arguments)
    }
    return sizes.substitute(whole, zeros)


@_memoized
def reshaped(new: Dims, old: Dims) -> Dims:
    """For a reshape from `old` to `new`: the old coordinates of the element at `indices(new)`."""
    result: list[Dim] = []
    flat: Dim = 0
    span: Dim = 1
    for coordinate, length in zip(indices(new), new, strict=True):
        flat, span = flat * length + coordinate, span * length
        # As soon as some new axes hold exactly as many elements as some old ones, that group is
        # unravelled by itself, which keeps the expressions small.
        ends = range(len(result) + 1, len(old) + 1)
        end = next((end for end in ends if sizes.product(old[len(result) : end]) == span), None)
        if end is not None:
            result += _unravelled(flat, old[len(result) : end])
            flat, span = 0, 1
    return (*result, *_unravelled(flat, old[len(result) :]))


def _unravelled(flat: Dim, dims: Dims) -> list[Dim]:
    coordinates = []
    for axis, length in enumerate(dims):
        stride = sizes.product(dims[axis + 1 :])
        coordinates.append(0 if length == 1 else flat if stride == 1 else quotient(flat, stride))
        flat -= coordinates[-1] * stride
    return coordinates


@_memoized
def slope(x: Dim, atom: Atom) -> Dim | None:
    """The factor of `atom` in `x`, or None unless `x` is linear in it."""
    constant = sizes.substitute(x, {atom: 0})
    factor = sizes.substitute(x, {atom: 1}) - constant
    return factor if constant + factor * of_atom(atom) == x else None


@_memoized
def split(x: Dim, atoms: tuple[Atom, ...]) -> tuple[Mapping[Monomial, int], Dim]:
    """The monomials of `x` that hold any of `atoms`, with their factors; and all the rest."""
    monomials = x.terms.items() if isinstance(x, Size) else ()
    held = {m: n for m, n in monomials if not variables_of(Size({m: 1})).isdisjoint(atoms)}
    return held, x - Size(held) if held else x


@_memoized
def largest(x: Dim, atom: Atom) -> Dim | None:
    """A bound that `x` never exceeds, as an index or a quotient in it goes over its range."""
    if (factor := slope(x, atom)) is None:
        return None
    if sizes.is_nonnegative(-factor) and sizes.is_nonnegative(of_atom(atom)):
        return sizes.substitute(x, {atom: 0})
    last = _last(atom)
    return (
        sizes.substitute(x, {atom: last}) if last is not None and is_nonnegative(factor) else None
    )


def _last(atom: Atom) -> Dim | None:
    if isinstance(atom, Variable):
        return atom.length - 1 if isinstance(atom, Index) else None
    if atom.function is not sizes.quotient or not sizes.is_nonnegative(atom.arguments[1]):
        return None
    dividend = _upper_bound(atom.arguments[0])
    return None if dividend is None else dividend // atom.arguments[1]


def _upper_bound(x: Dim) -> Dim | None:
    """A bound in the lengths of the run alone, by eliminating one index after another."""
    bound: Dim | None = x
    while isinstance(bound, Size):
        atoms = [atom for monomial in bound.terms for atom in monomial if _depth(atom)]
        if not atoms:
            break
        bound = largest(bound, max(atoms, key=_depth))
    return bound


def _depth(atom: Atom) -> int:
    """Greater than the depth of any index that the range of `atom` depends on; 0 for a length."""
    if isinstance(atom, Index):
        return 1 + max(map(_depth, variables_of(atom.length)), default=0)
    inner = variables_of(of_atom(atom)) - {atom}
    return 2 * max(map(_depth, inner), default=0)


@_memoized
def is_nonnegative(x: Dim) -> bool:
    """Whether `x >= 0` can be shown for all indices and all runs."""
    if sizes.is_nonnegative(x):
        return True
    if (bound := _upper_bound(-x)) is None:
        return False
    return sizes.is_nonnegative(sizes.substitute(-bound, {n: of_atom(n) + 1 for n in (PAST, NEW)}))


def is_within(x: Dim, length: Dim) -> bool:
    return is_nonnegative(x) and is_nonnegative(length - 1 - x)
