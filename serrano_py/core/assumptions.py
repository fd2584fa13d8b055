"""Questions about symbolic sizes, and what a plan assumed in order to answer them.

Shape inference is written once, in terms of these questions. While a graph is being built, one
that the forms cannot settle has no answer, and inference stays general. While a plan is being
made, it is answered from example sizes and recorded as a guard, which every later run checks.
"""

from __future__ import annotations

import contextlib
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from serrano_py.core import sizes
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Atom, Dim, Dims, Size, Variable


class Relation(enum.Enum):
    ZERO = "== 0"
    NONZERO = "!= 0"
    NONNEGATIVE = ">= 0"


class Guard(NamedTuple):
    size: Size
    relation: Relation


class Assumptions:
    """What one plan takes for granted about its variables.

    Unless the `examples` are `real`, they are placeholders from before any feed was seen, and
    sizes that an operator needs to be equal are assumed so whatever the placeholders say.
    """

    def __init__(self, examples: Mapping[Atom, int], *, real: bool) -> None:
        self.examples, self.real = examples, real
        self.guards: dict[Guard, None] = {}
        self.known: dict[Atom, Dim] = {}
        self._order = {atom: index for index, atom in enumerate(examples)}
        #: For an atom, those whose known values mention it.
        self._mentions: dict[Atom, set[Atom]] = defaultdict(set)
        #: Answers of `simplify` and of `example`, which hold until the next equality is known.
        self._simplified: dict[Size, Dim] = {}
        self._evaluated: dict[Size, Dim] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def simplify(self, dim: Dim) -> Dim:
        if not self.known or not isinstance(dim, Size):
            return dim
        if (found := self._simplified.get(dim)) is None:
            found = self._simplified[dim] = sizes.substitute(dim, self.known)
        return found

    def example(self, dim: Dim) -> int | None:
        """The example's value of `dim`; None if it depends on data."""
        if not isinstance(dim, Size):
            return dim
        if (value := self._evaluated.get(dim)) is None:
            value = self._evaluated[dim] = sizes.substitute(self.simplify(dim), self.examples)
        return value if isinstance(value, int) else None

    def assume_zero(self, size: Size) -> None:
        """Guard `size == 0`, and solve it for an atom so that equal sizes get one form."""
        self.guards[Guard(size, Relation.ZERO)] = None
        solutions = [
            (monomial[0], sizes.of_atom(monomial[0]) - size * factor)
            for monomial, factor in size.terms.items()
            if len(monomial) == 1 and abs(factor) == 1
        ]
        solutions = [(a, value) for a, value in solutions if a not in sizes.atoms_of(value)]
        if solutions:
            order = self._order
            atom, value = max(
                solutions, key=lambda s: (sizes.is_nonnegative(s[1]), order.get(s[0], len(order)))
            )
            stale = self._mentions.pop(atom, set())
            self.known |= {a: sizes.substitute(self.known[a], {atom: value}) for a in stale}
            self.known[atom] = value
            self._simplified, self._evaluated = {}, {}
            for part in sizes.atoms_of(value):
                self._mentions[part] |= {atom, *stale}


_active: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def is_planning() -> bool:
    """Whether questions are answered from examples now."""
    return _active.get() is not None


def is_guessing() -> bool:
    """Whether those examples are placeholders, from before any feed was seen."""
    assumptions = _active.get()
    return assumptions is not None and not assumptions.real


def _gap(a: Dim, b: Dim) -> Dim:
    assumptions = _active.get()
    return assumptions.simplify(a - b) if assumptions else a - b


def _never_zero(dim: Dim) -> bool:
    return sizes.is_nonnegative(dim - 1) or sizes.is_nonnegative(-dim - 1)


def is_equal(a: Dim, b: Dim) -> bool | None:
    """Whether `a == b`; None where that cannot be told yet."""
    if a == b:
        return True
    gap, assumptions = _gap(a, b), _active.get()
    if isinstance(gap, int) or _never_zero(gap):
        return gap == 0
    if assumptions is None or (example := assumptions.example(gap)) is None:
        return None
    if example == 0:
        assumptions.assume_zero(gap)
    else:
        assumptions.guards[Guard(gap, Relation.NONZERO)] = None
    return example == 0


def is_less(a: Dim, b: Dim) -> bool | None:
    """Whether `a < b`; None where that cannot be told yet."""
    gap, assumptions = _gap(a, b), _active.get()
    if isinstance(gap, int):
        return gap < 0
    if sizes.is_nonnegative(gap) or sizes.is_nonnegative(-gap - 1):
        return not sizes.is_nonnegative(gap)
    if assumptions is None or (example := assumptions.example(gap)) is None:
        return None
    holding = -gap - 1 if example < 0 else gap
    assert isinstance(holding, Size)
    assumptions.guards[Guard(holding, Relation.NONNEGATIVE)] = None
    return example < 0


