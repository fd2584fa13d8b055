"""MatMulNBits and MatMulBnb4: products of floats and a block-quantized weight of 2 to 8 bits.

The weight has a row of K quantized values for each of N outputs, and a scale for each block of a
row. It is dequantized by one elementwise formula that feeds the product. The compiler moves such a
formula into the product's kernel, so the weight is never widened in memory.

In two places the results follow ONNX Runtime's documentation and not its CPU kernels of version
1.32, which drop packed zero points beside a `g_idx`, and transpose the weight of MatMulBnb4
whatever `transB` is.
"""

import math

import ml_dtypes
import numpy as np

from serrano_py.core.assumptions import all_fit, fits, is_equal, show
from serrano_py.core.dtypes import INT32, Array, DType, widened
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.strictness import in_range
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.elementwise import apply_formula
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.quantization import (
    UINT8,
    AllowInt8ActivationsOperator,
    LevelValueOperator,
    by_block,
    prefix,
)
from serrano_py.operators.small_types import UnpackBitsOperator, bits_in
from serrano_py.scalar.expression import Scalar, cast, constant, where

_UNSIGNED = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4}

#: What the sixteen codes of bitsandbytes stand for, by `quant_type`: FP4, and QLoRA's NF4.
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODE_BOOKS = (
    (*_FP4, *(-value for value in _FP4)),
    (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
)  # fmt: skip


@converts_contrib(
    "MatMulNBits", "A B scales zero_points? g_idx? bias?", frozen_inputs=(1, 2, 3),
    K=int, N=int, block_size=int, bits=4, accuracy_level=0, weight_prepacked=0,
)  # fmt: skip
def _read_n_bits(node: ContribNode) -> Converted:
    """A @ ((q - zero) * scale).T + bias, of unsigned values q that are packed low bits first."""
    inner, columns, size = _sizes(node)
    bits = node.choice("bits", (2, 4, 8))
    # Of the accuracy levels only 4, for int8 activations, changes anything here. The others permit
    # less precision than float32, and do not require it.
    takes_int8 = node.choice("accuracy_level", range(5)) == 4
    node.choice("weight_prepacked", (0,))
    x, packed, scale = _operands(node, inner, "scales")
    zero, groups, bias = map(node.optional, ("zero_points", "g_idx", "bias"))
    if is_equal(packed.spec.size, 0):  # how a file leaves out an adapter
        (y,) = x.record(FillOperator((*x.lengths[:-1], columns), 0, x.dtype), [])
    else:
        blocks = -(-inner // size)
        q = _unpacked(_shaped(packed, "the weight", columns, blocks, size * bits // 8), bits)
        given = [_shaped(scale, "the scales", columns, blocks)]
        given += [] if zero is None else [_zero_points(zero, columns, blocks, bits)]
        q = q.reshape(columns, blocks * size)
        y = _product(widen(x), q, given, groups, inner, size, takes_int8)
    if bias is not None:
        check_shape(bias.spec, "the bias", columns)
    return (y if bias is None else y + bias).astype(x.dtype)


def _product(
    x: Symbol,
    q: Symbol,
    given: list[Symbol],
    groups: Symbol | None,
    inner: int,
    size: int,
    takes_int8: bool,
) -> Symbol:
    """x @ weight.T. `groups` gives each inner index's block, if the weight is in act-order."""

    def value(q: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
        middle = np.int32(2 ** (bits_in(q.dtype) - 1))
        return LevelValueOperator(x.dtype)(q, scale, middle if zero is None else zero)

    if groups is not None:
        lengths = (inner, q.spec.dims[1])
        if groups.ndim != 1 or all(is_equal(groups.spec.size, n) is False for n in lengths):
            raise InputError(f"g_idx must be ({inner},), not {show(groups.spec.dims)}.")
        q = prefix(q, inner)
        if (order := _order_of(groups, inner, size)) is None:
            groups = in_range(prefix(groups, inner), given[0].lengths[1], "group")
            spread = (GatherOperator(1)(each, groups) for each in given)
            return x @ value(q, *spread).T
        # A sum may be taken in any order, so permute both operands to make each block contiguous.
        x, q = GatherOperator(-1)(x, order), GatherOperator(1)(q, order)
    weight = prefix(by_block(value, q, given, 1, size), inner).T
    return x @ (AllowInt8ActivationsOperator()(weight) if takes_int8 else weight)


def _order_of(groups: Symbol, inner: int, size: int) -> Array | None:
    """The inner indices by group, if a plan has those as a constant and they make whole blocks."""
    if groups.array is None or not groups.is_const:
        return None
    order = np.argsort(groups.array[:inner], kind="stable")
    return order if np.array_equal(groups.array[order], np.arange(inner) // size) else None


def _unpacked(packed: Symbol, bits: int) -> Symbol:
    return packed if bits == 8 else UnpackBitsOperator(_UNSIGNED[bits])(packed)


def _zero_points(zero: Symbol, columns: int, blocks: int, bits: int) -> Symbol:
    """The zero points are floats, or are packed like the weight, with each row in whole bytes."""
    if zero.dtype != UINT8:
        check_float(zero.spec)
        return _shaped(zero, "the zero points", columns, blocks)
    rows = _shaped(zero, "the zero points", columns, -(-blocks * bits // 8))
    return prefix(_unpacked(rows, bits), blocks)


@converts_contrib(
    "MatMulBnb4", "A B absmax", frozen_inputs=(2,),
    K=int, N=int, block_size=int, quant_type=int, transB=1, training_mode=0,
)  # fmt: skip
def _read_bnb4(node: ContribNode) -> Converted:
    """A @ (book[codes] * absmax).T, of codes of four bits that are packed high bits first."""
    inner, columns, size = _sizes(node)
    book, is_transposed = _CODE_BOOKS[node.choice("quant_type", (0, 1))], node["transB"]
    node.choice("training_mode", (0, 1))  # which changes no result
    x, packed, scale = _operands(node, inner if is_transposed else columns, "absmax")
    count, wide = columns * inner, widened(x.dtype)
    packed = _shaped(packed, "the weight", -(-count // 2))
    swapped = apply_formula(lambda byte: byte << 4 | byte >> 4, packed)
    codes = prefix(_unpacked(swapped, 4), count)
    scale = _shaped(scale, "absmax", -(-count // size)).astype(wide)
    # Blocks may straddle rows. Cut them into parts that do not, and repeat the scale for each.
    if (part := math.gcd(size, inner)) < size:
        scale = GatherOperator(0)(scale, np.arange(0, count, part) // size)
    weight = apply_formula(
        lambda scale, code: _looked_up(book, cast(code, INT32), wide) * scale,
        scale.reshape(columns, inner // part, 1),
        codes.reshape(columns, inner // part, part),
    ).reshape(columns, inner)
    return (widen(x) @ (weight.T if is_transposed else weight)).astype(x.dtype)


def _looked_up(table: tuple[float, ...], index: Scalar, dtype: DType) -> Scalar:
    """table[index], where each bit of the index chooses between two halves."""
    if not (half := len(table) // 2):
        return constant(table[0], dtype)
    low, high = (_looked_up(part, index, dtype) for part in (table[:half], table[half:]))
    return where(index & half != 0, high, low)


def block_size_of(node: ContribNode) -> int:
    size: int = node["block_size"]
    if size < 16 or size & (size - 1):
        raise ModelError(f"its attribute block_size must be a power of two from 16 up, not {size}.")
    return size


def _sizes(node: ContribNode) -> tuple[int, int, int]:
    for name in "KN":
        if node[name] < 1:
            raise ModelError(f"its attribute {name} must be positive, not {node[name]}.")
    return node["K"], node["N"], block_size_of(node)


def _operands(node: ContribNode, inner: int, scales: str) -> tuple[Symbol, Symbol, Symbol]:
    x, packed, scale = map(node.input, ("A", "B", scales))
    check_float(x.spec)
    if not x.ndim or not fits(x.spec.dims[-1], inner):
        raise InputError(f"takes rows of {inner} elements, not {show(x.spec.dims)}.")
    if packed.dtype != UINT8:
        raise InputError(f"the weight must be packed in uint8, not {packed.dtype}.")
    return x, packed, scale


def _shaped(x: Symbol, what: str, *shape: int) -> Symbol:
    """`x` in this shape. Older files have the same elements in a vector."""
    is_flat = 1 in (x.ndim, len(shape)) and fits(x.spec.size, math.prod(shape))
    if not is_flat and not all_fit(x.spec.dims, shape):
        raise InputError(f"{what} must be {shape}, not {show(x.spec.dims)}.")
    return x.reshape(shape)
