"""ONNX Runtime's QLinear operators, whose inputs and outputs are quantized.

Each dequantizes its inputs, computes in float32 and quantizes again, which the compiler fuses.

A result halfway between two quantized values may differ from ONNX Runtime's by one.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.assumptions import fits_within, show
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.inference import check_shape
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.windows import window_of
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.activations import LeakyReLUOperator, SigmoidOperator
from serrano_py.operators.arithmetic import FloorOperator
from serrano_py.operators.integer_products import check_quantized
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.operators.pooling import AveragePoolOperator, MaxPoolOperator, SumPoolOperator
from serrano_py.operators.quantization import (
    UINT8,
    DequantizeLinearOperator,
    QuantizeLinearOperator,
    is_single,
)
from serrano_py.operators.requantization import QLinearConvOperator, single
from serrano_py.operators.requirements import require
from serrano_py.operators.views import FlattenOperator
from serrano_py.operators.windows import Window, channels_first, channels_last

_UNARY = "X x_scale x_zero_point? y_scale y_zero_point?"
_BINARY = "A a_scale a_zero_point? B b_scale b_zero_point? y_scale y_zero_point?"
_WINDOW: dict[str, Any] = {
    "strides": tuple[int, ...] | None,
    "pads": tuple[int, ...] | None,
    "auto_pad": "NOTSET",
}
#: The only floats that these operators take are scales, so none of their inputs is trained.
_ALL = range(sys.maxsize)


class Quantized(NamedTuple):
    q: Symbol
    scale: Symbol
    zero: Symbol

    def value(self) -> Symbol:
        """The dequantized tensor. It must be 8-bit, with one scale and zero point."""
        check_quantized(self.q, self.zero)
        given = (single(each, "an input") for each in (self.scale, self.zero))
        return DequantizeLinearOperator(FLOAT32)(self.q, *given)


def quantized(node: ContribNode, q: int | str, scale: int | str, zero: int | str) -> Quantized:
    """Three of a node's inputs. A zero point that is absent is 0."""
    x, given = node.input(q), node.optional(zero)
    offset = node.graph.constant(np.zeros((), x.dtype)) if given is None else given
    return Quantized(x, node.input(scale), offset)


def _value(node: ContribNode, first: int = 0) -> Symbol:
    return quantized(node, first, first + 1, first + 2).value()


def _with_positive_scales(node: ContribNode) -> tuple[Symbol, Quantized]:
    """The input's value and the result's scale, for the operators that take only positive ones."""
    x, result = (
        each._replace(scale=require(each.scale, each.scale > 0, "its scales must be positive."))
        for each in (quantized(node, 0, 1, 2), _result(node))
    )
    return x.value(), result


def _result(node: ContribNode, like: int = 0) -> Quantized:
    """The scale and the zero point of the result, which has the type of the input `like`."""
    x, scale, zero = quantized(node, like, "y_scale", "y_zero_point")
    return Quantized(x, single(scale, "the result"), single(zero, "the result"))


def _quantize(y: Symbol, like: Quantized) -> Symbol:
    return QuantizeLinearOperator(like.q.dtype)(y, like.scale, like.zero)


@converts_contrib("QuantizeLinear", "x y_scale y_zero_point?", constant_inputs=(1, 2), axis=1)
def _read_quantize(node: ContribNode) -> Converted:
    x, scale, *zero = _with_like_shapes(*node.inputs)
    return QuantizeLinearOperator(zero[0].dtype if zero else UINT8, node["axis"])(x, scale, *zero)


@converts_contrib("DequantizeLinear", "x x_scale x_zero_point?", constant_inputs=(1, 2), axis=1)
def _read_dequantize(node: ContribNode) -> Converted:
    x, scale, *zero = _with_like_shapes(*node.inputs)
    return DequantizeLinearOperator(scale.dtype, node["axis"])(x, scale, *zero)


def _with_like_shapes(x: Symbol, scale: Symbol, *zero: Symbol) -> list[Symbol]:
    """The inputs, if there is a zero point for each scale or none at all."""
    if zero and not (is_single(scale) and is_single(*zero)):
        check_shape(zero[0].spec, "the zero point", *scale.spec.dims)
    return [x, scale, *zero]


@converts_contrib("QLinearAdd", _BINARY, frozen_inputs=_ALL)
def _read_add(node: ContribNode) -> Converted:
    return _quantize(_value(node) + _value(node, 3), _result(node))


@converts_contrib("QLinearMul", _BINARY, frozen_inputs=_ALL)
def _read_multiply(node: ContribNode) -> Converted:
    return _quantize(_value(node) * _value(node, 3), _result(node))


