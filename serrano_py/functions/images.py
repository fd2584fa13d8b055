"""Convolution, pooling and padding."""

from collections.abc import Sequence

from serrano_py.core.annotations import Integers, T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.functions.layers import shape_of
from serrano_py.operators import images
from serrano_py.operators.padding import PadOperator

#: One number for both axes, or (rows, columns).
Pair = int | Sequence[int]
#: "valid", "same", a pair, or ((top, bottom), (left, right)).
Padding = str | int | Sequence[Pair]


def conv2d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: Pair = 1,
    padding: Padding = "valid",
    dilation: Pair = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> T:
    """The convolution of images with a weight (filters, channels / groups, height, width)."""
    shape = shape_of(weight)
    if len(shape) != 4 or not all(isinstance(shape[axis], int) for axis in (0, 2, 3)):
        raise InputError(
            f"Conv2D: the weight must be (filters, channels, height, width), not {shape}."
        )
    op = images.ConvOperator2D(
        shape[0], shape[2:], stride, padding, dilation, groups, channels_last
    )
    return op(x, weight) if bias is None else op(x, weight, bias)


def max_pool2d(
    x: TensorLike[T],
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The maximum under each place of a window, which by default moves by its own size."""
    return images.MaxPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def avg_pool2d(
    x: TensorLike[T],
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The mean under each place of a window, in which padding does not count."""
    return images.AvgPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def sum_pool2d(
    x: TensorLike[T],
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The sum under each place of a window, which by default moves by its own size."""
    return images.SumPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def pad(
    x: TensorLike[T],
    pads: Integers[T],
    mode: str = "constant",
    constant_value: TensorLike[T] = 0,
    axes: Integers[T] | None = None,
) -> T:
    """x with elements added to its axes: `pads` counts those before each, and then those after."""
    return PadOperator(pads, mode, constant_value, axes)(x)
