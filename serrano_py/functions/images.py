"""Convolution, pooling, resampling and padding."""

from collections.abc import Sequence
from typing import Any, Literal

from serrano_py.core.annotations import Integer, Integers, T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.functions.layers import shape_of
from serrano_py.operators import images, pixels
from serrano_py.operators.detection import NonMaxSuppressionOperator
from serrano_py.operators.interpolation import ResizeOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.warping import GridSampleOperator

#: One number for all the axes that a window slides along, or one for each.
PerAxis = int | Sequence[int]
#: "valid", "same", one number, or for each axis a number or (before, after).
Padding = str | int | Sequence[PerAxis]
Interpolation = Literal["nearest", "linear", "cubic"]


def conv1d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> T:
    """The convolution of x with a weight (filters, channels / groups, length)."""
    filters, _, *kernel = _weight_shape(weight, 1, transposed=False)
    op = images.ConvOperator1D(filters, kernel, stride, padding, dilation, groups, channels_last)
    return op(x, weight) if bias is None else op(x, weight, bias)


def conv2d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> T:
    """The convolution of x with a weight (filters, channels / groups, height, width)."""
    filters, _, *kernel = _weight_shape(weight, 2, transposed=False)
    op = images.ConvOperator2D(filters, kernel, stride, padding, dilation, groups, channels_last)
    return op(x, weight) if bias is None else op(x, weight, bias)


def conv3d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> T:
    """The convolution of x with a weight (filters, channels / groups, depth, height, width)."""
    filters, _, *kernel = _weight_shape(weight, 3, transposed=False)
    op = images.ConvOperator3D(filters, kernel, stride, padding, dilation, groups, channels_last)
    return op(x, weight) if bias is None else op(x, weight, bias)


def conv_transpose1d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    output_padding: PerAxis = 0,
) -> T:
    """The transposed convolution of x with (channels, filters / groups, length)."""
    _, each, *kernel = _weight_shape(weight, 1, transposed=True)
    op = images.ConvTransposeOperator1D(
        each * groups, kernel, stride, padding, dilation, groups, channels_last, output_padding
    )
    return op(x, weight) if bias is None else op(x, weight, bias)


def conv_transpose2d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    output_padding: PerAxis = 0,
) -> T:
    """The transposed convolution of x with (channels, filters / groups, height, width)."""
    _, each, *kernel = _weight_shape(weight, 2, transposed=True)
    op = images.ConvTransposeOperator2D(
        each * groups, kernel, stride, padding, dilation, groups, channels_last, output_padding
    )
    return op(x, weight) if bias is None else op(x, weight, bias)


def conv_transpose3d(
    x: TensorLike[T],
    weight: TensorLike[T],
    bias: TensorLike[T] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    output_padding: PerAxis = 0,
) -> T:
    """The transposed convolution of x with (channels, filters / groups, depth, height, width)."""
    _, each, *kernel = _weight_shape(weight, 3, transposed=True)
    op = images.ConvTransposeOperator3D(
        each * groups, kernel, stride, padding, dilation, groups, channels_last, output_padding
    )
    return op(x, weight) if bias is None else op(x, weight, bias)


def max_pool1d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The maximum of each window, which by default moves by its own size."""
    return images.MaxPool1DOperator(kernel_size, stride, padding, channels_last)(x)


def max_pool2d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The maximum of each window, which by default moves by its own size."""
    return images.MaxPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def max_pool3d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The maximum of each window, which by default moves by its own size."""
    return images.MaxPool3DOperator(kernel_size, stride, padding, channels_last)(x)


def avg_pool1d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The mean of each window, in which padding does not count."""
    return images.AvgPool1DOperator(kernel_size, stride, padding, channels_last)(x)


def avg_pool2d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The mean of each window, in which padding does not count."""
    return images.AvgPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def avg_pool3d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The mean of each window, in which padding does not count."""
    return images.AvgPool3DOperator(kernel_size, stride, padding, channels_last)(x)


def sum_pool2d(
    x: TensorLike[T],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels_last: bool = False,
) -> T:
    """The sum of each window, which by default moves by its own size."""
    return images.SumPool2DOperator(kernel_size, stride, padding, channels_last)(x)


def resize(
    x: TensorLike[T],
    sizes: Integers[T] | None = None,
    scales: float | Sequence[float] | None = None,
    mode: Interpolation = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    axes: PerAxis | None = None,
) -> T:
    """x resampled to `sizes` or by `scales`, by default on the axes after the first two."""
    return ResizeOperator(sizes, scales, mode, align_corners, antialias, axes)(x)


def depth_to_space(x: TensorLike[T], blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> T:
    """Images whose sides are `blocksize` times as long, filled in from the channels."""
    return pixels.DepthToSpaceOperator(blocksize, mode)(x)


def space_to_depth(x: TensorLike[T], blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> T:
    """The inverse of `depth_to_space`."""
    return pixels.SpaceToDepthOperator(blocksize, mode)(x)


def grid_sample(
    x: TensorLike[T],
    grid: TensorLike[T],
    mode: Interpolation = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> T:
    """x at each point of a grid, whose coordinates run from -1 to 1, the last axis first."""
    return GridSampleOperator(mode, padding_mode, align_corners)(x, grid)


def non_max_suppression(
    boxes: TensorLike[T],
    scores: TensorLike[T],
    max_boxes: Integer[T],
    iou_threshold: TensorLike[T],
    score_threshold: TensorLike[T] | None = None,
    center_point_box: bool = False,
) -> T:
    """(image, class, box) for the best boxes of each class that overlap no better one too much."""
    least = [] if score_threshold is None else [score_threshold]
    op = NonMaxSuppressionOperator(center_point_box)
    return op(boxes, scores, max_boxes, iou_threshold, *least)


def pad(
    x: TensorLike[T],
    pads: Integers[T],
    mode: str = "constant",
    constant_value: TensorLike[T] = 0,
    axes: Integers[T] | None = None,
) -> T:
    """x with elements added to its axes: `pads` counts those before each, and then those after."""
    return PadOperator(pads, mode, constant_value, axes)(x)


def _weight_shape(weight: Any, rank: int, transposed: bool) -> tuple[Any, ...]:
    """Only the axis of the input's channels may be open."""
    shape, free = shape_of(weight), 0 if transposed else 1
    if len(shape) != rank + 2 or not all(
        isinstance(n, int) for n in shape[:free] + shape[free + 1 :]
    ):
        name, axes = (
            ("ConvTranspose", "channels, filters") if transposed else ("Conv", "filters, channels")
        )
        raise InputError(
            f"{name}{rank}D: the weight must be ({axes}, {images.AXES[rank]}), not {shape}."
        )
    return shape
