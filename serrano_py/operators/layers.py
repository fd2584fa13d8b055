"""Layers with weights. Called on a symbol without them, they make parameters in its graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from serrano_py.core import settings
from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import promoted
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import integer
from serrano_py.core.sizes import Dim, Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, filled, glorot_uniform, scale_and_shift
from serrano_py.operators.arithmetic import RsqrtOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.elementwise import real
from serrano_py.operators.normalization import check_float

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _check_weight(name: str, given: TensorSpec | None, wanted: Dims, x: TensorSpec) -> None:
    if given is not None and not all_fit(given.dims, wanted):
        raise InputError(
            f"for an input of {show(x.dims)} the {name} must be {show(wanted)},"
            f" not {show(given.dims)}."
        )


def linear_weights(x: TensorSpec, units: Dim, bias: bool) -> list[NewWeight]:
    weight = NewWeight("weight", (x.dims[-1], units), x.dtype, glorot_uniform(x.dims[-1], units))
    return [weight, NewWeight("bias", (units,), x.dtype, filled(0))][: 1 + bias]


class FullyConnectedOperator(Composite):
    """x @ weight + bias, where the weight is (inputs, `num_units`)."""

    def __init__(self, num_units: int, bias: bool = True, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.num_units, self.bias = integer(num_units, "num_units"), bool(bias)
        if self.num_units < 1:
            raise InputError(f"FullyConnected: num_units must be at least 1, not {num_units}.")

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if len(inputs) != 1:
            return []
        check_float(self.infer(*inputs)[0])
        return linear_weights(inputs[0], self.num_units, self.bias)

    def infer(
        self, x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None
    ) -> list[TensorSpec]:
        if not x.ndim:
            raise InputError("takes at least one axis of features, not a scalar.")
        if bias is not None and not self.bias:
            raise InputError("was given a bias, but has bias=False.")
        _check_weight("weight", weight, (x.dims[-1], self.num_units), x)
        _check_weight("bias", bias, (self.num_units,), x)
        dtype = promoted(*(each.dtype for each in (x, weight, bias) if each is not None))
        return [TensorSpec((*x.dims[:-1], self.num_units), dtype)]

    def compose(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        return [x @ weight if bias is None else x @ weight + bias]


class PerChannel(Composite):
    """An operator on the statistics of each channel, which is axis 1 or the last."""

    training: bool | None
    channels_last: bool

    def _for_call(self, training: bool) -> Operator:
        return self if self.training is not None else settings.replace(self, training=training)

    def channel_axis(self, rank: int) -> int:
        return rank - 1 if self.channels_last else 1

    def moments(self, x: Symbol) -> tuple[Symbol, Symbol]:
        """Each channel's mean and variance, in shapes that broadcast against `x`."""
        axes = [axis for axis in range(x.ndim) if axis != self.channel_axis(x.ndim)]
        mean = x.mean(axes, keepdims=True)
        return mean, ((x - mean) * (x - mean)).mean(axes, keepdims=True)


class BatchNormOperator(PerChannel):
    """x normalized in each channel, times a weight, plus a bias.

    Its inputs are x, weight, bias, running mean and running variance. Training uses the batch's
    own statistics and, in a graph, moves the running ones towards them: `momentum` weights the old
    ones. `training=None` follows the call.
    """

    def __init__(
        self,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        training: bool | None = None,
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.momentum, self.epsilon = real(momentum, "momentum"), real(epsilon, "epsilon")
        self.training = None if training is None else bool(training)
        self.channels_last = bool(channels_last)

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if not inputs:
            return []
        (x,) = self.infer(*inputs[:5])
        shape = (x.dims[self.channel_axis(x.ndim)],)
        return [
            *scale_and_shift(shape, x.dtype),
            NewWeight("running_mean", shape, x.dtype, filled(0), trainable=False),
            NewWeight("running_var", shape, x.dtype, filled(1), trainable=False),
        ][len(inputs) - 1 :]

    def _running_updates(self) -> dict[int, Operator]:
        if self.training is False:
            return {}
        return {
            3 + of_variance: RunningStatisticOperator(
                of_variance, self.momentum, self.training, self.channels_last
            )
            for of_variance in (False, True)
        }

    def infer(
        self,
        x: TensorSpec,
        weight: TensorSpec | None = None,
        bias: TensorSpec | None = None,
        mean: TensorSpec | None = None,
        variance: TensorSpec | None = None,
    ) -> list[TensorSpec]:
        check_float(x)
        if x.ndim < 2:
            raise InputError(f"takes a batch of channels, not {show(x.dims)}.")
        given = {"weight": weight, "bias": bias, "mean": mean, "variance": variance}
        for name, spec in given.items():
            _check_weight(name, spec, (x.dims[self.channel_axis(x.ndim)],), x)
        return [x]

    def compose(self, x: Symbol, *vectors: Symbol) -> list[Symbol]:
        along = (-1, *[1] * (x.ndim - 1 - self.channel_axis(x.ndim)))
        wide = widen(x)
        given = [vector.astype(wide.dtype).reshape(along) for vector in vectors]
        if self.training is False and len(given) < 4:
            raise InputError("needs a weight, a bias, a mean and a variance outside training.")
        mean, variance = given[2:] if self.training is False else self.moments(wide)
        scale = RsqrtOperator()(variance + self.epsilon)
        y = (wide - mean) * (scale * given[0] if given else scale)
        return [(y + given[1] if given[1:] else y).astype(x.dtype)]


class RunningStatisticOperator(PerChannel):
    """A running mean or variance after a batch. As in ONNX, the variance is the biased one."""

    def __init__(
        self,
        of_variance: bool,
        momentum: float,
        training: bool | None,
        channels_last: bool,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.of_variance, self.momentum = bool(of_variance), real(momentum, "momentum")
        self.training, self.channels_last = training, bool(channels_last)

    def infer(self, x: TensorSpec, old: TensorSpec) -> list[TensorSpec]:
        return [old]

    def compose(self, x: Symbol, old: Symbol) -> list[Symbol]:
        if self.training is False:
            return [old]
        batch = self.moments(widen(x))[self.of_variance].reshape(-1)
        return [(widen(old) * self.momentum + batch * (1 - self.momentum)).astype(old.dtype)]
