"""Random operators, which are pure functions of a key.

Each element is a hash of its position, the node's stream and the run's draw. So there is no state
to share between threads, the hash runs on the ordinary kernels, and a gradient that needs the same
numbers again simply computes them again. A traced seed stands in for both the stream and the run.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import all_fit, broadcast, fits, show
from serrano_py.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    as_dtype,
    is_float,
    is_integer,
    widened,
)
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import OPERAND, Item, Traced, integer, length_of
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators import transcendental
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.elementwise import FormulaOperator, real
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.requirements import require
from serrano_py.operators.views import checked_shape, required
from serrano_py.scalar.expression import Scalar, argument, position

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

UINT64: DType = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15
_LOW_HALF = 2**32 - 1
#: The index of the draw that tells only the iteration numbers (`graph/draws.py`).
ITERATIONS = 2

#: Applies an operator to inputs, as `Graph.apply` and `Traced.record` do.
Record = Callable[[Operator, Sequence[Any]], Sequence[Any]]


def _mixed(x: Any) -> Any:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def draw_of_iteration(draw: Any, number: Any) -> Any:
    """The draw for a loop's body. Both are uint64: NumPy arrays, or the values of a kernel."""
    return _mixed(_mixed(draw) + number * _GOLDEN)


def digest(*numbers: int) -> int:
    """64 well-mixed bits that depend on all the numbers."""
    return int(np.random.SeedSequence([n % 2**128 for n in numbers]).generate_state(1, UINT64)[0])


@dataclass(frozen=True)
class _Destination:
    """Where draws go, and how: see `drawing_in`."""

    graph: Graph | None = None
    pure_seeds: bool = False
    wrap: Callable[[Symbol], Any] | None = None

    def wrapped(self, result: Any) -> Any:
        if self.wrap is None or getattr(result, "graph", None) is not self.graph:
            return result
        return self.wrap(result)


class _Building(threading.local):
    #: That of the traced function, the branch or the loop's body that this thread is building.
    destination = _Destination()


_building = _Building()


@contextlib.contextmanager
def drawing_in(
    graph: Graph, *, pure_seeds: bool = False, wrap: Callable[[Symbol], Any] | None = None
) -> Iterator[None]:
    """Meanwhile every draw is a node of `graph`, even one that is given no symbol.

    A user's step function is called once, to build a body that runs many times. An array that it
    drew then would be the same in every iteration and every run.

    With `pure_seeds`, an int seed draws what a symbol of that value would. Each result in `graph`
    is passed through `wrap`, unless the draw names its graph. Inner blocks inherit both.
    """
    outer = _building.destination
    _building.destination = _Destination(graph, pure_seeds or outer.pure_seeds, wrap or outer.wrap)
    try:
        yield
    finally:
        _building.destination = outer


def _is_tensor(setting: Any) -> bool:
    return isinstance(setting, Traced | np.ndarray)


def _number_or_tensor(value: Any, name: str, number: Callable[[Any, str], Any]) -> Any:
    """A setting that may vary from element to element. `number` checks one that does not."""
    if settings.is_pending(value):
        return value
    return np.asarray(value) if np.size(value) != 1 else number(np.asarray(value).item(), name)


def _as_word(seed: int) -> Array:
    """The uint64 that a cast makes of `seed`. One that no dtype holds is hashed, and not cut."""
    return np.array(seed % 2**64 if -(2**63) <= seed < 2**64 else digest(seed), UINT64)


