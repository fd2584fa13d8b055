"""Linear systems, determinants and Cholesky's factors of small matrices, one in each lane.

These are the textbook algorithms, on the vectors of `interleaving.py`. Lanes cannot branch apart,
so partial pivoting compares the pivot's row with each row below it, and exchanges the two in the
lanes where that one has the larger element. A matrix that has no result gets NaN.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from serrano_py.backends.cpu import interleaving, mathematics
from serrano_py.backends.cpu.gemm.operands import Stack, stacks
from serrano_py.backends.cpu.interleaving import Vectors
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.builder import Register
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import BOOL, FLOAT64
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.operators.linalg import determinants, systems
from serrano_py.operators.linalg.base import InterleavedOperator, MatrixOperator
from serrano_py.plan.steps import View


@dataclass(frozen=True)
class Matrix:
    """Dense rows of vectors. The matrices of all lanes have one shape."""

    elements: Vectors
    rows: Value
    columns: Value

    def __getitem__(self, index: tuple[Value, Value]) -> Value:
        return self.elements[index[0] * self.columns + index[1]]

    def __setitem__(self, index: tuple[Value, Value], value: Value | float) -> None:
        self.elements[index[0] * self.columns + index[1]] = value


def lower(op: InterleavedOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    batch = outputs[0].dims[: max(len(x.dims) for x in inputs) - 2]
    dims, operands = stacks(batch, *(_with_dense_matrices(x, step) for x in inputs))
    count, lanes = product(batch), step.target.lanes(FLOAT64)
    shapes = tuple(x.dims[-2:] for x in inputs)
    elements = sum(map(product, shapes))
    units = Units.of(ceil_divide(count, lanes), elements * (2 * shapes[0][0] + 12), overhead=100)
    call = Call(
        compute, units=units, count=count, batch=dims, operands=tuple(operands), shapes=shapes,
        outputs=tuple(outputs), algorithm=_algorithm(op.inner),
    )  # fmt: skip
    scratch = (elements + 2 * lanes) * lanes * FLOAT64.itemsize
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=scratch)


def _with_dense_matrices(x: View, step: Emitter) -> View:
    return x if Layout(x.dims[-2:], x.layout.strides[-2:]).is_dense else step.copy(x)


def compute(
    k: Kernel, tile: Value, /, units: Units, count: Value, batch: tuple[Value, ...],
    operands: tuple[Stack, ...], shapes: tuple[tuple[Value, Value], ...],
    outputs: tuple[Pointer, ...], algorithm: Callable[..., list[Matrix | Value]],
) -> None:  # fmt: skip
    """The `algorithm` works in place. Each of its results is a matrix, or one number for each."""
    for group in units.in_tile(k, tile):
        members, free, matrices = interleaving.members(k, group, count), Vectors.in_scratch(k), []
        for stack, (rows, columns) in zip(operands, shapes, strict=True):
            starts = [stack.matrix(k, k.unravel(member, batch)) for member in members]
            for index, column in interleaving.columns(k, starts, rows * columns):
                free[index] = column
            matrices.append(Matrix(free, rows, columns))
            free += rows * columns
        for y, result in zip(outputs, algorithm(k, *matrices), strict=True):
            if isinstance(result, Matrix):
                size = result.rows * result.columns
                interleaving.store(k, result.elements, [y + m * size for m in members], size)
            else:
                mask = k.first_lanes(k.minimum(count - members[0], free.lanes), free.lanes)
                (y + members[0]).store(result.to(y.dtype), mask)


def _algorithm(op: MatrixOperator) -> Callable[..., list[Any]]:
    match op:
        case systems.SubstitutionOperator():
            return substitute_forwards if op.lower else substitute_backwards
        case systems.SolveOperator():
            return solve
        case systems.CholeskyOperator():
            return cholesky
        case determinants.LogDetOperator():
            return log_det
    assert isinstance(op, determinants.DetOperator)
    return det


def _uniform(k: Kernel, number: float | bool) -> Register:
    dtype = BOOL if isinstance(number, bool) else FLOAT64
    return k.variable(k.constant(number, dtype, k.target.lanes(FLOAT64)))


def _eliminate(k: Kernel, a: Matrix, *right: Matrix) -> Value:
    """Gaussian elimination, which leaves U in the upper triangle. Gives the exchanges' sign."""
    sign = _uniform(k, 1.0)
    for step in k.range(0, a.rows - 1):
        parts = [(a, step), *((b, k.size(0)) for b in right)]
        for row in k.range(step + 1, a.rows):
            is_larger = abs(a[row, step]) > abs(a[step, step])
            sign.value = k.select(is_larger, -sign.value, sign.value)
            for matrix, first in parts:
                for column in k.range(first, matrix.columns):
                    upper, lower = matrix[step, column], matrix[row, column]
                    matrix[step, column] = k.select(is_larger, lower, upper)
                    matrix[row, column] = k.select(is_larger, upper, lower)
        pivot = k.select(a[step, step] == 0, 1, a[step, step])
        for row in k.range(step + 1, a.rows):
            multiple = a[row, step] / pivot
            for matrix, first in [(a, step + 1), *parts[1:]]:
                _subtract_row(k, matrix, row, multiple, step, first)
    return sign.value


