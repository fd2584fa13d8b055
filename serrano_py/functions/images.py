"""Convolution, pooling and padding."""

from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.operators import images
from serrano_py.operators.padding import PadOperator


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Any:
    """The convolution of images with a weight (filters, channels / groups, height, width)."""
    shape = tuple(weight.shape if hasattr(weight, "shape") else np.shape(weight))
    if len(shape) != 4 or not all(isinstance(shape[axis], int) for axis in (0, 2, 3)):
        raise InputError(
            f"Conv2D: the weight must be (filters, channels, height, width), not {shape}."
        )
    op = images.ConvOperator2D(
        shape[0], shape[2:], stride, padding, dilation, groups, channels_last
    )
    return op(x, weight) if bias is None else op(x, weight, bias)


def max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = "valid",
    channels_last: bool = False,
) -> Any:
    """The maximum under each place of a window, which by default moves by its own size."""
    return images.MaxPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = "valid",
    channels_last: bool = False,
) -> Any:
    """The mean under each place of a window, in which padding does not count."""
    return images.AvgPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def sum_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = "valid",
    channels_last: bool = False,
) -> Any:
    """The sum under each place of a window, which by default moves by its own size."""
    return images.SumPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def pad(
    x: Any, pads: Any, mode: str = "constant", constant_value: Any = 0, axes: Any = None
) -> Any:
    """x with elements added to its axes: `pads` counts those before each, and then those after."""
    return PadOperator(pads, mode, constant_value, axes)(x)