@converts_contrib("QLinearWhere", f"condition {_BINARY}", frozen_inputs=_ALL)
def _read_where(node: ContribNode) -> Converted:
    y = WhereOperator()(node.input("condition"), _value(node, 1), _value(node, 4))
    return _quantize(y, _result(node, like=1))


@converts_contrib("QLinearSigmoid", _UNARY, frozen_inputs=_ALL)
def _read_sigmoid(node: ContribNode) -> Converted:
    return _quantize(SigmoidOperator()(_value(node)), _result(node))


@converts_contrib("QLinearLeakyRelu", _UNARY, frozen_inputs=_ALL, alpha=0.01)
def _read_leaky_relu(node: ContribNode) -> Converted:
    return _quantize(LeakyReLUOperator(node["alpha"])(_value(node)), _result(node))


@converts_contrib("QLinearSoftmax", _UNARY, frozen_inputs=_ALL, axis=-1, opset=int)
def _read_softmax(node: ContribNode) -> Converted:
    x, result = _with_positive_scales(node)
    axis = axis_in(node["axis"], x.ndim)
    if node["opset"] >= 13:
        y = SoftmaxOperator(axis)(x)
    else:  # over all the axes from `axis` on, together
        y = SoftmaxOperator(1)(FlattenOperator(axis)(x)).reshape(x.lengths)
    # ONNX Runtime spreads the probabilities over a whole number of steps.
    return _quantize(y, result._replace(scale=1 / FloorOperator()(1 / result.scale)))


@converts_contrib("QLinearConcat", "y_scale y_zero_point inputs...", frozen_inputs=_ALL, axis=int)
def _read_concat(node: ContribNode) -> Converted:
    if (count := len(node.proto.input)) % 3 != 2:
        raise InputError("takes each tensor with its scale and its zero point.")
    result = _result(node, like=2)
    parts = [_quantize(_value(node, first), result) for first in range(2, count, 3)]
    return node.graph.apply(ConcatOperator(node["axis"]), parts)


@converts_contrib("QLinearGlobalAveragePool", _UNARY, frozen_inputs=_ALL, channels_last=0)
def _read_global_pool(node: ContribNode) -> Converted:
    x, result = _with_positive_scales(node)
    axes = range(1, x.ndim - 1) if node["channels_last"] else range(2, x.ndim)
    if not all(fits_within(1, x.spec.dims[axis]) for axis in axes):
        raise InputError(f"cannot average {show(x.spec.dims)}, whose images have no pixels.")
    return _quantize(x.mean(tuple(axes), keepdims=True), result)


@converts_contrib(
    "QLinearAveragePool", _UNARY, frozen_inputs=_ALL, channels_last=0, count_include_pad=0,
    kernel_shape=tuple[int, ...], ceil_mode=0, **_WINDOW,
)  # fmt: skip
def _read_pool(node: ContribNode) -> Converted:
    x, window, is_last = _value(node), _pool_window(node), node["channels_last"]
    x = channels_first(x) if is_last else x
    if node["count_include_pad"]:
        # Unlike AveragePool, it also counts the cells that `ceil_mode` hangs beyond the padding.
        y = SumPoolOperator(window)(x) / window.taps
    else:
        y = AveragePoolOperator(window)(x)
    return _quantize(channels_last(y) if is_last else y, _result(node))


def _pool_window(node: ContribNode) -> Window:
    """The window of one of ONNX Runtime's own pools, which differ from ONNX's at their edges."""
    window = window_of(node)
    if not window.pads_are_below_kernel:
        raise ModelError(f"its pads must be below its kernel_shape {window.kernel}.")
    gaps = (stride - extent for stride, extent in zip(window.strides, window.extents, strict=True))
    if window.same is not None and max(gaps) > 1:  # ONNX Runtime would pad by a negative amount
        raise ModelError("auto_pad is not supported with strides this far beyond the kernel.")
    return window._replace(ceil=node.flag("ceil_mode") and window.same is None)  # with VALID too


@converts_contrib(
    "NhwcMaxPool", "X", kernel_shape=tuple[int, ...], dilations=tuple[int, ...] | None,
    ceil_mode=0, **_WINDOW,
)  # fmt: skip
def _read_max_pool(node: ContribNode) -> Converted:
    return channels_last(MaxPoolOperator(_pool_window(node))(channels_first(node.input("X"))))


@converts_contrib(
    "QLinearConv", "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B?",
    constant_inputs=tuple(range(9)), channels_last=0, group=1,
    kernel_shape=tuple[int, ...] | None, dilations=tuple[int, ...] | None, **_WINDOW,
)  # fmt: skip
def _read_conv(node: ContribNode) -> Converted:
    x, *others = node.inputs
    conv = QLinearConvOperator(window_of(node, node.input("w")), node["group"])
    if node["channels_last"]:
        return channels_last(conv(channels_first(x), *others))
    return conv(x, *others)
