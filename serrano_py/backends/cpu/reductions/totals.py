"""Launching a formula that may reduce: in one kernel if its rows suit that, and else in stages.

One kernel takes each row whole, and so finds it in the cache for all its passes. But no two threads
can share a row. So a long one is cut into chunks of a fixed length instead. A first launch reduces
each chunk, and a second reduces those partial totals. Threads can share the work, and the result
does not depend on how many there are. What needs the totals, as the second half of a variance
does, is then a formula with fewer reductions, and comes the same way.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.backends.cpu.elementwise import nests
from serrano_py.backends.cpu.elementwise.elements import Total
from serrano_py.backends.cpu.elementwise.nests import Nest
from serrano_py.backends.cpu.reductions.lines import polled
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.backends.rows import size, with_reciprocals
from serrano_py.backends.totals import COLUMN_CHUNK, ROW_CHUNK, total_type
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import row_reduction
from serrano_py.core.layout import SHORT, Layout
from serrano_py.core.sizes import Dim, Dims, ceil_divide, product
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import (
    ROW_REDUCTIONS,
    Scalar,
    argument,
    cast,
    node,
    ordered,
    substitute,
)

_ROWS_AT_ONCE = 4  # as many multiplications as a core can have under way


def lower(op: Reduction, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """A reduction of a stored value."""
    (x,), (y,) = inputs, outputs
    nest = Nest([row_reduction(op, argument(0, x.dtype))], x.dims, [x], [y], op.axes)
    if not is_ordered(op, x.dtype):
        launch(nest, step)
        return
    first, end = op.axes[0], op.axes[-1] + 1
    outer, length, inner = map(product, (x.dims[:first], x.dims[first:end], x.dims[end:]))
    x = step.dense(x)
    if inner == 1:
        units = Units.of(ceil_divide(outer, _ROWS_AT_ONCE), _ROWS_AT_ONCE * length)
        step.launch_over(units, multiply_rows, x=x, y=y, rows=outer, length=length)
    else:
        dims = outer, inner, length
        x, y = _with(x, dims, (length * inner, 1, inner)), _with(y, dims, (inner, 1, 0))
        nests.launch(Nest(nest.roots, dims, [x], [y], (2,), across_rows=True), step)


def launch(nest: Nest, step: Emitter) -> None:
    nest = nests.arranged(nest)
    chunk = COLUMN_CHUNK if nest.across_rows else ROW_CHUNK
    if not nest.reductions or _takes_rows_whole(nest, chunk):
        nests.launch(nest, step)
    else:
        # No one stage sees the whole of a softmax, which must round as it does in one kernel.
        _launch_in_stages(nest._replace(roots=with_reciprocals(nest.roots)), chunk, step)


def _takes_rows_whole(nest: Nest, chunk: int) -> bool:
    """Whether the rows are short; or dense, read more than once, and enough for all threads."""
    if len(nest.axes) > 1:
        return False
    rows, length = product(nest.dims[:-1]), nest.dims[-1]
    if isinstance(length, int) and length <= chunk:
        return True
    along = [root for root, y in zip(nest.roots, nest.outputs, strict=True) if _varies(y, nest)]
    is_reread = any(map(_reduces, [*along, *(each.args[0] for each in nest.reductions)]))
    return is_reread and not nest.across_rows and not (isinstance(rows, int) and rows <= SHORT)


def _launch_in_stages(nest: Nest, chunk: int, step: Emitter) -> None:
    """Launch the reductions that need no other, and then all that is left."""
    ready = [each for each in nest.reductions if not _reduces(each.args[0])]
    results = [*zip(nest.roots, nest.outputs, strict=True)]
    *outer, length = nest.dims
    dims, count = (ceil_divide(length, chunk), *outer), len(nest.inputs)

    # Each chunk's totals, and the outputs that wait for no total.
    parts = [*map(_partial, ready)]
    partials = [step.allocate(dims, part.dtype) for part in parts]
    early = [(root, y) for root, y in results if _varies(y, nest) and not _reduces(root)]
    outputs = [_with(y, (*dims, chunk), (*y.layout.strides, 0)) for y in partials]
    outputs += [_in_chunks(y, dims, chunk) for _, y in early]
    inputs = [_in_chunks(x, dims, chunk) for x in nest.inputs]
    roots = [*parts, *(root for root, _ in early)]
    first = Nest(roots, (*dims, chunk), inputs, outputs, (len(dims),), nest.across_rows)
    nests.launch(first.pruned(), step, chunked=length)

    # Each row's totals, and the outputs that have one number for it and wait for nothing more.
    stored = {each: argument(count + i, each.dtype) for i, each in enumerate(ready)}
    due, later = [], []
    for (root, y), left in zip(results, substitute(nest.roots, stored), strict=True):
        if not _varies(y, nest) and not _reduces(left):
            due.append((root, y))
        elif _reduces(root):
            later.append((left, y))
    per_row = tuple(1 if axis in nest.axes else n for axis, n in enumerate(nest.dims))
    totals = [step.allocate(per_row, each.dtype) for each in ready] if later else []
    due += zip(ready, totals, strict=False)
    terms = product(nest.dims[axis] for axis in nest.axes)
    finished = {each: _finished(each, count + i, terms) for i, each in enumerate(ready)}
    extra = len(nest.axes) - 1
    dims = (product(dims[: extra + 1]), *outer[extra:])
    inputs = [_for_each_row(x, nest, dims) for x in nest.inputs]
    inputs += [x.laid_out(Layout.dense(dims)) for x in partials]
    outputs = [_for_each_row(y, nest, dims) for _, y in due]
    roots = [*substitute([root for root, _ in due], finished)]
    second = Nest(roots, dims, inputs, outputs, (0,))
    nests.launch(nests.arranged(second.pruned()), step)

    if later:
        rest = Nest(
            [r for r, _ in later], nest.dims, [*nest.inputs, *totals], [y for _, y in later]
        )
        launch(rest._replace(axes=nest.axes if rest.reductions else ()).pruned(), step)


def _reduces(x: Scalar) -> bool:
    return any(part.primitive in ROW_REDUCTIONS for part in ordered([x]))


def _varies(y: View, nest: Nest) -> bool:
    """Whether this output has a number for each element of a row."""
    return any(y.layout.strides[axis] != 0 for axis in nest.axes)


def _partial(reduction: Scalar) -> Scalar:
    """A chunk's part in `reduction`, in the accumulator's type."""
    name = reduction.primitive.replace("mean", "sum")
    return node(name, reduction.args, total_type(name.removeprefix("row_"), reduction.dtype))


def _finished(reduction: Scalar, number: int, terms: Dim) -> Scalar:
    """`reduction` of so many `terms`, from its partial totals, which are the input `number`."""
    partial = _partial(reduction)
    total = node(partial.primitive, (argument(number, partial.dtype),), partial.dtype)
    if reduction.primitive == "row_mean":
        total = total / cast(size(terms), total.dtype)
    return cast(total, reduction.dtype)


def _with(view: View, dims: Dims, strides: Sequence[Dim]) -> View:
    return view.laid_out(Layout(dims, tuple(strides), view.layout.offset))


def _in_chunks(view: View, dims: Dims, chunk: int) -> View:
    strides = view.layout.strides
    return _with(view, (*dims, chunk), (chunk * strides[-1], *strides))


def _for_each_row(view: View, nest: Nest, dims: Dims) -> View:
    """An operand that has one number for each row, over the axes of the partial totals."""
    return _with(
        view, dims, (0, *view.layout.broadcast(nest.dims).strides[len(nest.axes) - 1 : -1])
    )


def multiply_rows(
    k: Kernel, tile: Value, /, x: Pointer, y: Pointer, rows: Value, length: Value, units: Units
) -> None:
    """x is (rows, length), and y gets the product of each row, whose factors are taken in order.

    Each multiplication waits for the one before it, so several rows are interleaved to fill that
    time. A last group that is short repeats its last row.
    """
    for unit in units.in_tile(k, tile):
        group = [k.minimum(unit * _ROWS_AT_ONCE + i, rows - 1) for i in range(_ROWS_AT_ONCE)]
        products = [(row, Total(k, "prod", x.dtype, 1)) for row in group]
        for index in polled(k, length):
            for row, total in products:
                total.take(x[row * length + index])
        for row, total in products:
            y[row] = total.by_lane.to(y.dtype)
