"""Axis lengths as integer expressions over the axes of a graph's inputs.

A `Size` is a polynomial in atoms, kept in a normal form so that `batch * (past + new)` and
`new * batch + batch * past` are the same value. Whatever is constant comes out as a plain `int`.

A model's layers repeat, and so does the arithmetic on their sizes: a plan asks for the same few
hundred products and quotients thousands of times. The latest results are therefore memoized.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from serrano_py.core.text import printable

#: A longer sum becomes a tree of atoms, or the offsets of its parts would be quadratic in all.
_MOST_TERMS = 32

_serials = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Variable:
    """The length of one axis, which is never negative. Axes with one name are one variable."""

    name: str | None = None
    serial: int = 0


@dataclass(frozen=True, slots=True)
class Application:
    """An integer function that no polynomial expresses, applied to sizes."""

    function: Callable[..., int]
    arguments: tuple[Dim, ...]
    nonnegative: bool = field(compare=False)


Atom: TypeAlias = Variable | Application
Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A length that is known only once the inputs are. `==` compares forms, not values."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @property
    def atom(self) -> Atom | None:
        """The atom that this size is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms
        )

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        if other == 0:
            return self
        return _memoized(_add, self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        if other == 1:
            return self
        return _memoized(_multiply, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _memoized(_floor_divide, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _memoized(_floor_divide, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        def spell(atom: Atom) -> str:
            if isinstance(atom, Variable):
                return printable(atom.name or "?")
            return f"{atom.function.__name__}({', '.join(map(repr, atom.arguments))})"

        products = (
            "*".join([str(factor)] * (factor != 1 or not monomial) + sorted(map(spell, monomial)))
            for monomial, factor in self.terms.items()
        )
        return " + ".join(products).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]

_NOMINAL = 1024


def variable(name: str | None = None) -> Size:
    """The axis called `name`; without a name, one that is not known to equal any other."""
    return of_atom(Variable(name, 0 if name else next(_serials)))


def of_atom(atom: Atom) -> Size:
    return Size({(atom,): 1})


def apply(function: Callable[..., int], *arguments: Dim, nonnegative: bool = False) -> Dim:
    """`function` of the arguments: now if they are numbers, else whenever they are bound."""
    if all(isinstance(argument, int) for argument in arguments):
        return function(*arguments)
    return _applied(function, arguments, nonnegative)


@functools.lru_cache(maxsize=256)
def _applied(function: Callable[..., int], arguments: Dims, nonnegative: bool) -> Size:
    """One object for equal applications, so that the arithmetic on them is memoized too."""
    return of_atom(Application(function, arguments, nonnegative))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Sequence[Dim]) -> Dim:
    """The sum, which stays short however many different lengths it has."""
    polynomial = _polynomial(term for dim in dims for term in _terms(dim).items())
    if len(_terms(polynomial)) <= _MOST_TERMS or len(dims) == 1:
        return polynomial
    middle = len(dims) // 2
    return _sealed(total(dims[:middle])) + _sealed(total(dims[middle:]))


def starts(dims: Sequence[Dim], first: Dim = 0) -> list[Dim]:
    """Where each of these lengths begins, if they are laid end to end from `first`."""
    if len(dims) <= _MOST_TERMS:
        return list(itertools.accumulate(dims, initial=first))[:-1]
    middle = len(dims) // 2
    return starts(dims[:middle], first) + starts(
        dims[middle:], first + _sealed(total(dims[:middle]))
    )


def _sealed(dim: Dim) -> Dim:
    """`dim` as one term, however many it has."""
    return dim if len(_terms(dim)) <= 2 else apply(int, dim, nonnegative=is_nonnegative(dim))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_divide(a, multiple) * multiple


def larger(a: Dim, b: Dim) -> Dim:
    """The maximum, left open where it depends on the inputs."""
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return apply(max, a, b, nonnegative=is_nonnegative(a) or is_nonnegative(b))


def smaller(a: Dim, b: Dim) -> Dim:
    """The minimum, left open where it depends on the inputs."""
    if is_nonnegative(a - b):
        return b
    if is_nonnegative(b - a):
        return a
    return apply(min, a, b, nonnegative=is_nonnegative(a) and is_nonnegative(b))


def is_nonnegative(dim: Dim) -> bool:
    """Whether the form alone shows that `dim >= 0`."""
    return all(
        factor > 0 and all(isinstance(atom, Variable) or atom.nonnegative for atom in monomial)
        for monomial, factor in _terms(dim).items()
    )


def atoms_of(dim: Dim) -> Iterator[Atom]:
    """Every atom in `dim`, those inside other atoms included."""
    for monomial in _terms(dim):
        for atom in monomial:
            yield atom
            if isinstance(atom, Application):
                for argument in atom.arguments:
                    yield from atoms_of(argument)


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """`dim` with atoms replaced by their `values`."""
    if isinstance(dim, int) or not any(atom in values for atom in atoms_of(dim)):
        return dim

    def replaced(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if isinstance(atom, Variable):
            return of_atom(atom)
        arguments = [substitute(argument, values) for argument in atom.arguments]
        if atom.function is quotient:
            return _floor_divide(*arguments)
        return apply(atom.function, *arguments, nonnegative=atom.nonnegative)

    return sum(factor * product(map(replaced, monomial)) for monomial, factor in dim.terms.items())


@functools.lru_cache(maxsize=1024)
def nominal(dim: Dim) -> int:
    """`dim` if each open axis were fairly long. It is for choices that only speed depends on."""
    variables: dict[Atom, Dim] = {a: _NOMINAL for a in atoms_of(dim) if isinstance(a, Variable)}
    value = substitute(dim, variables)
    assert isinstance(value, int)
    return value


def quotient(a: int, b: int) -> int:
    """Floor division. Only an empty tensor has a divisor of 0, and nothing of it is read."""
    return a // b if b else 0


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Size):
        return dim.terms
    return {(): dim} if dim else {}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    factors = {monomial: factor for monomial, factor in factors.items() if factor}
    return Size(factors) if any(factors) else factors.get((), 0)


def _memoized(operation: Callable[[Dim, Dim], Dim], a: Dim, b: Dim) -> Dim:
    """Sizes are looked up by identity, since the result keeps more of them than `==` compares.

    Equal sizes can differ in the order of their terms, and in what is known to be nonnegative.
    """
    return _result(operation, a, b, type(a) is Size and id(a), type(b) is Size and id(b))


@functools.lru_cache(maxsize=1024, typed=True)
def _result(operation: Callable[[Dim, Dim], Dim], a: Dim, b: Dim, *_identities: int) -> Dim:
    return operation(a, b)


def _add(a: Dim, b: Dim) -> Dim:
    return _polynomial([*_terms(a).items(), *_terms(b).items()])


def _multiply(a: Dim, b: Dim) -> Dim:
    return _polynomial(
        (tuple(sorted(left + right, key=hash)) if right else left, m * n)
        for left, m in _terms(a).items()
        for right, n in _terms(b).items()
    )


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        whole = _polynomial((m, f // b) for m, f in _terms(a).items() if f % b == 0)
        rest = a - whole * b
        return whole + apply(quotient, rest, b, nonnegative=is_nonnegative(rest))
    if isinstance(b, Size) and (exact := _divide_exactly(a, b)) is not None:
        return exact
    return apply(quotient, a, b, nonnegative=is_nonnegative(a) and is_nonnegative(b))


def _divide_exactly(a: Dim, b: Size) -> Dim | None:
    """Polynomial long division, or None where it leaves a remainder."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(
            _terms(dim).items(), key=lambda term: (len(term[0]), [*map(hash, term[0][::-1])])
        )

    divisor, divisor_factor = leading(b)
    result: Dim = 0
    while a != 0:
        monomial, factor = leading(a)
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % divisor_factor:
            return None
        term = _polynomial([(tuple(left), factor // divisor_factor)])
        result, a = result + term, a - term * b
    return result
