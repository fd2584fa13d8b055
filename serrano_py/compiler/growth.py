"""A KV cache in place: `Concat(past, new)` becomes an append to the memory of `past`."""

from __future__ import annotations

from serrano_py.compiler.trace import Trace
from serrano_py.core.layout import Layout
from serrano_py.core.settings import axis_in
from serrano_py.core.sizes import Dim
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.joining import ConcatOperator
from serrano_py.plan.segment import Segment
from serrano_py.plan.steps import Growth, Home, View

_PATH = "growth in place"


def growths_of(segment: Segment, trace: Trace) -> list[Growth]:
    """The carried inputs whose next values are themselves with more at the end of one axis."""
    growths, lengths = [], dict[Dim, Dim]()
    for x, y in trace.options.carried.items():
        past, present = trace.feeds.get(x), trace.values.get(y)
        if past is None or present is None or (made := present.operation) is None:
            continue
        if not isinstance(made.operator, ConcatOperator):
            continue
        sources = [each for each in segment.outputs if trace.values.get(each) is present]
        axis = axis_in(made.operator.axis, past.ndim)
        if made.inputs[0] is not past:
            trace.missed(_PATH, "it does not begin with the carried input as that is", made)
        elif sources != [y] or not trace.may_redo(made) or made in trace.as_written:
            trace.missed(_PATH, "it is also another output, or is watched", made)
        elif not isinstance(x.spec.dims[axis], int):  # or the state will refuse a longer value
            length = lengths.setdefault(present.spec.dims[axis], present.spec.dims[axis])
            growths.append(Growth(x, y, axis, length, _view(past, axis), _view(present, axis)))
    return growths


def _view(x: Symbol, axis: int) -> View:
    """The axis that grows is the outermost in memory, so no stride depends on the room to spare."""
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    return View.whole(Home.FEED, x.spec.dims, x.dtype).laid_out(
        Layout.stored_in(order, x.spec.dims)
    )
