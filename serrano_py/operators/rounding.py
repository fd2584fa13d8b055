"""Rounding the two sides of a product to 8 bits, with one scale for each row and no calibration.

A few channels of a transformer's activations are dozens of times larger than the rest, and a scale
that fits those would leave the others a bit or two. So each row is first *rotated*, by a randomized
Hadamard transform of each block of its elements, which spreads an outlier over the whole block.
The weight's columns are rotated alike. A rotation keeps dot products, so nothing has to be undone.
"""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np

from serrano_py.core.dtypes import FLOAT32, Array, as_dtype
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.quantization import UINT8

#: The largest magnitude that both signs have in 8 bits.
INT8_LIMIT = 127
#: What stands for 0 in a result of uint8.
UNSIGNED_ZERO = 128
#: No row counts as smaller than this, so that one of zeros has a scale to divide by.
SMALLEST_MAGNITUDE = 2.0**-100
_ELEMENTS_AT_ONCE = 1 << 17  # which stay in the cache through all the passes


def signs(block: int) -> list[int]:
    """What the elements of a block are multiplied by before its transform: Rudin and Shapiro's.

    The transform of a constant is a single spike, and a row after a ReLU has a large mean. That of
    this sequence is flat.
    """
    return [(-1) ** (index & index >> 1).bit_count() for index in range(block)]


class RoundRowsOperator(Operator):
    """Each row of x, rotated, as integers from -`limit` to `limit`; and its largest magnitude.

    `limit` stands for that magnitude, which is at least the row's element of `least`, if given. The
    transform is divided by `block`, so that it cannot overflow. The dot product of two rotated rows
    is therefore that of the originals over `block`. In a row that is not finite the integers mean
    nothing, and the magnitude is not finite either.
    """

    _narrows = True

    def __init__(self, to: Any, limit: int, block: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to, self.limit, self.block = as_dtype(to), limit, block

    @property
    def zero(self) -> int:
        return UNSIGNED_ZERO if self.to == UINT8 else 0

    def infer(self, x: TensorSpec, least: TensorSpec | None = None) -> list[TensorSpec]:
        if x.dtype != FLOAT32 or not x.ndim or x.dims[-1] % self.block != 0:
            raise InputError(f"takes rows of float32 in whole blocks of {self.block}, not {x}.")
        return [TensorSpec(x.dims, self.to), TensorSpec((*x.dims[:-1], 1), FLOAT32)]

    def forward(self, x: Array, least: Array | None = None) -> list[Array]:
        *outer, length = x.shape
        # With a column for each row, NumPy's inner loops are long in every pass of the transform.
        columns = x.reshape(math.prod(outer), length).T
        rounded = np.empty(columns.shape, self.to)
        largest = np.full((*outer, 1), SMALLEST_MAGNITUDE, FLOAT32)
        if least is not None:
            np.maximum(largest, least, out=largest)
        count = _ELEMENTS_AT_ONCE // max(length, 1) + 1
        for first in range(0, columns.shape[1], count):
            span = slice(first, first + count)
            rotated, own = self._rotated(columns[:, span]), largest.reshape(-1)[span]
            np.maximum(own, abs(rotated).max(0, initial=0), out=own)
            rounded[:, span] = np.rint(rotated * (self.limit / own)) + self.zero
        return [rounded.T.reshape(x.shape), largest]

    def _rotated(self, columns: Array) -> Array:
        """The fast Walsh-Hadamard transform: sums and differences of elements 1, 2, 4... apart."""
        block, count = self.block, columns.shape[1]
        factors = np.array(signs(block), FLOAT32)[:, None] / block
        x = np.multiply(columns.reshape(-1, block, count), factors, order="C")
        y = np.empty_like(x)
        for stage in range(block.bit_length() - 1):
            pairs, results = (each.reshape(-1, 2, count << stage) for each in (x, y))
            np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
            np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
            x, y = y, x
        rotated: Array = x.reshape(columns.shape)
        return rotated