def _subtract_row(
    k: Kernel, x: Matrix, row: Value, multiple: Value, other: Value, first: Value
) -> None:
    """From the column `first` on. Unfused, a multiple of the `other` row more often cancels."""
    for column in k.range(first, x.columns):
        x[row, column] = x[row, column] - multiple * x[other, column]


def _unless(k: Kernel, has_failed: Value, x: Matrix) -> Matrix:
    with k.when(has_failed.any()):
        for index in k.range(0, x.rows * x.columns):
            x.elements[index] = k.select(has_failed, math.nan, x.elements[index])
    return x


def _substitute(k: Kernel, a: Matrix, x: Matrix, lower: bool) -> Matrix:
    is_singular = _uniform(k, False)
    for done in k.range(0, a.rows):
        row = done if lower else a.rows - 1 - done
        for other in k.range(0, row) if lower else k.range(row + 1, a.rows):
            _subtract_row(k, x, row, a[row, other], other, k.size(0))
        pivot = a[row, row]
        is_singular.value = is_singular.value | (pivot == 0)
        for column in k.range(0, x.columns):
            x[row, column] = x[row, column] / pivot
    return _unless(k, is_singular.value, x)


def substitute_forwards(k: Kernel, a: Matrix, b: Matrix) -> list[Matrix]:
    return [_substitute(k, a, b, lower=True)]


def substitute_backwards(k: Kernel, a: Matrix, b: Matrix) -> list[Matrix]:
    return [_substitute(k, a, b, lower=False)]


def solve(k: Kernel, a: Matrix, b: Matrix) -> list[Matrix]:
    _eliminate(k, a, b)
    return substitute_backwards(k, a, b)


def det(k: Kernel, a: Matrix) -> list[Value]:
    """The product of the pivots; by way of their logarithms, if it leaves the range of floats."""
    sign = _eliminate(k, a)
    result, has_underflowed = k.variable(sign), _uniform(k, False)
    for index in k.range(0, a.rows):
        result.value = result.value * a[index, index]
        # A subnormal product has lost digits, which no later pivot brings back.
        has_underflowed.value = has_underflowed.value | (abs(result.value) < sys.float_info.min)
    has_left_range = has_underflowed.value | ~(abs(result.value) < math.inf)
    with k.when(has_left_range.any()):
        sign, logarithm = _sign_and_logarithm(k, a, sign)
        rescued = sign * mathematics.apply("exp", logarithm)
        result.value = k.select(has_left_range, rescued, result.value)
    return [result.value]


def log_det(k: Kernel, a: Matrix) -> list[Value]:
    return _sign_and_logarithm(k, a, _eliminate(k, a))


def _sign_and_logarithm(k: Kernel, u: Matrix, exchanges: Value) -> list[Value]:
    sign, logarithm = k.variable(exchanges), _uniform(k, 0.0)
    for index in k.range(0, u.rows):
        pivot = u[index, index]
        sign.value = sign.value * k.select(pivot > 0, 1, k.select(pivot < 0, -1, pivot))
        logarithm.value = logarithm.value + mathematics.apply("log", abs(pivot))
    return [sign.value + 0, logarithm.value]  # a singular matrix's sign is +0


def cholesky(k: Kernel, a: Matrix) -> list[Matrix]:
    """Row by row: an element is what the columns before it leave of A's, over its column's root."""
    has_failed = _uniform(k, False)

    def remainder(row: Value, column: Value) -> Value:
        rest = k.variable(a[row, column])
        for index in k.range(0, column):
            rest.value = rest.value - a[row, index] * a[column, index]
        return rest.value

    for row in k.range(0, a.rows):
        for column in k.range(0, row):
            a[row, column], a[column, row] = remainder(row, column) / a[column, column], 0.0
        square = remainder(row, row)
        has_failed.value = has_failed.value | ~(square > 0)
        a[row, row] = square.intrinsic("sqrt")
    return [_unless(k, has_failed.value, a)]