class RandomOperator(Composite):
    """The base of operators that draw.

    A graph gives each of their nodes a `stream` of its own, unless its seed is traced. That seed
    is the node's last input before any fed setting, and takes the place of the stream and the run.
    """

    _is_random = True
    #: The settings that become inputs if they are tensors, in the order of those inputs.
    _operand_settings: ClassVar[tuple[str, ...]] = ("seed",)
    #: Keeps apart what different distributions draw from one traced seed. Files depend on it.
    _salt: ClassVar[int] = 0
    #: An int, None, something traced or, in a node, `OPERAND`.
    seed: Any = None
    stream: int | None = None
    #: How often `compute` has drawn, and what it drew last.
    _count = 0
    latest_draw: np.uint64 | None = None

    def __call__(self, *inputs: Any) -> Any:
        destination = _building.destination
        traced = next((x for x in self._operands(inputs) if isinstance(x, Traced)), None)
        if traced is not None:
            results = self.add_nodes(traced.record, inputs, destination.pure_seeds)
        elif destination.graph is not None:
            results = self.add_nodes(destination.graph.apply, inputs, destination.pure_seeds)
        elif self._holds_tensors():
            results = self.add_nodes(engine().call, inputs, pure_seeds=False)
            self._count += 1  # a copy has drawn
        else:
            return super().__call__(*inputs)
        results = [*map(destination.wrapped, results)]
        return results[0] if len(results) == 1 else tuple(results)

    def _operands(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return super()._operands((*inputs, *(getattr(self, n) for n in self._operand_settings)))

    def _holds_tensors(self) -> bool:
        """Whether a setting has yet to be moved to the inputs."""
        return any(map(_is_tensor, self._operands(())))

    def add_nodes(self, record: Record, inputs: Sequence[Any], pure_seeds: bool) -> Sequence[Any]:
        """The results of this call, by operators whose settings hold no tensors."""
        given = {name: getattr(self, name) for name in self._operand_settings}
        moved = {name: value for name, value in given.items() if _is_tensor(value)}
        if pure_seeds and isinstance(self.seed, int):
            moved["seed"] = _as_word(self.seed)
        op = settings.replace(self, **dict.fromkeys(moved, OPERAND)) if moved else self
        return record(op, [*inputs, *moved.values()])

    def with_operands(self, inputs: Sequence[Item]) -> tuple[Self, Sequence[Item]]:
        """A copy whose `OPERAND` settings hold the last of a node's `inputs`, and the others."""
        names = [name for name in self._operand_settings if getattr(self, name) is OPERAND]
        if (count := len(inputs) - len(names)) < 0:
            raise InputError(f"takes its {' and '.join(names)} as inputs, and has {len(inputs)}.")
        operands = dict(zip(names, inputs[count:], strict=True))
        return settings.replace(self, **operands), inputs[:count]

    def _checked(self, inputs: Sequence[TensorSpec]) -> tuple[Self, Sequence[TensorSpec]]:
        """`with_operands` for specs, which refuses a seed that is not one integer."""
        if self._holds_tensors():
            raise InputError("a setting is a symbol or an array, so call the operator to draw.")
        op, data = self.with_operands(inputs)
        if isinstance(op.seed, TensorSpec) and (op.seed.ndim or not is_integer(op.seed.dtype)):
            raise InputError(f"a seed is one integer, not {op.seed.dtype} {show(op.seed.dims)}.")
        return op, data

    @property
    def has_traced_seed(self) -> bool:
        return settings.is_pending(self.seed)

    @property
    def draw_index(self) -> int:
        """Which of a run's three draws it reads: see `graph/draws.py`."""
        return ITERATIONS if self.has_traced_seed else int(self.seed is None)

    def _take_seed(self, seed: Any) -> None:
        self.seed = None if seed is None else integer(seed, "seed")

    def on_stream(self, seed: int, index: int) -> Self:
        return settings.replace(self, stream=digest(seed, index))

    def next_draw(self) -> np.uint64:
        """A new draw for a call on the operator's own tensors."""
        if self.has_traced_seed:
            raise InputError(f"{self._operator_kind}: its seed is a symbol, so call it to draw.")
        self._count += 1
        bits = secrets.randbits(64) if self.seed is None else digest(self.seed, self._count)
        self.latest_draw = np.uint64(bits)
        return self.latest_draw

    def own_draw(self) -> np.uint64:
        if self.latest_draw is not None:
            return self.latest_draw
        return np.uint64(0 if self.has_traced_seed else secrets.randbits(64))

    def _key(self, graph: Graph, part: int) -> Symbol:
        draw = argument(0, UINT64)
        if not self.has_traced_seed:
            key = _mixed(draw * _GOLDEN + digest(self.stream or 0, part))
            return FormulaOperator([key])(graph.draw(self))
        seed = argument(1, self.seed.dtype).astype(UINT64)
        key = _mixed(_mixed(seed * _GOLDEN + digest(self._salt, part)) + draw)
        result: Symbol = FormulaOperator([key])(graph.draw(self), self.seed)
        return result

    def _hashed(
        self, graph: Graph, dims: Dims, part: int, convert: Callable[[Scalar], Scalar]
    ) -> Symbol:
        """What `convert` makes of 64 random bits for each element."""
        bits = _mixed(argument(0, UINT64) + position().astype(UINT64) * _GOLDEN)
        flat = FormulaOperator([convert(bits)], (product(dims),))(self._key(graph, part))
        return flat.reshape(dims)

    def uniform(self, graph: Graph, dims: Dims, dtype: DType, part: int = 0) -> Symbol:
        """Numbers strictly between 0 and 1. Each `part` is independent of the others."""
        digits, whole = (52, INT64) if dtype == FLOAT64 else (23, INT32)

        def fraction(bits: Scalar) -> Scalar:
            return ((bits >> (64 - digits)).astype(whole).astype(dtype) + 0.5) * 2.0**-digits

        return self._hashed(graph, dims, part, fraction)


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

    def node_in(self, graph: Graph) -> Any:
        """A draw that is a node of `graph`."""
        destination = _building.destination
        pure_seeds = destination.pure_seeds and graph is destination.graph
        return self.add_nodes(graph.apply, [], pure_seeds)[0]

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
        if not any(map(_is_tensor, self._parameters())):
            return super().add_nodes(record, inputs, pure_seeds)
        unit = dict(zip(self._location_and_scale, (0.0, 1.0), strict=True))
        standard = settings.replace(self, dtype=widened(self.dtype), _output_type=None, **unit)
        (draws,) = standard.add_nodes(record, inputs, pure_seeds)
        given = (x if _is_tensor(x) else np.array(x, FLOAT64) for x in self._parameters())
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
            graph.constant(_as_word(bound % 2**64)) if isinstance(bound, int) else bound
            for bound in (self.low, self.high)
        )
        low = low.astype(UINT64)
        for holds, problem in self._conditions():
            low = require(low, holds, problem)
        # The count may be 2 ** 64, which fits only as upper * 2 ** 32 + lower.
        last = high.astype(UINT64) - low - 1
        upper, lower = last >> 32, (last & _LOW_HALF) + 1
        carry = graph.constant(_as_word(0))
        for word in words:
            carry = word * upper + (carry >> 32) + ((word * lower + (carry & _LOW_HALF)) >> 32)
        return (low + carry).astype(self.dtype)


