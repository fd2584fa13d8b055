"""Convolution and pooling of images as users meet them: in two dimensions, in either layout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from serrano_py.core import inference
from serrano_py.core.assumptions import all_fit, concrete, fits, show
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import integer, integers
from serrano_py.core.sizes import Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, filled, glorot_uniform
from serrano_py.operators import windows
from serrano_py.operators.composite import Composite
from serrano_py.operators.convolution import ConvOperator
from serrano_py.operators.pooling import AveragePoolOperator, MaxPoolOperator, SumPoolOperator
from serrano_py.operators.windows import Window, checked

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class ImageLayer(Composite):
    """An operator on (batch, channels, height, width), where the batch axis is optional.

    With `channels_last` the axes are (batch, height, width, channels).
    """

    channels_last: bool

    def general(self) -> Operator:
        """The same operator for a batch of images whose channels come first."""
        raise NotImplementedError

    def check_image(self, x: TensorSpec) -> None:
        if x.ndim not in (3, 4):
            axes = "height, width, channels" if self.channels_last else "channels, height, width"
            raise InputError(f"takes ({axes}) or a batch of those, not {show(x.dims)}.")

    def applied(self, x: Symbol, *weights: Symbol) -> list[Symbol]:
        self.check_image(x.spec)
        images = x if x.ndim == 4 else x[None]
        y = self.general()(
            windows.channels_first(images) if self.channels_last else images, *weights
        )
        y = windows.channels_last(y) if self.channels_last else y
        return [y if x.ndim == 4 else y.reshape(y.lengths[1:])]


class ConvOperator2D(ImageLayer):
    """The convolution of x with a weight (filters, channels / groups, height, width), plus a bias.

    `padding` is "valid", "same" (the odd pad goes last), a number, (rows, columns), or
    ((top, bottom), (left, right)). Called on a symbol alone, it makes a weight and a bias.
    """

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
            self.kernel_size = _pair(kernel_size, "kernel_size")
            self.stride, self.dilation = _pair(stride, "stride"), _pair(dilation, "dilation")
            self.padding, self.channels_last = _padding(padding), bool(channels_last)
            if self.num_filters % self.groups:
                raise InputError(f"{num_filters} filters do not divide into {groups} groups.")

    def general(self) -> ConvOperator:
        window = _window(self.kernel_size, self.stride, self.dilation, self.padding)
        return ConvOperator(window, self.groups)

    def _weight_dims(self, x: TensorSpec) -> Dims:
        self.check_image(x)
        channels = x.dims[-1 if self.channels_last else -3]
        if not fits(channels % self.groups, 0):
            raise InputError(f"{show(channels)} channels do not divide into {self.groups} groups.")
        return self.num_filters, channels // self.groups, *self.kernel_size

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if len(inputs) != 1:
            return []
        (x,), taps = inputs, self.general().window.taps
        channels = concrete(self._weight_dims(x)[1])
        if channels is None or not is_float(x.dtype):
            raise InputError(
                "can make weights only for floats with a fixed number of channels,"
                f" not {x.dtype} {show(x.dims)}."
            )
        initial = glorot_uniform(channels * taps, self.num_filters // self.groups * taps)
        return [
            NewWeight("weight", (self.num_filters, channels, *self.kernel_size), x.dtype, initial),
            NewWeight("bias", (self.num_filters,), x.dtype, filled(0)),
        ]

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        dims = self._weight_dims(x)
        if weight is not None and not all_fit(weight.dims, dims):
            raise InputError(
                f"for the input {show(x.dims)} the weight must be {show(dims)},"
                f" not {show(weight.dims)}."
            )
        return super().infer(x, weight or TensorSpec(dims, x.dtype), *([bias] if bias else []))

    def compose(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        return self.applied(x, weight) if bias is None else self.applied(x, weight, bias)


class Pool2D(ImageLayer):
    """Pooling, by default with windows that do not overlap. `padding` is as in a convolution."""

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
            self.kernel_size = _pair(kernel_size, "kernel_size")
            self.stride = self.kernel_size if stride is None else _pair(stride, "stride")
            self.padding, self.channels_last = _padding(padding), bool(channels_last)

    @property
    def window(self) -> Window:
        return _window(self.kernel_size, self.stride, (1, 1), self.padding)

    def compose(self, x: Symbol) -> list[Symbol]:
        return self.applied(x)


class MaxPool2DOperator(Pool2D):
    """The maximum under each place of a window. Of equal ones, the first gets the gradient."""

    def general(self) -> MaxPoolOperator:
        return MaxPoolOperator(self.window)


class AvgPool2DOperator(Pool2D):
    """The mean under each place of a window, in which padding does not count."""

    def general(self) -> AveragePoolOperator:
        return AveragePoolOperator(self.window)


class SumPool2DOperator(Pool2D):
    """The sum under each place of a window."""

    def general(self) -> SumPoolOperator:
        return SumPoolOperator(self.window)


def _pair(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """A setting for two axes, or for the two ends of one. One number serves for both."""
    items = integers(value, name)
    if not isinstance(items, tuple):
        raise InputError(f"{name} must be an integer or two, not {value!r}.")
    return checked(items * 2 if len(items) == 1 else items, 2, least, name)


def _padding(value: Any) -> str | tuple[tuple[int, ...], ...]:
    if isinstance(value, str) and value in ("valid", "same"):
        return value
    axes = value if isinstance(value, list | tuple) else (value, value)
    if isinstance(value, str) or len(axes) != 2:
        raise InputError(
            'padding must be "valid", "same", a number, (rows, columns) or'
            f" ((top, bottom), (left, right)), not {value!r}."
        )
    return tuple(_pair(axis, "padding", least=0) for axis in axes)


def _window(
    kernel: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...], padding: Any
) -> Window:
    if isinstance(padding, str):
        return Window.of(kernel, strides, dilations, same="last" if padding == "same" else None)
    (top, bottom), (left, right) = padding
    return Window.of(kernel, strides, dilations, (top, left, bottom, right))
