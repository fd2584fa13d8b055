"""Reductions over one run of neighbouring axes, with a team of threads for each total."""

from __future__ import annotations

from serrano_py.backends.cuda.elements import CudaAccumulator
from serrano_py.backends.cuda.kernels import CudaEmitter, c_type, team_for
from serrano_py.backends.totals import passes
from serrano_py.core import sizes
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.plan.steps import View

#: With this many totals side by side, one thread for each gives coalesced loads.
_SIDE_BY_SIDE = 8


def lower(op: Reduction, inputs: list[View], outputs: list[View], step: CudaEmitter) -> None:
    for each in passes(op, step.dense(inputs[0]), outputs[0], step.allocate):
        total, size = (
            CudaAccumulator.of(each.kind, each.x.dtype),
            each.outer * each.chunks * each.inner,
        )
        team = sizes.apply(_team, team_for(each.chunk), each.inner, nonnegative=True)
        team = 1 if is_ordered(op, each.x.dtype) else team
        body = f"""
            const i64 element = thread_number() / team, lane = threadIdx.x & (team - 1);
            if (element < size) {{
                i64 rest = element;
                const i64 column = peel(rest, inner), start = peel(rest, chunks) * chunk;
                const i64 count = minimum(chunk, length - start);
                x += (rest * length + start) * inner + column;
                #pragma unroll 4
                for (i64 i = lane; i < count; i += team) {total.take("total", "x[i * inner]")}
            }}
            total = team_total<{total.combiner}>(total, team){" / divisor" * (each.kind == "mean")};
            if (element < size && lane == 0) y[element] = {c_type(each.y.dtype)}(total);
        """
        step.launch(
            "reduce", body, size * team, step.cost(each.x.size * each.x.dtype.itemsize),
            x=each.x, y=each.y, size=size, length=each.length, inner=each.inner, chunk=each.chunk,
            chunks=each.chunks, divisor=each.divisor, team=team, total=total.start,
        )  # fmt: skip


def _team(for_row: int, inner: int) -> int:
    return for_row if inner < _SIDE_BY_SIDE else 1
