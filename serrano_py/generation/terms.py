"""Terms: what one element of a tensor is, as a function of its indices and of the text.

Terms are hash-consed and kept in a normal form, so two that are one object are the same value.
There are four kinds of leaf:

- a *size* is a polynomial in indices, such as a token's position;
- a *test* says whether such a polynomial is 0 or more, as a causal mask does;
- a *constant* is any other number;
- an *opaque* term is an uninterpreted function of terms of the other kinds: an element of a weight,
  the token at a position, or anything that has been computed from those.

Arithmetic on opaque terms gives another one, whose function is named by a digest of how it was
made. That is value numbering, and it keeps the terms of the last layer as small as those of the
first. Only an expression that holds a test stays spelt out, since a narrower range may settle it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import BOOL, INT32, INT64, DType, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.core.sizes import Atom, Dim, Size, Variable, of_atom
from serrano_py.generation import indices
from serrano_py.generation.indices import NEW, PAST, Binding, is_nonnegative, variables_of
from serrano_py.scalar import expression, numpy_form

Combiner: TypeAlias = Callable[[str, Sequence["Term"], DType], "Term"]

#: A position that is after every token of the text.
_ANYWHERE = of_atom(PAST) + of_atom(NEW)
#: The integers that no position overflows.
_WIDE = (INT32, INT64)

_interned: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()
_interning = lock_held_across_forks()


class Term:
    """A leaf, or one of the primitives of formulas applied to `args`."""

    def __init__(
        self,
        primitive: str,
        args: tuple[Term, ...],
        dtype: DType,
        detail: Any,
        reads: frozenset[Dim],
    ) -> None:
        self.primitive, self.args, self.dtype, self.detail = primitive, args, dtype, detail
        #: It depends on no token after the last of these positions.
        self.reads: frozenset[Dim] = reads.union(*(x.reads for x in args))
        own = [detail] if isinstance(detail, Size) else reads
        self.variables: frozenset[Atom] = frozenset().union(
            *map(variables_of, own), *(x.variables for x in args)
        )
        is_opaque = primitive == "opaque"
        self.has_opaque: bool = is_opaque or any(x.has_opaque for x in args)
        self.has_test: bool = primitive == "test" or (
            not is_opaque and any(x.has_test for x in args)
        )
        self.is_number = primitive in ("size", "constant") and not self.variables

    def equals(self, number: float) -> bool:
        return self.is_number and bool(self.detail == number)


def _term(
    primitive: str,
    args: Iterable[Term],
    dtype: DType,
    detail: Any = None,
    reads: Iterable[Dim] = (),
) -> Term:
    args, reads = tuple(args), frozenset(reads)
    key = primitive, args, dtype, detail.tobytes() if primitive == "constant" else detail, reads
    if (found := _interned.get(key)) is None:
        with _interning:
            found = _interned.setdefault(key, Term(primitive, args, dtype, detail, reads))
    return found


@functools.lru_cache(4096)
def size(value: Dim) -> Term:
    return _term("size", (), INT64, value)


def constant(value: Any) -> Term:
    array = np.asarray(value)
    return size(int(array)) if array.dtype in _WIDE else _term("constant", (), array.dtype, array)


@functools.lru_cache(4096)
def test(value: Dim) -> Term:
    """Whether `value >= 0`."""
    if (holds := is_nonnegative(value)) or is_nonnegative(-1 - value):
        return constant(holds)
    return _term("test", (), BOOL, value)


def opaque(name: object, arguments: Iterable[Dim], dtype: DType, reads: Iterable[Dim] = ()) -> Term:
    """An uninterpreted function applied to `arguments`. Its identity is the `repr` of `name`."""
    return _term("opaque", map(size, arguments), dtype, _digest(name), reads)


def where(condition: Term, a: Term, b: Term) -> Term:
    return combined("where", (condition, a, b), a.dtype)


def combined(primitive: str, args: Sequence[Term], dtype: DType) -> Term:
    """A primitive of formulas applied to terms, in the normal form.

    A "difference" is a subtraction that stays spelt out, for an addition to cancel.
    """
    if all(x.is_number for x in args):
        with contextlib.suppress(InputError):  # that is the run's error
            return _folded(primitive, args, dtype)
    if all(x.primitive == "size" for x in args):
        if (found := _of_sizes(primitive, dtype, *(x.detail for x in args))) is not None:
            return found
    elif (found := _by_identity(primitive, args, dtype)) is not None:
        return found
    is_spelt_out = primitive == "difference" or any(x.has_test for x in args)
    if any(x.has_opaque for x in args) and not is_spelt_out:
        return closed(primitive, args, dtype)
    return _term(primitive, args, dtype)


def _folded(primitive: str, args: Sequence[Term], dtype: DType) -> Term:
    numbers = tuple(expression.constant(x.detail, x.dtype) for x in args)
    with np.errstate(all="ignore"):
        return constant(
            numpy_form.evaluate([expression.node(primitive, numbers, dtype)], [], ())[0]
        )


def _of_sizes(primitive: str, dtype: DType, a: Dim, b: Dim = 0, *_: Dim) -> Term | None:
    match primitive:
        case "add":
            return size(a + b)
        case "subtract":
            return size(a - b)
        case "multiply":
            return size(a * b)
        case "negative":
            return size(-a)
        case "abs":
            return where(test(a), size(a), size(-a))
        case "maximum":
            return where(test(a - b), size(a), size(b))
        case "minimum":
            return where(test(b - a), size(a), size(b))
        case "divide" | "remainder" if is_nonnegative(a) and is_nonnegative(b - 1):
            whole = indices.quotient(a, b)
            return size(whole if primitive == "divide" else a - whole * b)
        case "less":
            return test(b - a - 1)
        case "less_equal":
            return test(b - a)
        case "equal":
            return combined("and", (test(a - b), test(b - a)), BOOL)
        case "checked_index":
            return where(test(a), size(a), size(a + b))
        case "cast" if dtype in _WIDE:
            return size(a)
        case "cast" if dtype == BOOL:
            return combined("or", (test(a - 1), test(-a - 1)), BOOL)
    return None


def _by_identity(primitive: str, args: Sequence[Term], dtype: DType) -> Term | None:
    """Algebraic identities such as x + 0 = x. They disregard rounding, infinities and NaN."""
    first, last = args[0], args[-1]
    match primitive:
        case "cast" if is_float(dtype) and is_float(first.dtype) and dtype.itemsize > 1:
            return first
        case "where" if first.is_number or args[1] is last:
            return last if first.equals(0) else args[1]
        case "subtract" if last.equals(0):
            return first
        case "divide" if first.equals(0) or last.equals(1):
            return first
    for x, other in ((first, last), (last, first)):
        if primitive == "add" and other.primitive == "difference" and other.args[1] is x:
            return other.args[0]
        if primitive in ("add", "or", "xor") and x.equals(0):
            return other
        if primitive in ("multiply", "and") and x.equals(0):
            return x
        if x.equals(1) and (primitive == "multiply" or (primitive, dtype) == ("and", BOOL)):
            return other
        if x.equals(1) and (primitive, dtype) == ("or", BOOL):
            return x
    return None


def substituted(root: Term, values: Binding, combine: Combiner = combined) -> Term:
    """`root` with `values` for some of its variables, and simplified in their ranges."""
    values = tuple(pair for pair in values if pair[0] in root.variables)
    replaced, done = {atom for atom, _ in values}, dict[Term, Term]()

    def visit(x: Term) -> Term:
        if replaced.isdisjoint(x.variables):
            return x
        if x not in done:
            if x.primitive in ("size", "test"):
                make = size if x.primitive == "size" else test
                done[x] = make(indices.substituted(x.detail, values))
            elif x.primitive == "opaque":
                reads = (indices.substituted(position, values) for position in x.reads)
                done[x] = _term("opaque", map(visit, x.args), x.dtype, x.detail, reads)
            else:
                done[x] = combine(x.primitive, [*map(visit, x.args)], x.dtype)
        return done[x]

    return visit(root)


def closed(name: object, parts: Sequence[Term], dtype: DType, bound: Sequence[Dim] = ()) -> Term:
    """An opaque term for the function `name` of `parts`, in which the indices `bound` are local.

    This is lambda lifting. Whatever the parts say of other indices becomes an argument, so a sum
    over a row is the same function whether that row is called `i`, `past + i` or `past`.
    """
    lifting = _Lifting(bound)
    function = _digest((name, dtype.num, [lifting.described(x) for x in parts]))
    reads = {position for x in parts for position in x.reads}
    for atom in lifting.bound:
        bounds = [indices.largest(position, atom) for position in reads]
        reads = {_ANYWHERE if position is None else position for position in bounds}
    return _term("opaque", lifting.arguments, dtype, function, reads)


class _Lifting:
    """Describes terms in plain strings and numbers, and collects the arguments that they need."""

    def __init__(self, bound: Sequence[Dim]) -> None:
        self.bound = {x.atom: n for n, x in enumerate(bound) if isinstance(x, Size) and x.atom}
        self.arguments: dict[Term, int] = {}
        self._done: dict[Term, object] = {}

    def described(self, x: Term) -> object:
        if x not in self._done:
            self._done[x] = self._describe(x)
        return self._done[x]

    def _describe(self, x: Term) -> object:
        if x.is_number:
            return x.detail if x.primitive == "size" else (x.dtype.num, x.detail.tobytes())
        if not x.has_opaque and x.variables.isdisjoint(self.bound):
            return "argument", self.arguments.setdefault(x, len(self.arguments))
        if x.primitive in ("size", "test"):
            return x.primitive, self._polynomial(x.detail)
        return _digest((x.primitive, x.dtype.num, x.detail, [*map(self.described, x.args)]))

    def _polynomial(self, x: Dim) -> object:
        """Its monomials that hold a bound index, and all the others as one argument."""
        local, others = indices.split(x, tuple(self.bound))
        rest = self.described(size(others))
        return rest, sorted(repr((n, sorted(map(self._atom, m)))) for m, n in local.items())

    def _atom(self, atom: Atom) -> str:
        if atom in self.bound:
            return f"bound {self.bound[atom]}"
        if isinstance(atom, Variable):
            return repr(self.described(size(of_atom(atom))))
        return repr((atom.function, [*map(self._polynomial, atom.arguments)]))


def _digest(description: object) -> bytes:
    return hashlib.blake2b(repr(description).encode(), digest_size=16).digest()
