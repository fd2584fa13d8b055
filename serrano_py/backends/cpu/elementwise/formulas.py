"""The kernel for any formula: elementwise chains, reductions, softmax, gathers and every epilogue.

It takes a range of rows, and a range of the elements in each. `passes.py` writes what happens along
a row, and `nests.py` decides which axis the rows are, for a formula that is a step of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise.cursors import Cursor, is_staged
from serrano_py.backends.cpu.elementwise.passes import OneRow, RowsInLanes, Sweep
from serrano_py.backends.cpu.routines import Call, Kernel
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.backends.rows import Block, Fixed, RowOperand, Template, fixed, is_fixed, spread
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.sizes import Dim, Dims
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar

#: A vector has at most this many lanes, and a row that is no longer may get code for its length.
MOST_LANES, LONGEST_FIXED_ROW = 64, 16


class BoundFormula(NamedTuple):
    """A formula, ready to be called on some of the rows of its operands."""

    call: Call
    height: Dim
    length: Dim
    scratch: Dim
    #: The cycles that eight elements take.
    cost: int


class Vectors(NamedTuple):
    """How a kernel's vectors lie."""

    #: Whether each lane has a row of its own.
    across_rows: bool = False
    #: Fewer lanes serve an axis that is known to be short.
    most_lanes: Fixed = Fixed(MOST_LANES)
    #: The length of the rows, if the code is written for it.
    length: Fixed | None = None


def bind(
    roots: Sequence[Scalar],
    dims: Dims,
    inputs: Sequence[View | Block],
    outputs: Sequence[View | Block],
    across_rows: bool = False,
) -> BoundFormula:
    """`roots` over operands that broadcast to `dims`, the last of which is the length of a row."""
    formula, outer, length, read, written, constants = spread(roots, dims, inputs, outputs)
    operands, vectors = (*read, *written), Vectors(across_rows)
    width = outer[-1] if across_rows else length
    is_epilogue = any(isinstance(operand, Block) for operand in operands)
    if isinstance(width, int) and width <= LONGEST_FIXED_ROW and not is_epilogue:
        vectors = vectors._replace(most_lanes=Fixed(1 << max(width - 1, 1).bit_length()))
    if across_rows:
        operands = tuple(map(_with_fixed_pitch, operands))
        if isinstance(length, int) and 0 < length <= LONGEST_FIXED_ROW:
            vectors = vectors._replace(length=Fixed(length))
    call = Call(
        rows, formula=formula, vectors=vectors, outer=outer, operands=operands, constants=constants
    )
    spilled = sum(part.dtype.itemsize for part in formula.kept) * (MOST_LANES if across_rows else 1)
    cost = formula.instructions // 2 + 2 * len(operands)
    return BoundFormula(call, sizes.product(outer), length, spilled * (length + CACHE_LINE), cost)


def _with_fixed_pitch(operand: Any) -> Any:
    *strides, pitch = operand.strides
    return operand._replace(strides=(*strides, fixed(pitch, LONGEST_FIXED_ROW)))


def rows(
    k: Kernel, part: Region, block: Strided, scratch: Value, /, formula: Template, vectors: Vectors,
    outer: tuple[Value, ...], operands: tuple[RowOperand | Block, ...],
    constants: tuple[Value, ...],
) -> None:  # fmt: skip
    """The formula on a `part` of its rows. An operand that is a `Block` is at `block`."""
    start, length = (part.left, part.width) if vectors.length is None else (0, vectors.length)
    by_lane, lanes = _lanes(k, formula, vectors, operands)
    hoisted = {
        p: constants[p.detail].splat(lanes) for p in formula.parts if p.primitive == "hoisted"
    }
    sweep = Sweep(formula, start, length, lanes, by_lane, hoisted, scratch)

    def locate(operand: RowOperand | Block, position: list[Value], done: Value) -> RowOperand:
        if isinstance(operand, Block):
            data = block.start.pointer(operand.dtype) + done * block.pitch
            return RowOperand(data, (block.pitch,), Fixed(1))
        offset = k.offset(position, operand.strides) + start * operand.step
        return operand._replace(data=operand.data + offset)

    for position, done, count in _evenly_spaced(k, part, outer):
        located = [locate(operand, position, done) for operand in operands]
        if vectors.across_rows:
            for row, mask in k.vectors(count, lanes):
                cursors = [Cursor(x + row * s[-1], step, s[-1]) for x, s, step in located]
                RowsInLanes(k, sweep, cursors, mask).write()
        else:
            for row in k.range(0, count):
                cursors = [Cursor(x + row * s[-1], step, step) for x, s, step in located]
                OneRow(k, sweep, cursors).write()


def _lanes(
    k: Kernel, formula: Template, vectors: Vectors, operands: Sequence[Any]
) -> tuple[set[Scalar], int]:
    """The parts that differ from lane to lane, and how many lanes there are."""
    by_lane, is_serial = formula.varying, formula.is_serial
    steps = [Fixed(1) if isinstance(x, Block) else x.step for x in operands]
    if vectors.across_rows:
        pitches = [operand.strides[-1] for operand in operands]
        by_lane = formula.following(
            [n for n, pitch in enumerate(pitches) if not is_fixed(pitch, 0)]
        )
        is_serial &= not any(
            is_staged(*each, vectors.length) for each in zip(steps, pitches, strict=True)
        )
        steps = pitches
    # Strided elements may be moved one by one, which makes long code of a vector of bytes.
    is_dense = all(is_fixed(step, 0) or is_fixed(step, 1) for step in steps)
    widest = max(1 if is_dense else 4, *(x.dtype.itemsize for x in (*by_lane, *formula.roots)))
    # Two vectors at a time, where a polynomial or a total would leave the processor waiting.
    return by_lane, min((1 + is_serial) * k.target.vector_bytes // widest, int(vectors.most_lanes))


def _evenly_spaced(
    k: Kernel, part: Region, outer: tuple[Value, ...]
) -> Iterator[tuple[list[Value], Value, Value]]:
    """A loop over the runs of rows along the last `outer` axis.

    Its body gets the coordinates of a run's first row, the rows before it, and its own number of
    rows. Dividing is slow, so the coordinates are found once and then counted up like an odometer.
    """
    done = k.variable(0)
    with k.when(part.height > 0):
        position = [*map(k.variable, k.unravel(part.top, outer))]
        with k.forever() as loop:
            count = k.minimum(part.height - done.value, outer[-1] - position[-1].value)
            yield [each.value for each in position], done.value, count
            done.value = done.value + count
            loop.leave_if(done.value >= part.height)
            position[-1].value = 0
            for coordinate, length in zip(position[-2::-1], outer[-2::-1], strict=True):
                coordinate.value = coordinate.value + 1
                loop.repeat_if(coordinate.value < length)
                coordinate.value = 0
