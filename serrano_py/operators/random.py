"""The base of the random operators, which are pure functions of a key.

Each element is a hash of its position, the node's stream and the run's draw. So there is no state
to share between threads, the hash runs on the ordinary kernels, and a gradient that needs the same
numbers again simply computes them again. A traced seed stands in for both the stream and the run.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import show
from serrano_py.core.dtypes import FLOAT64, INT32, INT64, Array, DType, is_integer
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import OPERAND, Item, Traced, integer
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.scalar.expression import Scalar, argument, position

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

UINT64: DType = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15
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


def is_tensor(setting: Any) -> bool:
    return isinstance(setting, Traced | np.ndarray)


def as_word(seed: int) -> Array:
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
        return any(map(is_tensor, self._operands(())))

    def add_nodes(self, record: Record, inputs: Sequence[Any], pure_seeds: bool) -> Sequence[Any]:
        """The results of this call, by operators whose settings hold no tensors."""
        given = {name: getattr(self, name) for name in self._operand_settings}
        moved = {name: value for name, value in given.items() if is_tensor(value)}
        if pure_seeds and isinstance(self.seed, int):
            moved["seed"] = as_word(self.seed)
        op = settings.replace(self, **dict.fromkeys(moved, OPERAND)) if moved else self
        return record(op, [*inputs, *moved.values()])

    def node_in(self, graph: Graph) -> Any:
        """A draw that is a node of `graph`."""
        destination = _building.destination
        pure_seeds = destination.pure_seeds and graph is destination.graph
        return self.add_nodes(graph.apply, [], pure_seeds)[0]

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
