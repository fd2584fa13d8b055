"""A KV cache in place: `Concat(past, new)` becomes an append to the memory of `past`."""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.compiler.rewrites.matching import before_narrowing, before_widening
from serrano_py.compiler.trace import Trace
from serrano_py.core.layout import Layout
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.joining import ConcatOperator
from serrano_py.plan.segment import Segment
from serrano_py.plan.steps import Growth, Home, View

_PATH = "growth in place"


def grow_in_place(segment: Segment, handed_on: Sequence[Symbol], trace: Trace) -> list[Growth]:
    """A `Growth` for each carried input whose next value is itself with more along one axis.

    Where the trace has `widen(concat(narrow(fed), new))`, the value is stored narrow. Those two
    casts are then dropped: the trace is changed to be fed and to give the narrow values.
    """
    growths = []
    kept = {*map(trace.values.get, (*segment.outputs, *handed_on)), *trace.roots}
    for x, y in trace.options.carried.items():
        fed, result = trace.feeds.get(x), trace.values.get(y)
        if fed is None or result is None:
            continue
        narrow = before_widening(result) if trace.options.rounding.precision == "int8" else None
        present = result if narrow is None else narrow
        if (made := present.operation) is None or not isinstance(made.operator, ConcatOperator):
            continue
        sources = [each for each in segment.outputs if trace.values.get(each) is result]
        past, axis = made.inputs[0], axis_in(made.operator.axis, fed.ndim)
        start = past if narrow is None else before_narrowing(past)
        if start is not fed:
            trace.missed(_PATH, "it does not begin with the carried input as that is", made)
        elif narrow is not None and (len(fed.readers) > 1 or fed in kept):
            trace.missed(_PATH, "the carried input is also needed in its own type", made)
        elif sources != [y] or not trace.provenance.may_redo(made) or made in trace.as_written:
            trace.missed(_PATH, "it is also another output, or is watched", made)
        elif not isinstance(x.spec.dims[axis], int):  # or the state will refuse a longer value
            past.operation, trace.feeds[x], trace.values[y] = None, past, present
            growths.append(Growth(x, y, axis, _view(past, axis), _view(present, axis)))
    return growths


def _view(x: Symbol, axis: int) -> View:
    """The axis that grows is the outermost in memory, so no stride depends on the room to spare."""
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    return View.whole(Home.FEED, x.spec.dims, x.dtype).laid_out(
        Layout.stored_in(order, x.spec.dims)
    )
