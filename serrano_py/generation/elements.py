"""The term of a primitive node's result, from the terms of its inputs.

A tensor's term is its element at `indices(dims)`. An operator that only moves elements substitutes
other indices, so the term does not depend on how an exporter spelt a reshape or a transposition.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serrano_py.core import settings
from serrano_py.core.dtypes import Array, DType
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim, Dims, of_atom
from serrano_py.core.specs import TensorSpec
from serrano_py.generation import terms
from serrano_py.generation.indices import NEW, PAST, binding, index, indices, reshaped
from serrano_py.generation.reductions import reduced, running_sum
from serrano_py.generation.terms import Term, closed, combined, size, test, where
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.values import is_determined
from serrano_py.operators import ranking, reductions, views
from serrano_py.operators.creation import SizesOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator
from serrano_py.operators.integer_products import ByteMatMulOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.quantization import AllowInt8ActivationsOperator
from serrano_py.operators.requirements import AssertOperator
from serrano_py.scalar.expression import ROW_REDUCTIONS, Scalar, ordered

_KINDS: dict[type, str] = {
    reductions.ReduceSumOperator: "add",
    reductions.ReduceMaxOperator: "maximum",
    reductions.ReduceMinOperator: "minimum",
}
#: The number of the index that a node sums over, or looks up by.
_INNER = -1

_unknowns = itertools.count()


class Elements(NamedTuple):
    """A tensor, as a term for all its elements."""

    term: Term
    dims: Dims

    def at(self, coordinates: Sequence[Dim]) -> Term:
        """The element at `coordinates`, of which the last axes count.

        An axis of length 1 is broadcast.
        """
        own = coordinates[len(coordinates) - len(self.dims) :]
        return terms.substituted(self.term, binding(indices(self.dims), own))


def of_array(array: Array) -> Term:
    if array.size and (array == array.flat[0]).all():
        return terms.constant(array.flat[0])
    content = hashlib.blake2b(np.ascontiguousarray(array).view(np.uint8).data).digest()
    coordinates = [coordinate for coordinate in indices(array.shape) if coordinate != 0]
    lengths = [length for length in array.shape if length != 1]
    return terms.opaque((content, lengths, array.dtype.name), coordinates, array.dtype)


def of_triangle(array: Array) -> Term | None:
    """For a stored causal mask: a matrix that has one value above its diagonal."""
    *_, row, column = indices(array.shape)
    matrix = array.reshape(array.shape[-2:])
    is_lower = np.tri(len(matrix), dtype=bool)
    if (np.where(is_lower, matrix[0, -1], matrix) != matrix[0, -1]).any():
        return None
    below = of_array(np.where(is_lower, matrix, matrix[0, 0]).reshape(array.shape))
    return where(test(row - column), below, terms.constant(matrix[0, -1]))


def unknowable(dims: Dims, dtype: DType) -> Term:
    """A term that equals no other: it may differ in every run, and may depend on any token."""
    lengths = [of_atom(PAST), of_atom(NEW)]
    return terms.opaque(next(_unknowns), [*indices(dims), *lengths], dtype, [sum(lengths)])


def of_node(op: Operator, inputs: Sequence[Elements], specs: Sequence[TensorSpec]) -> list[Term]:
    is_builtin = is_determined(op) and not isinstance(op, ControlFlow)
    if is_builtin and not settings.fed_names(op):
        if isinstance(op, FormulaOperator):
            return _formula(op.roots, inputs, specs[0].dims)
        if term := _moved(op, inputs, specs[0]) or _summed(op, inputs, specs[0]):
            return [term]
    if not is_builtin or settings.holds_sizes(op):
        return [unknowable(spec.dims, spec.dtype) for spec in specs]
    return [_uninterpreted(op, inputs, spec, number) for number, spec in enumerate(specs)]


def _formula(roots: Sequence[Scalar], inputs: Sequence[Elements], dims: Dims) -> list[Term]:
    coordinates, found = indices(dims), dict[Scalar, Term]()
    for part in ordered(roots):
        args = [found[arg] for arg in part.args]
        match part.primitive:
            case "argument":
                found[part] = inputs[part.detail].at(coordinates)
            case "constant":
                found[part] = terms.constant(part.detail)
            case "position":
                found[part] = size(coordinates[-1])
            case "guided":
                found[part] = args[0]
            case name if name in ROW_REDUCTIONS:
                found[part] = reduced(name, args[0], coordinates[-1], dims[-1], part.dtype)
            case name:
                found[part] = combined(name, args, part.dtype)
    return [found[root] for root in roots]


def _moved(op: Operator, inputs: Sequence[Elements], spec: TensorSpec) -> Term | None:
    coordinates = indices(spec.dims)
    match op:
        case SizesOperator() if len(set(op.values)) == 1:
            return size(op.values[0])
        case SizesOperator():
            parts = [Elements(size(value), (1,)) for value in op.values]
            flat = Elements(joined(parts, 0, indices((len(parts),))), (len(parts),))
            return flat.at(reshaped(spec.dims, flat.dims))
        case views.Reshaping():
            return inputs[0].at(reshaped(spec.dims, inputs[0].dims))
        case views.BroadcastOperator() | AllowInt8ActivationsOperator():
            return inputs[0].at(coordinates)
        # A run that fails a check has no results, so every check can be taken to pass.
        case CheckedClassOperator():
            return inputs[0].at(coordinates)
        case AssertOperator():
            return terms.constant(True)
        case views.TransposeOperator():
            return inputs[0].at([coordinates[axis] for axis in np.argsort(op.order(spec.ndim))])
        case views.SliceOperator():
            for cut in op.cuts(inputs[0].dims):
                coordinates[cut.axis] = cut.start + cut.step * coordinates[cut.axis]
            return inputs[0].at(coordinates)
        case ConcatOperator():
            return joined(inputs, op.axis % spec.ndim, coordinates)
        case GatherOperator():
            return _gathered(inputs[0], inputs[1], op.axis % len(inputs[0].dims), coordinates)
    return None


def joined(parts: Sequence[Elements], axis: int, coordinates: list[Dim]) -> Term:
    """The term of a concatenation of `parts`.

    If neighbouring parts are the same function of the position, as cached keys and new ones should
    be, they collapse into that one function. Otherwise a test on the position chooses between them.
    """
    parts = [part for part in parts if part.dims[axis] != 0] or parts[:1]
    coordinate, start = coordinates[axis], 0 * coordinates[axis]
    whole: Term | None = None
    for part in parts:
        term = part.at([*coordinates[:axis], coordinate - start, *coordinates[axis + 1 :]])
        if whole is None:
            whole = term
        # A part of one row has no index along the axis, so compare it with `whole` at that row.
        elif (
            part.dims[axis] != 1
            or terms.substituted(whole, binding([coordinate], [start])) is not term
        ):
            whole = where(test(start - 1 - coordinate), whole, term)
        start += part.dims[axis]
    assert whole is not None
    return whole


def _gathered(table: Elements, choices: Elements, axis: int, coordinates: list[Dim]) -> Term:
    end, length = axis + len(choices.dims), table.dims[axis]
    choice = combined(
        "checked_index", (choices.at(coordinates[:end]), size(length)), np.dtype("int64")
    )
    row = choice.detail if choice.primitive == "size" else index(_INNER, length)
    term = table.at([*coordinates[:axis], row, *coordinates[end:]])
    if choice.primitive == "size" or term.is_number:
        return term
    return closed("gather", (term, choice), term.dtype, [row])


def _summed(op: Operator, inputs: Sequence[Elements], spec: TensorSpec) -> Term | None:
    coordinates = indices(spec.dims)
    match op:
        case MatMulOperator() | ByteMatMulOperator():
            a, b = inputs
            inner = index(_INNER, a.dims[-1])
            factors = (
                a.at([*coordinates[:-1], inner]),
                b.at([*coordinates[:-2], inner, coordinates[-1]]),
            )
            product = combined("multiply", factors, spec.dtype)
            return reduced("add", product, inner, a.dims[-1], spec.dtype)
        case reductions.Reduction() if op.keepdims:
            (x,), kind = inputs, _KINDS.get(type(op), type(op).__name__)
            return functools.reduce(
                lambda term, axis: reduced(
                    kind, term, index(axis, x.dims[axis]), x.dims[axis], spec.dtype
                ),
                reversed(op.reduced(spec.ndim)),
                x.term,
            )
        case reductions.CumSumOperator() if not (op.reverse or op.exclusive):
            count = coordinates[op.axis] + 1
            coordinates[op.axis] = inner = index(_INNER, count)
            return running_sum(inputs[0].at(coordinates), inner, count, spec.dtype)
    return None


def _uninterpreted(op: Operator, inputs: Sequence[Elements], spec: TensorSpec, number: int) -> Term:
    """Output `number` of an operator that is not understood, as an uninterpreted function.

    It depends on the whole of each input, except that a ranking depends only on one line.
    """
    name, coordinates = (settings.signature_of(op), number), indices(spec.dims)
    if isinstance(op, ranking.ArgExtreme | ranking.TopKOperator):
        (x,) = inputs
        axis = op.axis % len(x.dims)
        rank = coordinates.pop(axis) if spec.ndim == len(x.dims) else 0
        inner = index(_INNER, x.dims[axis])
        line = x.at([*coordinates[:axis], inner, *coordinates[axis:]])
        return closed(name, (line, size(x.dims[axis]), size(rank)), spec.dtype, [inner])
    wholes = [
        closed("whole", (x.term, *map(size, x.dims)), spec.dtype, indices(x.dims)) for x in inputs
    ]
    return closed(name, (*wholes, *map(size, coordinates)), spec.dtype)
