"""From the operators that one formula computes to its nest of loops."""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.backends.cpu.elementwise.nests import Nest
from serrano_py.backends.cpu.reductions import totals
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.backends.rows import size
from serrano_py.compiler.fused import FusedFormulaOperator, lookup
from serrano_py.compiler.rewrites.matching import reads_rows
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import Dims
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar, argument, node, rewrite, substitute
from serrano_py.scalar.primitives import checked_index


def lower_formula(
    op: FormulaOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    assert op.shape is not None
    has_rows = bool(op.shape) and (reads_rows(op) or any(y.dims != op.shape for y in outputs))
    axes = (len(op.shape) - 1,) if has_rows else ()
    totals.launch(Nest(op.roots, op.shape, inputs, outputs, axes), step)


def lower_fused(
    op: FusedFormulaOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    totals.launch(_with_loads(Nest(op.roots, op.shape, inputs, outputs, op.axes)), step)


def lower_gather(
    op: GatherOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    data, indices = (argument(number, x.dtype) for number, x in enumerate(inputs))
    root = lookup(data, indices, op.axis % len(inputs[0].dims))
    totals.launch(_with_loads(Nest([root], outputs[0].dims, inputs, outputs)), step)


def lower_product(
    epilogue: Sequence[Scalar], inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    """The `epilogue` of a matrix product, as a multiplication and a sum over a new last axis."""
    a, b, *others = inputs
    rank = len(b.dims)
    columns = b.laid_out(b.layout.permute([*range(rank - 2), rank - 1, rank - 2]))
    factors = [_with_ones(a, -1), _with_ones(columns, -2)]
    lower_sum(epilogue, factors, others, outputs, step)


def lower_sum(
    epilogue: Sequence[Scalar], factors: list[View], others: list[View], outputs: list[View],
    step: Emitter,
) -> None:  # fmt: skip
    """The `epilogue` of the product of `factors`, summed over an axis that they have more."""
    views = [factors[0], *(_with_ones(x, len(x.dims)) for x in others), *factors[1:]]
    term = first = argument(0, factors[0].dtype)
    for number in range(1 + len(others), len(views)):
        term = term * argument(number, first.dtype)
    roots = substitute(epilogue, {first: node("row_sum", (term,), first.dtype)})
    dims = (*outputs[0].dims, factors[0].dims[-1])
    outputs = [_with_ones(y, len(y.dims)) for y in outputs]
    totals.launch(Nest(roots, dims, views, outputs, (len(dims) - 1,)).pruned(), step)


def _with_loads(nest: Nest) -> Nest:
    """`nest` with each lookup as a load, at an offset from an operand that broadcasts as usual.

    That operand is the table's first slice, with the axes of the index in place of its own.
    """
    inputs = list(nest.inputs)

    def operand(view: View) -> Scalar:
        inputs.append(view)
        return argument(len(inputs) - 1, view.dtype)

    def as_load(part: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
        if part.primitive != "lookup":
            return None
        table, index, axis = inputs[args[0].detail], args[1], part.detail
        dims, strides, offset = table.layout
        if inner := len(dims) - axis - 1:  # then the index is stored: see `lookup`
            indices = inputs[index.detail]
            index = operand(_with_ones(indices, len(indices.dims), inner))
        first = Layout(_without(dims, axis), _without(strides, axis), offset)
        slices = _with_ones(table.laid_out(first), axis, len(nest.dims) - len(first.dims))
        index = checked_index(index, size(dims[axis]))
        distance = index if strides[axis] == 1 else index * size(strides[axis])
        return node("load", (operand(slices), distance), part.dtype)

    return nest._replace(roots=rewrite(nest.roots, as_load), inputs=inputs).pruned()


def _without(dims: Dims, axis: int) -> Dims:
    return dims[:axis] + dims[axis + 1 :]


def _with_ones(view: View, axis: int, count: int = 1) -> View:
    """`view` with so many axes of length 1 before `axis`."""
    dims, strides, offset = view.layout
    dims = (*dims[:axis], *[1] * count, *dims[axis:])
    return view.laid_out(Layout(dims, (*strides[:axis], *[0] * count, *strides[axis:]), offset))
