"""Random tensors.

With a plain shape they are arrays, drawn now. With a `graph`, with a shape that has a symbol in it,
or in a branch or a loop on symbols, they are nodes, which draw again in each run and iteration.
A seed that is a symbol makes a node too, whose numbers depend only on it and on the iteration.
"""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from numpy.typing import DTypeLike

from serrano_py.core.annotations import Integers, T, TensorLike
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Result
from serrano_py.operators import distributions
from serrano_py.operators.dropout import DropoutOperator


class GraphOf(Protocol[Result]):
    """A `Graph`, spelt so that a type checker takes the result's type from it."""

    def apply(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Result]: ...


def random_uniform(
    shape: Integers[T],
    low: TensorLike[T] = 0.0,
    high: TensorLike[T] = 1.0,
    dtype: DTypeLike = "float32",
    seed: TensorLike[T] | None = None,
    *,
    graph: GraphOf[T] | None = None,
) -> T:
    """Floats that are uniform between `low` and `high`."""
    return _draw(distributions.RandomUniformOperator(shape, low, high, dtype, seed), graph)


def random_normal(
    shape: Integers[T],
    mean: TensorLike[T] = 0.0,
    scale: TensorLike[T] = 1.0,
    dtype: DTypeLike = "float32",
    seed: TensorLike[T] | None = None,
    *,
    graph: GraphOf[T] | None = None,
) -> T:
    """Floats that are normal, with this `mean` and with `scale` as their standard deviation."""
    return _draw(distributions.RandomNormalOperator(shape, mean, scale, dtype, seed), graph)


def truncated_normal(
    shape: Integers[T],
    mean: TensorLike[T] = 0.0,
    stddev: TensorLike[T] = 1.0,
    dtype: DTypeLike = "float32",
    seed: TensorLike[T] | None = None,
    *,
    graph: GraphOf[T] | None = None,
) -> T:
    """Normal floats, but only those within two standard deviations of the mean."""
    return _draw(distributions.TruncatedNormalOperator(shape, mean, stddev, dtype, seed), graph)


def glorot_uniform(
    shape: Integers[T],
    dtype: DTypeLike = "float32",
    seed: TensorLike[T] | None = None,
    *,
    graph: GraphOf[T] | None = None,
) -> T:
    """Uniform floats with the variance that suits a weight of (..., inputs, outputs)."""
    return _draw(distributions.GlorotUniformOperator(shape, dtype, seed), graph)


def random_integers(
    shape: Integers[T],
    low: TensorLike[T],
    high: TensorLike[T],
    dtype: DTypeLike = "int64",
    seed: TensorLike[T] | None = None,
    *,
    graph: GraphOf[T] | None = None,
) -> T:
    """Integers that are uniform from `low` up to `high`, which is excluded."""
    op = distributions.RandomIntegersOperator(shape, low, high, dtype, seed)
    return _draw(op.with_bounds_as_arrays(), graph)


def dropout(
    x: TensorLike[T],
    ratio: TensorLike[T] = 0.5,
    training: bool | None = None,
    seed: TensorLike[T] | None = None,
) -> tuple[T, T]:
    """x with a share `ratio` of it zeroed and the rest scaled up, and the mask of what is kept."""
    return cast(tuple[T, T], DropoutOperator(ratio, training, seed)(x))


def _draw(op: distributions.Distribution, graph: GraphOf[T] | None) -> T:
    return cast(T, op() if graph is None else op.node_in(cast(Any, graph)))
