"""GatherBlockQuantized: an embedding lookup in a block-quantized table.

The bytes are gathered first, and only those are dequantized. So the table stays packed, and can be
shared with a matrix product, as tied embeddings are.
"""

import numpy as np

from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import FLOAT32, INT32, INT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.settings import axis_in
from serrano_py.core.sizes import Dim, ceil_divide
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.block_products import block_size_of
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import GatherOperator, check_indices
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.quantization import UINT8, by_block, check_zero_points, prefix
from serrano_py.operators.small_types import HeldBytesOperator
from serrano_py.operators.views import BroadcastOperator

_BYTES = np.arange(256, dtype=UINT8)


@converts_contrib(
    "GatherBlockQuantized", "data indices scales zero_points?", "output",
    constant_inputs=(0,), frozen_inputs=(2,),
    gather_axis=0, quantize_axis=1, block_size=128, bits=4,
)  # fmt: skip
def _read_gather(node: ContribNode) -> Converted:
    """The slices of (data - zero) * scale, or zeros for an index that is out of range.

    uint8 packs several values on its last axis, whose zero point lies in the middle by default. A
    table of small floats may be one block, of the size 0, and its scales may broadcast.
    """
    table, indices, scale = map(node.input, ("data", "indices", "scales"))
    zero, bits = node.optional("zero_points"), node.choice("bits", (2, 4, 8))
    axis, blocked = (axis_in(node[name], table.ndim) for name in ("gather_axis", "quantize_axis"))
    size = node["block_size"] and block_size_of(node)
    per_byte, middle = (8 // bits, 2 ** (bits - 1)) if table.dtype == UINT8 else (1, 0)
    if per_byte > 1 and axis == table.ndim - 1:
        raise InputError("cannot gather along the last axis, whose values are packed.")
    _check_blocks(table, scale, zero, blocked, size, per_byte)

    rows, is_inside = _rows(indices, table.lengths[axis])
    scale_rows = (
        rows * 0 if scale.spec.dims[axis] == 1 else rows // size if axis == blocked else rows
    )
    q = _quantized_at(table, rows, axis, per_byte)
    given = [widen(GatherOperator(axis)(scale, scale_rows))]
    if zero is not None:
        zeros = _quantized_at(zero, scale_rows, axis, per_byte)
        given.append(prefix(zeros, scale.lengths[-1]) if per_byte > 1 else zeros)

    def value(q: Symbol, scale: Symbol, zero: Symbol | int = middle) -> Symbol:
        return (q - zero) * scale

    if axis == blocked or not size:
        y = value(q, *given)
    else:
        blocked += indices.ndim - 1 if blocked > axis else 0
        shape = list(q.lengths)
        shape[blocked] = given[0].lengths[blocked]
        y = by_block(value, q, [*map(BroadcastOperator(shape), given)], blocked, size)
    is_inside = is_inside.reshape((*indices.lengths, *[1] * (table.ndim - axis - 1)))
    return WhereOperator()(is_inside, y, 0).astype(scale.dtype)


def _rows(indices: Symbol, length: int) -> tuple[Symbol, Symbol]:
    """The indices counted from the front, with 0 for any out of range; and which are in it."""
    check_indices(indices.spec)
    rows = indices.astype(INT64)
    rows = WhereOperator()(rows < 0, rows + length, rows)
    is_inside = (rows >= 0) & (rows < length)
    return WhereOperator()(is_inside, rows, 0), is_inside


def _quantized_at(table: Symbol, rows: Symbol, axis: int, per_byte: int) -> Symbol:
    """The table's quantized values at `rows`, as floats.

    Types narrower than a byte have no kernels, so each byte is decoded by a 256-entry lookup table.
    """
    held = table if table.dtype == UINT8 else HeldBytesOperator()(table)
    held = GatherOperator(axis)(held, rows).astype(INT32)
    if per_byte == 1:
        return GatherOperator(0)(_BYTES.view(table.dtype).astype(FLOAT32), held)
    bits = 8 // per_byte
    parts = (_BYTES[:, None] >> np.arange(0, 8, bits)) % 2**bits
    q = GatherOperator(0)(parts.astype(FLOAT32), held)
    return q.reshape(*held.lengths[:-1], held.lengths[-1] * per_byte)


def _check_blocks(
    table: Symbol, scale: Symbol, zero: Symbol | None, blocked: int, size: int, per_byte: int
) -> None:
    check_float(scale.spec)
    are_floats = is_float(table.dtype)
    if are_floats and zero is not None:
        raise InputError(f"a table of {table.dtype} takes no zero points.")
    if not are_floats and not size:
        raise InputError(f"a table of {table.dtype} needs a block_size.")
    dims = [*table.spec.dims[:-1], table.spec.dims[-1] * per_byte]
    if are_floats:
        dims = [1 if scale.spec.dims[i : i + 1] == (1,) else n for i, n in enumerate(dims)]
    length = table.spec.dims[blocked] if are_floats else dims[blocked]
    dims[blocked] = ceil_divide(length, size) if size else 1
    _check_shape(scale, "the scales", *dims)
    if zero is not None:
        check_zero_points(table.dtype, zero)
        _check_shape(zero, "the zero points", *dims[:-1], ceil_divide(dims[-1], per_byte))


def _check_shape(x: Symbol, what: str, *dims: Dim) -> None:
    if not all_fit(x.spec.dims, dims):
        raise InputError(f"{what} must be {show(dims)}, not {show(x.spec.dims)}.")