def fits(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b`, which the caller needs to be equal, can be."""
    assumptions = _active.get()
    if a != b and assumptions and not assumptions.real:
        gap = _gap(a, b)
        if isinstance(gap, Size) and not _never_zero(gap) and assumptions.example(gap) is not None:
            assumptions.assume_zero(gap)
            return True
    return is_equal(a, b) is not False


def fits_within(a: Dim, b: Dim) -> bool:
    """Whether `a`, which the caller needs to be at most `b`, can be."""
    assumptions, spare = _active.get(), _gap(b, a)
    if assumptions and not assumptions.real and isinstance(spare, Size):
        if assumptions.example(spare) is not None:
            assumptions.guards[Guard(spare, Relation.NONNEGATIVE)] = None
        return True
    return not is_less(b, a)


def all_fit(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(fits, a, b))


def minimum(a: Dim, b: Dim) -> Dim:
    first = _is_larger(b, a)
    return sizes.smaller(a, b) if first is None else a if first else b


def maximum(a: Dim, b: Dim) -> Dim:
    first = _is_larger(a, b)
    return sizes.larger(a, b) if first is None else a if first else b


def _is_larger(a: Dim, b: Dim) -> bool | None:
    """True if `a >= b`, False if `a <= b`, and None where neither can be told yet.

    Where the two are equal either answer is right, so unlike that of `is_less`, the guard always
    admits the tie. Else `max(n, 0)` and `max(-n, 0)` would together split off a plan for `n == 0`.
    """
    gap, assumptions = _gap(a, b), _active.get()
    if sizes.is_nonnegative(gap) or sizes.is_nonnegative(-gap):
        return sizes.is_nonnegative(gap)
    if assumptions is None or (example := assumptions.example(gap)) is None:
        return None
    assert isinstance(gap, Size)
    # If the example is itself a tie, take the side that larger inputs are likely to be on.
    is_larger = (example or sum(factor for atoms, factor in gap.terms.items() if atoms)) >= 0
    holding = gap if is_larger else -gap
    assert isinstance(holding, Size)
    assumptions.guards[Guard(holding, Relation.NONNEGATIVE)] = None
    return is_larger


def concrete(dim: Dim) -> int | None:
    """`dim` as a number, which ties a plan to that number; None where there is none yet."""
    if isinstance(dim, int):
        return dim
    assumptions = _active.get()
    example = assumptions.example(dim) if assumptions else None
    return example if example is not None and is_equal(dim, example) else None


def broadcast(*shapes: Sequence[Dim]) -> Dims:
    """The shape that NumPy's broadcasting gives."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if (joined := _broadcast(result[axis], dim)) is None:
                raise InputError(f"cannot broadcast {' with '.join(map(show, shapes))}.")
            result[axis] = joined
    return tuple(result)


def _broadcast(a: Dim, b: Dim) -> Dim | None:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(b, int):
        a, b = b, a
    assumptions = _active.get()
    if assumptions is None:
        if isinstance(b, int):
            return None
        return a if isinstance(a, int) else sizes.variable()  # either may turn out to be 1
    if assumptions.simplify(a) != 1 and assumptions.simplify(b) != 1 and fits(a, b):
        return a
    return b if _is_one(a, assumptions) else a if _is_one(b, assumptions) else None


def _is_one(dim: Dim, assumptions: Assumptions) -> bool:
    """Whether `dim` is 1. If so it simplifies to 1, since a layout repeats no other axis."""
    if not is_equal(dim, 1):
        return False
    # An equation such as `a * b == 1` is not solved for any atom, so each is held to its example.
    for atom in sizes.atoms_of(assumptions.simplify(dim)):
        concrete(sizes.of_atom(atom))
    return True


def show(dims: Dim | Sequence[Dim]) -> str:
    """A size or a shape for an error message, in the numbers that were fed if there are any."""
    if not isinstance(dims, int | Size):
        return f"({', '.join(map(show, dims))}{',' * (len(dims) == 1)})"
    assumptions = _active.get()
    example = assumptions.example(dims) if assumptions and assumptions.real else None
    return repr(dims if example is None else example)


def name_of(dim: Dim) -> int | str | None:
    """An axis as users see it: a number, a name, or None."""
    if isinstance(dim, int):
        return dim
    return dim.atom.name if isinstance(dim.atom, Variable) else None
