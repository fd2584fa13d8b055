"""Einstein summation, as transposes and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

from serrano_py.core.assumptions import broadcast, fits, is_less, show
from serrano_py.core.dtypes import promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dim, Dims, nominal, product
from serrano_py.operators.composite import Composite
from serrano_py.operators.indexing import GatherOperator, positions
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.operators.views import BroadcastOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")

#: With open sizes each order of contraction is a plan, so the likeliest order is kept unless
#: another takes this many times less work.
_WORTH_A_PLAN = 4


class Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or a number within the ellipsis."""

    x: Symbol
    labels: list[str]

    def lengths(self, labels: Sequence[str]) -> list[Symbol]:
        return [self.x.graph.length(self.x, self.labels.index(label)) for label in labels]

    def ordered(self, labels: Sequence[str]) -> Symbol:
        order = [self.labels.index(label) for label in labels]
        return self.x if order == sorted(order) else self.x.transpose(order)

    def stretched(self, other: Term, labels: Sequence[str]) -> Term:
        """The term with the axes `labels` broadcast against those of `other`.

        A matrix product does not broadcast its inner axis, as einsum does.
        """
        lengths = dict(zip(labels, other.lengths(labels), strict=True))
        shape = [lengths.get(label, 1) for label in self.labels]
        return Term(BroadcastOperator(shape)(self.x), self.labels) if labels else self

    def summed(self, kept: Collection[str]) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return Term(ReduceSumOperator(axes)(self.x).astype(self.x.dtype), labels) if axes else self


class EinsumOperator(Composite):
    """The product of the inputs, summed over the labels that the equation's result lacks.

    The `equation` is NumPy's, such as "bij,bjk->bik". It may have an ellipsis, and no result.
    """

    def __init__(self, equation: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if not isinstance(equation, str) or not _EQUATION.fullmatch(equation.replace(" ", "")):
            raise InputError(f"{equation!r} is not an equation such as 'bij,bjk->bik'.")
        self.equation = equation.replace(" ", "")

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        left, arrow, right = self.equation.partition("->")
        if len(texts := left.split(",")) != len(inputs):
            raise InputError(f"{self.equation!r} takes {len(texts)} inputs, not {len(inputs)}.")
        dtype = promoted(*(x.dtype for x in inputs))
        operands = [x.astype(widened(dtype)) for x in inputs]
        terms = [Term(x, _labels(text, x)) for text, x in zip(texts, operands, strict=True)]
        _check_lengths(terms)
        wanted = _result_labels(right if arrow else None, terms)
        terms = [*map(_diagonal, terms)]
        while len(terms) > 1:
            first, second = _cheapest_pair(terms)
            b, a = terms.pop(second), terms.pop(first)
            terms.insert(first, _contract(a, b, {*wanted, *(n for t in terms for n in t.labels)}))
        return [terms[0].summed(wanted).ordered(wanted).astype(dtype)]


def _labels(text: str, x: Symbol) -> list[str]:
    before, ellipsis, after = text.partition("...")
    spare = x.ndim - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise InputError(f"the term {text!r} does not fit the shape {show(x.spec.dims)}.")
    return [*before, *map(str, range(spare, 0, -1)), *after]


def _check_lengths(terms: list[Term]) -> None:
    """Check that axes with one label broadcast, while an error can still give the user's shapes."""
    lengths: dict[str, Dims] = {}
    for x, labels in terms:
        for label, length in zip(labels, x.spec.dims, strict=True):
            try:
                lengths[label] = broadcast(lengths.get(label, ()), (length,))
            except InputError:
                shapes = " and ".join(show(term.x.spec.dims) for term in terms)
                axes = f"the axes {label!r}" if label.isalpha() else "the ellipses"
                raise InputError(f"{axes} of {shapes} differ in length.") from None


def _result_labels(text: str | None, terms: list[Term]) -> list[str]:
    counts = Counter(label for term in terms for label in term.labels)
    spare = sorted(filter(str.isdigit, counts), key=int, reverse=True)
    if text is None:
        return [*spare, *sorted(n for n, count in counts.items() if count == 1 and n.isalpha())]
    before, ellipsis, after = text.partition("...")
    labels = [*before, *(spare if ellipsis else ()), *after]
    if len(set(labels)) < len(labels) or not set(labels) <= counts.keys():
        raise InputError(f"the result {text!r} must name axes of the inputs, each once.")
    return labels


def _diagonal(term: Term) -> Term:
    """`term` with each label once."""
    x, labels = term
    twice = next((label for label in labels if labels.count(label) > 1), None)
    if twice is None:
        return term
    pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
    if not fits(*(x.spec.dims[axis] for axis in pair)):
        raise InputError(f"the axes {twice!r} of {show(x.spec.dims)} differ in length.")
    rest = [axis for axis in range(x.ndim) if axis not in pair]
    x = x.transpose([*rest, *pair])
    *outer, side, _ = x.lengths
    indices = positions(x, x.ndim - 1, x.ndim) * (side + 1)
    diagonal = GatherOperator(-1)(x.reshape([*outer, side * side]), indices)
    return _diagonal(Term(diagonal, [*(labels[axis] for axis in rest), twice]))


def _cheapest_pair(terms: list[Term]) -> tuple[int, int]:
    """The two terms to contract next, by the greedy rule: those that take the fewest multiply-adds.

    So a chain of matrices that ends in a vector is multiplied from that end. Terms that share no
    label come last, since their outer product only puts the work off.
    """

    def work(pair: tuple[int, int]) -> Dim:
        axes = (zip(terms[i].labels, terms[i].x.spec.dims, strict=True) for i in pair)
        return product({label: n for label, n in itertools.chain(*axes) if n != 1}.values())

    pairs = list(itertools.combinations(range(len(terms)), 2))
    pairs = [(i, j) for i, j in pairs if {*terms[i].labels} & {*terms[j].labels}] or pairs
    best, *others = sorted(pairs, key=lambda pair: nominal(work(pair)))
    for pair in others:
        if is_less(_WORTH_A_PLAN * work(pair), work(best)):
            best = pair
    return best


def _contract(a: Term, b: Term, kept: set[str]) -> Term:
    a, b = a.summed(kept | set(b.labels)), b.summed(kept | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    a, b = a.stretched(b, inner), b.stretched(a, inner)

    def matrices(term: Term, *sides: list[str]) -> Symbol:
        lengths = [math.prod(term.lengths(side)) for side in sides]
        x = term.ordered([*batch, *sides[0], *sides[1]])
        return x.reshape([*term.lengths(batch), *lengths])

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    y = left @ right if inner else left * right
    y = y.reshape([*y.lengths[:-2], *a.lengths(rows), *b.lengths(columns)])
    return Term(y, [*batch, *rows, *columns])
