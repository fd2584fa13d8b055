"""Convolution and pooling as users meet them: in one to three dimensions, in either layout."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from serrano_py.core import inference
from serrano_py.core.assumptions import all_fit, concrete, fits, show
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import integer, integers
from serrano_py.core.sizes import Dim, Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, filled, glorot_uniform
from serrano_py.operators import windows
from serrano_py.operators.composite import Composite
from serrano_py.operators.convolution import ConvOperator, ConvTransposeOperator
from serrano_py.operators.pooling import AveragePoolOperator, MaxPoolOperator, SumPoolOperator
from serrano_py.operators.windows import Window, checked

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class ImageLayer(Composite):
    """An operator with a window on (batch, channels, *lengths), where the batch axis is optional.

    With `channels_last` the axes are (batch, *lengths, channels).
    """

    #: How many axes the window slides along.
    rank: ClassVar[int]
    channels_last: bool
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]

    def general(self) -> Operator:
        """The same operator for a batch of images whose channels come first."""
        raise NotImplementedError

    def window(self, dilation: tuple[int, ...] | None = None) -> Window:
        shape = self.kernel_size, self.stride, dilation
        if isinstance(self.padding, str):
            return Window.of(*shape, same="last" if self.padding == "same" else None)
        before, after = zip(*self.padding, strict=True)
        return Window.of(*shape, before + after)

    def check_image(self, x: TensorSpec) -> None:
        if x.ndim not in (self.rank + 1, self.rank + 2):
            lengths = AXES[self.rank]
            axes = f"{lengths}, channels" if self.channels_last else f"channels, {lengths}"
            raise InputError(f"takes ({axes}) or a batch of those, not {show(x.dims)}.")

    def applied(self, x: Symbol, *weights: Symbol) -> list[Symbol]:
        self.check_image(x.spec)
        is_batch = x.ndim == self.rank + 2
        images = x if is_batch else x[None]
        y = self.general()(
            windows.channels_first(images) if self.channels_last else images, *weights
        )
        y = windows.channels_last(y) if self.channels_last else y
        return [y if is_batch else y.reshape(y.lengths[1:])]


class ConvLayer(ImageLayer):
    """A convolution, which makes a weight and a bias if it is called on a symbol alone."""

    def __init__(
        self,
        num_filters: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        groups: int = 1,
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        with inference.blaming(self):
            counts = integer(num_filters, "num_filters"), integer(groups, "groups")
            self.num_filters, self.groups = checked(counts, 2, 1, "num_filters and groups")
            self.kernel_size = _each(kernel_size, self.rank, "kernel_size")
            self.stride = _each(stride, self.rank, "stride")
            self.dilation = _each(dilation, self.rank, "dilation")
            self.padding, self.channels_last = _padding(padding, self.rank), bool(channels_last)
            if self.num_filters % self.groups:
                raise InputError(f"{num_filters} filters do not divide into {groups} groups.")

    def general(self) -> Operator:
        return ConvOperator(self.window(self.dilation), self.groups)

    def _weight_dims(self, channels: Dim) -> Dims:
        return self.num_filters, channels // self.groups, *self.kernel_size

    def _channels(self, x: TensorSpec) -> Dim:
        self.check_image(x)
        channels = x.dims[-1 if self.channels_last else -1 - self.rank]
        if not fits(channels % self.groups, 0):
            raise InputError(f"{show(channels)} channels do not divide into {self.groups} groups.")
        return channels

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if len(inputs) != 1:
            return []
        (x,), taps = inputs, math.prod(self.kernel_size)
        channels = concrete(self._channels(x))
        if channels is None or not is_float(x.dtype):
            raise InputError(
                "can make weights only for floats with a fixed number of channels,"
                f" not {x.dtype} {show(x.dims)}."
            )
        initial = glorot_uniform(*(n // self.groups * taps for n in (channels, self.num_filters)))
        return [
            NewWeight("weight", self._weight_dims(channels), x.dtype, initial),
            NewWeight("bias", (self.num_filters,), x.dtype, filled(0)),
        ]

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        dims = self._weight_dims(self._channels(x))
        if weight is not None and not all_fit(weight.dims, dims):
            raise InputError(
                f"for the input {show(x.dims)} the weight must be {show(dims)},"
                f" not {show(weight.dims)}."
            )
        return super().infer(x, weight or TensorSpec(dims, x.dtype), *([bias] if bias else []))

    def compose(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        return self.applied(x, weight) if bias is None else self.applied(x, weight, bias)


class ConvOperator1D(ConvLayer):
    """`ConvOperator2D` for (batch, channels, length)."""

    rank = 1


class ConvOperator2D(ConvLayer):
    """The convolution of x with a weight (filters, channels / groups, height, width), plus a bias.

    `padding` is "valid", "same" (the odd pad goes last), a number, (rows, columns), or
    ((top, bottom), (left, right)). Called on a symbol alone, it makes a weight and a bias.
    """

    rank = 2


class ConvOperator3D(ConvLayer):
    """`ConvOperator2D` for (batch, channels, depth, height, width)."""

    rank = 3


class ConvTransposeLayer(ConvLayer):
    """The transpose of a convolution, whose weight has the input's channels first."""

    def __init__(
        self,
        num_filters: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        groups: int = 1,
        channels_last: bool = False,
        output_padding: Any = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            num_filters, kernel_size, stride, padding, dilation, groups, channels_last, **options
        )
        with inference.blaming(self):
            self.output_padding = _each(output_padding, self.rank, "output_padding", least=0)
            if any(map(operator.ge, self.output_padding, self.stride)):
                raise InputError(
                    f"output_padding must be below the stride {self.stride},"
                    f" not {self.output_padding}."
                )
            if self.padding == "same" and any(self.output_padding):
                raise InputError('the padding "same" fixes the lengths: drop output_padding.')

    def general(self) -> Operator:
        window = self.window(self.dilation)
        if window.same is None:
            return ConvTransposeOperator(window, self.groups, self.output_padding)
        # Give explicit pads, which are right for any length. Runtimes disagree on how to compute
        # "same" pads for a transposed convolution.
        overlaps = list(map(operator.sub, window.extents, window.strides))
        before = tuple(max(n, 0) // 2 for n in overlaps)
        after = tuple((max(n, 0) + 1) // 2 for n in overlaps)
        padded = window._replace(before=before, after=after, same=None)
        return ConvTransposeOperator(padded, self.groups, [max(-n, 0) for n in overlaps])

    def _weight_dims(self, channels: Dim) -> Dims:
        return channels, self.num_filters // self.groups, *self.kernel_size


class ConvTransposeOperator1D(ConvTransposeLayer):
    """`ConvTransposeOperator2D` for (batch, channels, length)."""

    rank = 1


class ConvTransposeOperator2D(ConvTransposeLayer):
    """The transposed convolution of x with (channels, filters / groups, height, width), and a bias.

    `padding` is taken off the result, and `output_padding` is added at the end of each axis. With
    "same", each length is multiplied by its stride. On a symbol alone, it makes its weights.
    """

    rank = 2


class ConvTransposeOperator3D(ConvTransposeLayer):
    """`ConvTransposeOperator2D` for (batch, channels, depth, height, width)."""

    rank = 3


class PoolLayer(ImageLayer):
    """Pooling, by default with windows that do not overlap. `padding` is as in a convolution."""

    pooling: ClassVar[type[MaxPoolOperator | AveragePoolOperator | SumPoolOperator]]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = "valid",
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        with inference.blaming(self):
            self.kernel_size = _each(kernel_size, self.rank, "kernel_size")
            self.stride = _each(self.kernel_size if stride is None else stride, self.rank, "stride")
            self.padding, self.channels_last = _padding(padding, self.rank), bool(channels_last)

    def general(self) -> Operator:
        return self.pooling(self.window())

    def compose(self, x: Symbol) -> list[Symbol]:
        return self.applied(x)


class MaxPool1DOperator(PoolLayer):
    """`MaxPool2DOperator` for (batch, channels, length)."""

    rank, pooling = 1, MaxPoolOperator


class MaxPool2DOperator(PoolLayer):
    """The maximum of each window. Of equal maxima, the first gets the gradient."""

    rank, pooling = 2, MaxPoolOperator


class MaxPool3DOperator(PoolLayer):
    """`MaxPool2DOperator` for (batch, channels, depth, height, width)."""

    rank, pooling = 3, MaxPoolOperator


class AvgPool1DOperator(PoolLayer):
    """`AvgPool2DOperator` for (batch, channels, length)."""

    rank, pooling = 1, AveragePoolOperator


class AvgPool2DOperator(PoolLayer):
    """The mean of each window, in which padding does not count."""

    rank, pooling = 2, AveragePoolOperator


class AvgPool3DOperator(PoolLayer):
    """`AvgPool2DOperator` for (batch, channels, depth, height, width)."""

    rank, pooling = 3, AveragePoolOperator


class SumPool2DOperator(PoolLayer):
    """The sum of each window."""

    rank, pooling = 2, SumPoolOperator


def _each(value: Any, count: int, name: str, least: int = 1) -> tuple[int, ...]:
    """A setting for `count` axes, or for the two ends of one. One number serves for all."""
    items = integers(value, name)
    if not isinstance(items, tuple):
        raise InputError(f"{name} must be an integer or {count} of them, not {value!r}.")
    return checked(items * count if len(items) == 1 else items, count, least, name)


def _padding(value: Any, rank: int) -> str | tuple[tuple[int, ...], ...]:
    if isinstance(value, str) and value in ("valid", "same"):
        return value
    axes = value if isinstance(value, list | tuple) else (value,) * rank
    if isinstance(value, str) or len(axes) != rank:
        raise InputError(
            'padding must be "valid", "same", a number, or a list with a number or a pair'
            f" (before, after) for each of ({AXES[rank]}), not {value!r}."
        )
    return tuple(_each(axis, 2, "padding", least=0) for axis in axes)
