"""Random tensors.

With a plain shape they are arrays, drawn now. With a `graph`, or a shape that has a symbol in it,
they are nodes, and each run draws again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from serrano_py.core.operator import Operator
from serrano_py.operators import random

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph


def random_uniform(
    shape: Any,
    low: float = 0.0,
    high: float = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    *,
    graph: Graph | None = None,
) -> Any:
    """Floats that are uniform between `low` and `high`."""
    return _draw(random.RandomUniformOperator(shape, low, high, dtype, seed), graph)


def random_normal(
    shape: Any,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    *,
    graph: Graph | None = None,
) -> Any:
    """Floats that are normal, with this `mean` and with `scale` as their standard deviation."""
    return _draw(random.RandomNormalOperator(shape, mean, scale, dtype, seed), graph)


def truncated_normal(
    shape: Any,
    mean: float = 0.0,
    stddev: float = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    *,
    graph: Graph | None = None,
) -> Any:
    """Normal floats, but only those within two standard deviations of the mean."""
    return _draw(random.TruncatedNormalOperator(shape, mean, stddev, dtype, seed), graph)


def glorot_uniform(
    shape: Any, dtype: Any = "float32", seed: int | None = None, *, graph: Graph | None = None
) -> Any:
    """Uniform floats with the variance that suits a weight of (..., inputs, outputs)."""
    return _draw(random.GlorotUniformOperator(shape, dtype, seed), graph)


def dropout(x: Any, ratio: Any = 0.5, training: bool | None = None, seed: int | None = None) -> Any:
    """x with a share `ratio` of it zeroed and the rest scaled up, and the mask of what is kept."""
    return random.DropoutOperator(ratio, training, seed)(x)


def _draw(op: Operator, graph: Graph | None) -> Any:
    return op() if graph is None else graph.apply(op, [])[0]
