"""Random operators, which are pure functions of a key.

Each element is a hash of its position, the node's stream and the run's draw. So there is no state
to share between threads, the hash runs on the ordinary kernels, and a gradient that needs the same
numbers again simply computes them again.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    as_dtype,
    is_float,
    widened,
)
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import Traced, integer, length_of
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators import transcendental
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.elementwise import FormulaOperator, real
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.views import checked_shape, required
from serrano_py.scalar.expression import argument, position

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

UINT64: DType = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15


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


class _OpenBody(threading.local):
    #: The graph for which this thread is building a branch or the body of a loop, if any.
    graph: Graph | None = None


_open_body = _OpenBody()


@contextlib.contextmanager
def drawing_in(graph: Graph) -> Iterator[None]:
    """Meanwhile every draw is a node of `graph`, even one that is given no symbol.

    A user's step function is called once, to build a body that runs many times. An array that it
    drew then would be the same in every iteration and every run.
    """
    outer, _open_body.graph = _open_body.graph, graph
    try:
        yield
    finally:
        _open_body.graph = outer


class RandomOperator(Composite):
    """The base of operators that draw. A graph gives each of their nodes a `stream` of its own."""

    _is_random = True
    seed: int | None = None
    stream: int | None = None
    #: How often `compute` has drawn, and what it drew last.
    _count = 0
    latest_draw: np.uint64 | None = None

    def __call__(self, *inputs: Any) -> Any:
        graph = _open_body.graph
        if graph is None or any(isinstance(x, Traced) for x in self._operands(inputs)):
            return super().__call__(*inputs)
        results = graph.apply(self, inputs)
        return results[0] if len(results) == 1 else tuple(results)

    @property
    def draw_index(self) -> int:
        """Which of a run's two draws it reads: see `graph/draws.py`."""
        return int(self.seed is None)

    def _take_seed(self, seed: int | None) -> None:
        self.seed = None if seed is None else integer(seed, "seed")

    def on_stream(self, seed: int, index: int) -> Self:
        return settings.replace(self, stream=digest(seed, index))

    def next_draw(self) -> np.uint64:
        """A new draw for a call on the operator's own tensors."""
        self._count += 1
        bits = secrets.randbits(64) if self.seed is None else digest(self.seed, self._count)
        self.latest_draw = np.uint64(bits)
        return self.latest_draw

    def own_draw(self) -> np.uint64:
        return np.uint64(secrets.randbits(64)) if self.latest_draw is None else self.latest_draw

    def uniform(self, graph: Graph, dims: Dims, dtype: DType, part: int = 0) -> Symbol:
        """Numbers strictly between 0 and 1. Each `part` is independent of the others."""
        draw = argument(0, UINT64)
        key = FormulaOperator([_mixed(draw * _GOLDEN + digest(self.stream or 0, part))])
        bits = _mixed(draw + position().astype(UINT64) * _GOLDEN)
        digits, whole = (52, INT64) if dtype == FLOAT64 else (23, INT32)
        fraction = ((bits >> (64 - digits)).astype(whole).astype(dtype) + 0.5) * 2.0**-digits
        flat = FormulaOperator([fraction], (product(dims),))(key(graph.draw(self)))
        return flat.reshape(dims)


class Distribution(RandomOperator):
    """A tensor of floats of the given shape, which `sample` fills."""

    _symbolic_settings = ("shape",)

    def _describe(self, shape: Any, dtype: Any, seed: int | None) -> None:
        self.shape, self.dtype = required(shape, "shape"), as_dtype(dtype)
        self._take_seed(seed)
        if not is_float(self.dtype):
            raise InputError(f"{self._operator_kind}: draws floats, not {self.dtype}.")

    def sample(self, graph: Graph, dtype: DType) -> Symbol:
        return self.from_uniform(self.uniform(graph, self.shape, dtype))

    def from_uniform(self, u: Symbol) -> Symbol:
        raise NotImplementedError

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec(checked_shape(self.shape), self.dtype)]

    def _infer_open(self) -> list[TensorSpec]:
        return [unknown(length_of(self.shape), self.dtype)]

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        return [self.sample(graph, widened(self.dtype)).astype(self.dtype)]


class RandomUniformOperator(Distribution):
    """Floats that are uniform between `low` and `high`."""

    def __init__(
        self,
        shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: Any = "float32",
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.low, self.high = real(low, "low"), real(high, "high")

    def from_uniform(self, u: Symbol) -> Symbol:
        return self.low + (self.high - self.low) * u


class RandomNormalOperator(Distribution):
    """Floats that are normal, with this `mean` and with `scale` as their standard deviation."""

    def __init__(
        self,
        shape: Any,
        mean: float = 0.0,
        scale: float = 1.0,
        dtype: Any = "float32",
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.mean, self.scale = real(mean, "mean"), real(scale, "scale")

    def sample(self, graph: Graph, dtype: DType) -> Symbol:
        u, v = (self.uniform(graph, self.shape, dtype, part) for part in range(2))
        normal: Symbol = np.sqrt(-2 * np.log(u)) * np.cos(2 * math.pi * v)  # Box and Muller
        return self.mean + self.scale * normal


class TruncatedNormalOperator(Distribution):
    """Normal floats, but only those within two standard deviations of the mean."""

    def __init__(
        self,
        shape: Any,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: Any = "float32",
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)
        self.mean, self.stddev = real(mean, "mean"), real(stddev, "stddev")

    def from_uniform(self, u: Symbol) -> Symbol:
        inside = (2 * u - 1) * math.erf(math.sqrt(2))
        normal = ClampOperator(-2, 2)(math.sqrt(2) * transcendental.ErfInvOperator()(inside))
        return self.mean + self.stddev * normal


class GlorotUniformOperator(Distribution):
    """Uniform floats with the variance that suits a weight of this shape.

    As in TensorFlow, the last two axes are the inputs and the outputs, and the others a window.
    """

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._describe(shape, dtype, seed)

    def from_uniform(self, u: Symbol) -> Symbol:
        *window, fan_in, fan_out = u.lengths if u.ndim > 1 else (u.lengths or (1,)) * 2
        fans = u.graph.lift(product(window) * (fan_in + fan_out)).astype(u.dtype)
        result: Symbol = (2 * u - 1) * np.sqrt(6 / fans)
        return result


class DropoutOperator(RandomOperator):
    """x with a share `ratio` of it set to 0 and the rest scaled up, and the mask of what was kept.

    Outside training it keeps everything. `training=None` follows the call.
    """

    def __init__(
        self,
        ratio: Any = 0.5,
        training: bool | None = None,
        seed: int | None = None,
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

    def infer(self, x: TensorSpec, ratio: TensorSpec | None = None) -> list[TensorSpec]:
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

    def compose(self, x: Symbol, *ratio: Symbol) -> list[Symbol]:
        if self.training is False:
            return [x, *x.record(FillOperator(x.lengths, True), [])]
        share = self._ratio([x, *ratio])
        kept = self.uniform(x.graph, x.spec.dims, FLOAT32) >= share
        return [WhereOperator()(kept, widen(x) / (1 - share), 0).astype(x.dtype), kept]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        g = upstream[0]
        if self.training is not False:
            g = WhereOperator()(outputs[1], widen(g) / (1 - self._ratio(inputs)), 0)
        return [g, None][: len(inputs)]
