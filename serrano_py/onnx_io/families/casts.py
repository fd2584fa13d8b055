"""Casts between all element types."""

import math

import numpy as np

from serrano_py.core.dtypes import is_float, is_integer, is_string
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.operators import small_types
from serrano_py.operators.composite import widen
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.small_types import POWER_OF_TWO, bits_in
from serrano_py.operators.strings import StringCastOperator

_INFINITY_SATURATES_SINCE = 24  # in the types without a negative zero; before, it became NaN


@converts("Cast", "CastLike")
def _read_cast(node: OnnxNode) -> Converted:
    x, to = node.input(0), node.dtype("to") if node.op_type == "Cast" else node.input(1).dtype
    saturate = bool(node.get("saturate", 1))
    round_mode = node.choice("round_mode", small_types.ROUND_MODES, "up")
    if is_string(to) or is_string(x.dtype):
        return x if to == x.dtype else node.apply(StringCastOperator(to), x)
    if to == POWER_OF_TWO:
        return node.apply(small_types.PowerOfTwoOperator(round_mode, saturate), x)
    if is_integer(x.dtype) and bits_in(x.dtype) < 8:  # ml_dtypes lacks casts between its own types
        x = x.astype(np.int8)
    if to.name.endswith("fnuz") and is_float(x.dtype) and node.opset < _INFINITY_SATURATES_SINCE:
        x = WhereOperator()(abs(widen(x)) == math.inf, math.nan, widen(x))
    return node.apply(small_types.cast_to(to, saturate), x)


@converts("BitCast")
def _read_bit_cast(node: OnnxNode) -> Converted:
    return node.apply(small_types.BitCastOperator(node.dtype("to")), node.input(0))
