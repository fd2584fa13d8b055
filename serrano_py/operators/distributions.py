"""Tensors of random numbers, by their distributions. `random.py` has the bits that they use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import all_fit, broadcast, show
from serrano_py.core.dtypes import FLOAT64, INT64, DType, as_dtype, is_float, is_integer, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import integer, length_of
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators import transcendental
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import real
from serrano_py.operators.random import UINT64, RandomOperator, Record, as_word, is_tensor
from serrano_py.operators.requirements import require
from serrano_py.operators.views import checked_shape, required

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

_LOW_HALF = 2**32 - 1


class Distribution(RandomOperator):
    """A tensor of the given shape, which `sample` fills."""

    _symbolic_settings = ("shape",)

    def _describe(self, shape: Any, dtype: Any, seed: Any) -> None:
        self.shape, self.dtype = required(shape, "shape"), as_dtype(dtype)
        self._take_seed(seed)
        self._check_dtype()

    def _check_dtype(self) -> None:
        if not is_float(self.dtype):
            raise InputError(f"{self._operator_kind}: draws floats, not {self.dtype}.")

    def sample(self, graph: Graph, dtype: DType) -> Symbol:
        return self.from_uniform(self.uniform(graph, self.shape, dtype))

    def from_uniform(self, u: Symbol) -> Symbol:
        raise NotImplementedError

    def _checked(self, inputs: Sequence[TensorSpec]) -> tuple[Self, Sequence[TensorSpec]]:
        op, data = super()._checked(inputs)
        if data:
            raise InputError(f"takes {len(inputs) - len(data)} inputs, not {len(inputs)}.")
        return op, data

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        self._checked(inputs)
        return [TensorSpec(checked_shape(self.shape), self.dtype)]

    def _infer_open(self, *inputs: TensorSpec) -> list[TensorSpec]:
        self._checked(inputs)
        return [unknown(length_of(self.shape), self.dtype)]

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        op, _ = self.with_operands(inputs)
        return [op.sample(graph, widened(self.dtype)).astype(self.dtype)]


def _check_broadcasts(setting: Dims, shape: Dims) -> None:
    """A setting must not widen the result, whose elements would then share their draws."""
    if len(setting) > len(shape) or not all_fit(broadcast(setting, shape), shape):
        raise InputError(f"a setting of the shape {show(setting)} does not fit in {show(shape)}.")


def _number_or_tensor(value: Any, name: str, number: Callable[[Any, str], Any]) -> Any:
    """A setting that may vary from element to element. `number` checks one that does not."""
    if settings.is_pending(value):
        return value
    return np.asarray(value) if np.size(value) != 1 else number(np.asarray(value).item(), name)


def _reals(value: Any, name: str) -> Any:
    return _number_or_tensor(value, name, real)


class RescaleOperator(Composite):
    """`start + scale * draws` in `dtype`. If `is_range`, its last input is `start + scale`."""

    def __init__(self, dtype: Any, is_range: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.dtype, self.is_range = as_dtype(dtype), bool(is_range)

    def infer(self, draws: TensorSpec, start: TensorSpec, scale: TensorSpec) -> list[TensorSpec]:
        for setting in (start, scale):
            _check_broadcasts(setting.dims, draws.dims)
        return [TensorSpec(draws.dims, self.dtype)]

    def compose(self, draws: Symbol, start: Symbol, scale: Symbol) -> list[Symbol]:
        if self.is_range:  # in float64, as the difference of two Python numbers is
            scale = scale.astype(FLOAT64) - start.astype(FLOAT64)
        return [(start.astype(draws.dtype) + scale.astype(draws.dtype) * draws).astype(self.dtype)]


class LocationScale(Distribution):
    """A distribution whose two settings shift and stretch a standard one.

    If either is a tensor, that is done by a node of its own. The gradient by them then reads the
    standard draw as it would any other value, and so sees the same numbers in every runtime.
    """

    _location_and_scale: ClassVar[tuple[str, str]]
    _is_range: ClassVar[bool] = False

    def _parameters(self) -> list[Any]:
        return [getattr(self, name) for name in self._location_and_scale]

    def _operands(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return super()._operands((*inputs, *self._parameters()))

    def add_nodes(self, record: Record, inputs: Sequence[Any], pure_seeds: bool) -> Sequence[Any]:
        if not any(map(is_tensor, self._parameters())):
            return super().add_nodes(record, inputs, pure_seeds)
        unit = dict(zip(self._location_and_scale, (0.0, 1.0), strict=True))
        standard = settings.replace(self, dtype=widened(self.dtype), _output_type=None, **unit)
        (draws,) = standard.add_nodes(record, inputs, pure_seeds)
        given = (x if is_tensor(x) else np.array(x, FLOAT64) for x in self._parameters())
        rescale = RescaleOperator(self.dtype, self._is_range, output_type=self.output_type)
        return record(rescale, [draws, *given])


class RandomUniformOperator(LocationScale):
    """Floats that are uniform between `low` and `high`."""

    _location_and_scale, _is_range, _salt = ("low", "high"), True, 1

    def __init__(
        self,
        shape: Any,
        low: Any = 0.0,
        high: Any = 1.0,
        dtype: Any = "float32",
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.low, self.high = _reals(low, "low"), _reals(high, "high")

    def from_uniform(self, u: Symbol) -> Symbol:
        result: Symbol = self.low + (self.high - self.low) * u
        return result


class RandomNormalOperator(LocationScale):
    """Floats that are normal, with this `mean` and with `scale` as their standard deviation."""

    _location_and_scale, _salt = ("mean", "scale"), 2

    def __init__(
        self,
        shape: Any,
        mean: Any = 0.0,
        scale: Any = 1.0,
        dtype: Any = "float32",
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.mean, self.scale = _reals(mean, "mean"), _reals(scale, "scale")

    def sample(self, graph: Graph, dtype: DType) -> Symbol:
        u, v = (self.uniform(graph, self.shape, dtype, part) for part in range(2))
        normal: Symbol = np.sqrt(-2 * np.log(u)) * np.cos(2 * math.pi * v)  # Box and Muller
        result: Symbol = self.mean + self.scale * normal
        return result


class TruncatedNormalOperator(LocationScale):
    """Normal floats, but only those within two standard deviations of the mean."""

    _location_and_scale, _salt = ("mean", "stddev"), 3

    def __init__(
        self,
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = "float32",
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.mean, self.stddev = _reals(mean, "mean"), _reals(stddev, "stddev")

    def from_uniform(self, u: Symbol) -> Symbol:
        inside = (2 * u - 1) * math.erf(math.sqrt(2))
        normal = ClampOperator(-2, 2)(math.sqrt(2) * transcendental.ErfInvOperator()(inside))
        result: Symbol = self.mean + self.stddev * normal
        return result


class GlorotUniformOperator(Distribution):
    """Uniform floats with the variance that suits a weight of this shape.

    As in TensorFlow, the last two axes are the inputs and the outputs, and the others a window.
    """

    _salt = 4

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)

    def from_uniform(self, u: Symbol) -> Symbol:
        *window, fan_in, fan_out = u.lengths if u.ndim > 1 else (u.lengths or (1,)) * 2
        fans = u.graph.lift(product(window) * (fan_in + fan_out)).astype(u.dtype)
        result: Symbol = (2 * u - 1) * np.sqrt(6 / fans)
        return result


class RandomIntegersOperator(Distribution):
    """Integers that are uniform from `low` up to `high`, which is excluded."""

    _operand_settings, _salt = ("low", "high", "seed"), 6

    def __init__(
        self,
        shape: Any,
        low: Any,
        high: Any,
        dtype: Any = "int64",
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.low = _number_or_tensor(low, "low", integer)
        self.high = _number_or_tensor(high, "high", integer)
        if isinstance(self.low, int) and isinstance(self.high, int):
            for holds, problem in self._conditions():
                if not holds:
                    raise InputError(f"{self._operator_kind}: {problem} Got {low} and {high}.")

    def _check_dtype(self) -> None:
        if self.dtype.kind not in "iu":
            raise InputError(f"{self._operator_kind}: draws integers, not {self.dtype}.")

    def with_bounds_as_arrays(self) -> Self:
        """A copy whose bounds will be inputs, so that one kernel serves every range."""
        bounds = {"low": self.low, "high": self.high}
        fitting = {k: n for k, n in bounds.items() if isinstance(n, int) and abs(n) < 2**63}
        return settings.replace(self, **{k: np.array(n, INT64) for k, n in fitting.items()})

    def _conditions(self) -> list[tuple[Any, str]]:
        least, end = int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max) + 1
        outside = f"low and high must be from {least} to {end} for {self.dtype}."
        return [
            (self.low < self.high, "low must be below high, which is never drawn."),
            (self.low >= least, outside),
            (self.high <= end, outside),
        ]

    def _checked(self, inputs: Sequence[TensorSpec]) -> tuple[Self, Sequence[TensorSpec]]:
        op, data = super()._checked(inputs)
        for bound in op._bound_specs():
            if not is_integer(bound.dtype):
                raise InputError(f"low and high must be integers, not {bound.dtype}.")
        return op, data

    def _bound_specs(self) -> list[TensorSpec]:
        return [bound for bound in (self.low, self.high) if isinstance(bound, TensorSpec)]

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        (result,) = super().infer(*inputs)
        for bound in self.with_operands(inputs)[0]._bound_specs():
            _check_broadcasts(bound.dims, result.dims)
        return [result]

    def sample(self, graph: Graph, dtype: DType) -> Symbol:
        first, second = (self._hashed(graph, self.shape, part, lambda x: x) for part in range(2))
        return self.from_words([first & _LOW_HALF, first >> 32, second & _LOW_HALF, second >> 32])

    def from_words(self, words: Sequence[Symbol]) -> Symbol:
        """`low + floor(u * (high - low))`, where `words` are the digits of u in base 2 ** 32.

        The product is a long multiplication, from the least significant word on, which keeps only
        the carry. With four words no integer's probability is off by more than 2 ** -64 of itself,
        so nothing has to be rejected and drawn again. Signed bounds wrap round in uint64.
        """
        graph = words[0].graph
        low, high = (
            graph.constant(as_word(bound % 2**64)) if isinstance(bound, int) else bound
            for bound in (self.low, self.high)
        )
        low = low.astype(UINT64)
        for holds, problem in self._conditions():
            low = require(low, holds, problem)
        # The count may be 2 ** 64, which fits only as upper * 2 ** 32 + lower.
        last = high.astype(UINT64) - low - 1
        upper, lower = last >> 32, (last & _LOW_HALF) + 1
        carry = graph.constant(as_word(0))
        for word in words:
            carry = word * upper + (carry >> 32) + ((word * lower + (carry & _LOW_HALF)) >> 32)
        return (low + carry).astype(self.dtype)
