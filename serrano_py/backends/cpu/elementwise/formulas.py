"""The kernel for any formula: elementwise chains, softmax, layer norm and every epilogue.

It works row by row. What is the same all along a row is computed once for it. Each reduction over
the row takes a pass, and a last pass stores the results; a costly value that two passes need
waits in scratch memory between them.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.backends.rows import Block, RowOperand, Stride, Template, spread
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE, FLOAT64
from serrano_py.core.sizes import Dim, Dims
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar

_ROW_ELEMENTS = 16  # starting a row costs about as much as this many of its elements
_INTERLEAVED = 2
_POLL_ELEMENTS = 1 << 16


class BoundFormula(NamedTuple):
    """A formula, ready to be called on some of the rows of its operands."""

    call: Call
    height: Dim
    length: Dim
    scratch: Dim
    #: The cycles that eight elements take.
    cost: int
    needs_whole_rows: bool


def bind(
    roots: Sequence[Scalar],
    dims: Dims,
    inputs: Sequence[View | Block],
    outputs: Sequence[View | Block],
) -> BoundFormula:
    """`roots` over operands that broadcast to `dims`."""
    formula, outer, length, read, written, constants = spread(roots, dims, inputs, outputs)
    call = Call(
        rows, formula=formula, outer=outer, inputs=read, outputs=written, constants=constants
    )
    scratch = sum(part.dtype.itemsize for part in formula.kept) * (length + CACHE_LINE)
    cost = formula.instructions // 2 + 2 * (len(inputs) + len(outputs))
    return BoundFormula(call, sizes.product(outer), length, scratch, cost, bool(formula.reductions))


def lower(op: FormulaOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    assert op.shape is not None
    bound = bind(op.roots, op.shape, inputs, outputs)
    count, length = bound.height, bound.length
    share = 8 * tiling.split(tiling.STREAM, length, bound.cost, multiple=128)  # elements
    across = 1 if bound.needs_whole_rows else sizes.ceil_divide(length, share)
    if any(y.dims != op.shape for y in outputs):
        across = sizes.larger(across, 1)  # one number for each row is due even if rows are empty
    height = sizes.ceil_divide(share, length + _ROW_ELEMENTS)
    step.launch(
        Call(tiles, count=count, length=length, height=height, across=across, rows=bound.call),
        tiles=sizes.ceil_divide(count, height) * across,
        scratch=bound.scratch,
        cost=count * (length + _ROW_ELEMENTS) * bound.cost // 8,
    )


def tiles(
    k: Kernel, tile: Value, /, count: Value, length: Value, height: Value, across: Value,
    rows: Routine,
) -> None:  # fmt: skip
    """A formula on its own, in tiles of `height` rows. A row is cut `across` into equal parts."""
    width = ((length + across - 1) // across + CACHE_LINE - 1) & -CACHE_LINE
    first, start = tile // across * height, tile % across * width
    part = Region(first, k.minimum(height, count - first), start, k.minimum(width, length - start))
    rows(part, Strided(0, 0), k.scratch())


def rows(
    k: Kernel, part: Region, block: Strided, scratch: Value, /, formula: Template,
    outer: tuple[Value, ...], inputs: tuple[RowOperand | Block, ...],
    outputs: tuple[RowOperand | Block, ...], constants: tuple[Value, ...],
) -> None:  # fmt: skip
    """The formula on a `part` of its rows. An operand that is a `Block` is at `block`."""
    first, count, start, length = part
    widest = max(part.dtype.itemsize for part in formula.parts)
    # Two vectors at a time, where a polynomial or a total would leave the processor waiting.
    interleaved = _INTERLEAVED if formula.is_serial else 1
    lanes = interleaved * k.target.vector_bytes // max(widest, 4)
    fixed = {p: constants[p.detail].splat(lanes) for p in formula.parts if p.primitive == "hoisted"}

    def locate(operand: RowOperand | Block, position: list[Value], done: Value) -> RowOperand:
        if isinstance(operand, Block):
            data = block.start.pointer(operand.dtype) + done * block.pitch
            return RowOperand(data, (block.pitch,), Stride.ONE)
        step = operand.step.value if isinstance(operand.step, Stride) else operand.step
        return operand._replace(
            data=operand.data + (k.offset(position, operand.strides) + start * step)
        )

    done = k.variable(0)
    with k.forever() as loop:
        # Dividing is slow, so a row's coordinates are found once for each evenly spaced run.
        loop.leave_if(done.value >= count)
        position = k.unravel(first + done.value, outer)
        run = k.minimum(count - done.value, outer[-1] - position[-1])
        located = [locate(operand, position, done.value) for operand in (*inputs, *outputs)]
        for index in k.range(0, run):
            here = [each._replace(data=each.data + index * each.strides[-1]) for each in located]
            row = _Row(k, formula, here[: len(inputs)], start, length, lanes, scratch, fixed)
            row.write(here[len(inputs) :])
        done.value = done.value + run


class _Row:
    """Writes the passes over one row."""

    def __init__(
        self, k: Kernel, formula: Template, inputs: list[RowOperand], start: Value, length: Value,
        lanes: int, scratch: Value, fixed: dict[Scalar, Value],
    ) -> None:  # fmt: skip
        self.k, self.formula, self.inputs = k, formula, inputs
        self.start, self.length, self.lanes = start, length, lanes
        #: The values that are the same all along the row, in every lane.
        self.uniform = dict(fixed)
        self.spilled: set[Scalar] = set()
        self.spills: dict[Scalar, Pointer] = {}
        for part in formula.kept:
            self.spills[part] = scratch.pointer(part.dtype)
            scratch = scratch + (length + CACHE_LINE - 1 & -CACHE_LINE) * part.dtype.itemsize

    def write(self, outputs: list[RowOperand]) -> None:
        for reduction in self.formula.reductions:
            self._reduce(reduction)
        results = list(zip(self.formula.roots, outputs, strict=True))
        along = [(root, output) for root, output in results if output.step is not Stride.NONE]
        for root, output in results:
            if output.step is Stride.NONE and root not in self.formula.varying:
                self._prepare([root])
                output.data.store(self.uniform[root].lane(0))
            elif output.step is Stride.NONE:  # the row has one element
                along.append((root, output._replace(step=Stride.ONE)))
        for values, index, mask in self._pass([root for root, _ in along]):
            for root, output in along:
                target, step = _element(output, index)
                target.store(values[root], mask, step)

    def _reduce(self, reduction: Scalar) -> None:
        kind, (x,) = reduction.primitive.removeprefix("row_"), reduction.args
        total = elements.Total(self.k, kind, x.dtype, self.lanes)
        for values, _, mask in self._pass([x]):
            total.take(values[x], mask)
        result = total.overall / self.length.to(FLOAT64) if kind == "mean" else total.overall
        self.uniform[reduction] = result.to(reduction.dtype).splat(self.lanes)

    def _pass(
        self, roots: list[Scalar]
    ) -> Iterator[tuple[Mapping[Scalar, Value], Value, Value | None]]:
        """A loop along the row, whose body gets the values of `roots`, the index and the mask."""
        k, parts = self.k, self._prepare(roots)
        for index, mask in k.vectors(self.length, self.lanes):
            if mask is None and self.formula.reductions:  # only such rows can be of any length
                with k.when((index & (_POLL_ELEMENTS - 1)) == _POLL_ELEMENTS - self.lanes):
                    k.leave_if_stopped()
            values: MutableMapping[Scalar, Value] = ChainMap({}, self.uniform)
            for part in parts:
                values[part] = self._varying(part, values, index, mask)
            yield values, index, mask
        self.spilled.update(part for part in parts if part in self.spills)

    def _prepare(self, roots: list[Scalar]) -> list[Scalar]:
        """Compute what `roots` need that is uniform. Returns the rest of what they need."""
        needed = set(roots)
        for part in reversed(self.formula.parts):
            if part in needed and part not in self.uniform and part not in self.spilled:
                needed.update(part.args)
        parts = [p for p in self.formula.parts if p in needed and p not in self.uniform]
        uniform = [part for part in parts if part not in self.formula.varying]
        self.uniform = elements.evaluate(self.k, uniform, self._broadcast, self.lanes, self.uniform)
        return [part for part in parts if part in self.formula.varying]

    def _broadcast(self, argument: Scalar) -> Any:
        return self.inputs[argument.detail].data.load().splat(self.lanes)

    def _varying(
        self, part: Scalar, values: MutableMapping[Scalar, Value], index: Value, mask: Value | None
    ) -> Value:
        if part in self.spilled:
            return (self.spills[part] + index).load(self.lanes)
        if part.primitive == "position":
            return self.k.iota(self.lanes) + (self.start + index)
        if part.primitive == "argument":
            source, step = _element(self.inputs[part.detail], index)
            return source.load(self.lanes, mask, step)
        value = elements.compute(self.k, part, [values[arg] for arg in part.args], mask)
        if part in self.spills:
            (self.spills[part] + index).store(value)
        return value


def _element(row: RowOperand, index: Value) -> tuple[Pointer, Value | None]:
    if row.step is Stride.ONE:
        return row.data + index, None
    return row.data + index * row.step, row.step