class DropoutOperator(RandomOperator):
    """x with a share `ratio` of it set to 0 and the rest scaled up, and the mask of what was kept.

    Outside training it keeps everything. `training=None` follows the call.
    """

    _salt = 5

    def __init__(
        self,
        ratio: Any = 0.5,
        training: bool | None = None,
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.ratio = ratio if ratio is None or isinstance(ratio, Traced) else real(ratio, "ratio")
        self.training = None if training is None else bool(training)
        self._take_seed(seed)
        if isinstance(self.ratio, int | float) and not 0 <= self.ratio < 1:
            raise InputError(f"Dropout: the ratio must be at least 0 and below 1, not {ratio}.")

    def __call__(self, *inputs: Any) -> Any:
        if isinstance(self.ratio, Traced):  # it shapes nothing, so it is simply a second input
            return settings.replace(self, ratio=None)(*inputs, self.ratio)
        return super().__call__(*inputs)

    def _for_call(self, training: bool) -> Operator:
        return self if self.training is not None else settings.replace(self, training=training)

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        _, data = self._checked([x, *others])
        inference.check_count(self.compose, len(data))
        ratio = data[1] if data[1:] else None
        check_float(x)
        if (ratio is None) == (self.ratio is None):
            raise InputError(
                "takes its ratio either as a setting or, with ratio=None, as an input."
            )
        if ratio is not None and not fits(ratio.size, 1):
            raise InputError(f"the ratio must be one number, not {show(ratio.dims)}.")
        return [x, TensorSpec(x.dims, BOOL)]

    def _ratio(self, inputs: Sequence[Symbol]) -> Any:
        return inputs[1].reshape(()).astype(widened(inputs[0].dtype)) if inputs[1:] else self.ratio

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        op, data = self.with_operands(inputs)
        return op.compose(*data)

    def compose(self, x: Symbol, ratio: Symbol | None = None) -> list[Symbol]:
        if self.training is False:
            return [x, *x.record(FillOperator(x.lengths, True), [])]
        share = self._ratio([x] if ratio is None else [x, ratio])
        kept = self.uniform(x.graph, x.spec.dims, FLOAT32) >= share
        return [WhereOperator()(kept, widen(x) / (1 - share), 0).astype(x.dtype), kept]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        g = upstream[0]
        if self.training is not False:
            share = self._ratio(self.with_operands(inputs)[1])
            g = WhereOperator()(outputs[1], widen(g) / (1 - share), 0)
        return [g, *[None] * (len(inputs) - 1)]
