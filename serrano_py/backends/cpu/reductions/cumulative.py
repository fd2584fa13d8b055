"""Running sums, products and extremes.

Each line is combined strictly in order, and floats in float64. A tree of partial totals would let
threads share one line, but then sums of positive terms could fall, and adding 0 could change one.
"""

from __future__ import annotations

from serrano_py.backends.cpu.elementwise.elements import combiner
from serrano_py.backends.cpu.reductions.lines import around, columns, polled
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.backends.totals import neutral, total_type
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.sizes import ceil_divide, smaller
from serrano_py.operators.reductions import Cumulative
from serrano_py.plan.steps import View

_COLUMNS = 256  # in a strip, which is as many columns as keep their totals on the stack
_FEWEST_COLUMNS = 5  # that are worth a vector
#: A single column waits for each of its additions, so another is taken in between.
_INTERLEAVED = 2


def lower(op: Cumulative, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    x, (y,) = step.dense(inputs[0]), outputs
    outer, length, inner = around(x.dims, op.axis)
    single = isinstance(inner, int) and inner < _FEWEST_COLUMNS
    across = inner if single else ceil_divide(inner, _COLUMNS)
    strips = outer * across * smaller(length, 1)
    cycles = length * (4 + smaller(inner, _COLUMNS) // 2)
    units = Units.of(ceil_divide(strips, _INTERLEAVED if single else 1), cycles)
    step.launch_over(
        units, accumulate, kind=op._kind, exclusive=op.exclusive, single=single, x=x, y=y,
        length=length, inner=inner, across=across, strips=strips,
        start=(length - 1) * inner if op.reverse else 0, step=-inner if op.reverse else inner,
    )  # fmt: skip


def accumulate(
    k: Kernel, tile: Value, /, kind: str, exclusive: bool, single: bool, x: Pointer, y: Pointer,
    length: Value, inner: Value, across: Value, strips: Value, units: Units, start: Value,
    step: Value,
) -> None:  # fmt: skip
    """Goes down strips of columns, from `start` on, in rows that are `step` apart."""
    wide = total_type(kind, y.dtype)
    lanes, width, together = (1, 1, _INTERLEAVED) if single else (k.target.lanes(wide), _COLUMNS, 1)
    nothing = k.constant(neutral(kind, y.dtype), y.dtype, lanes)
    # Adding to -0.0 leaves any float as it is, where 0.0 would take the sign off a zero.
    initial = -nothing.to(wide) if kind == "sum" else nothing.to(wide)

    for unit in units.in_tile(k, tile):
        under_way = []
        for index in range(together):
            strip = k.minimum(unit * together + index, strips - 1)  # an odd one is done twice
            left = strip % across * width
            first = strip // across * length * inner + start + left
            totals, count = k.array(width, wide), k.minimum(width, inner - left)
            for column, mask in columns(k, count, lanes):
                (totals + column).store(initial)
                if exclusive:
                    (y + (first + column)).store(nothing, mask)
            under_way.append((x + first, y + (first + step * int(exclusive)), totals, count))
        for row in polled(k, length - int(exclusive)):
            for source, target, totals, count in under_way:
                for column, mask in columns(k, count, lanes):
                    term = (source + (row * step + column)).load(lanes, mask).to(wide)
                    total = combiner(kind, wide)((totals + column).load(lanes), term)
                    (totals + column).store(total)
                    (target + (row * step + column)).store(total.to(y.dtype), mask)
