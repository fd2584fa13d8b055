"""Vectorization (vmap): a function of one row, applied to all the rows at once.

The function is traced once, on a symbol for one row. `interpreter.py` then adds each of its nodes
to the graph again, for the whole batch, by the batching rules in `rules.py` and `indexing.py`.
`nodes.py` holds what a rule is given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from serrano_py.core.assumptions import fits, show
from serrano_py.core.errors import InputError
from serrano_py.graph.bodies import carve
from serrano_py.graph.graph import graph_of
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.vectorizing.interpreter import RaggedError, batched_body, row_by_row
from serrano_py.graph.vectorizing.nodes import Batch
from serrano_py.operators.random import drawing_in
from serrano_py.operators.requirements import require

_UNEQUAL = "vmap: the mapped axes must have one length"


def vectorized(function: Callable[..., Sequence[Symbol]], xs: Sequence[Symbol]) -> list[Symbol]:
    """The results of `function(*rows)` for each row of the `xs`, stacked along a new first axis.

    The function is called once, and may read any other value of the graph.
    """
    graph = graph_of(xs)
    xs, are_equal = _with_one_length(xs)
    with drawing_in(graph):
        (body,), captured = carve(
            graph, [function], [x.spec.with_dims(x.spec.dims[1:]) for x in xs]
        )
    batch, arguments = Batch(xs[0]), [*xs, *captured]
    try:
        results = [*map(batch.stacked, batched_body(batch, body, arguments), body.outputs)]
    except RaggedError:
        results = row_by_row(batch, body, arguments)
    return [require(y, are_equal, f"{_UNEQUAL}.") for y in results]


def _with_one_length(xs: Sequence[Symbol]) -> tuple[list[Symbol], Symbol | bool]:
    """The `xs` with the same size for their first axes, and whether their lengths are equal.

    Open axes with different names can be compared only in a run. Without that check, a length of 1
    would broadcast against the others.
    """
    if not all(x.ndim for x in xs):
        raise InputError("vmap: a scalar has no axis to map over.")
    model = next((x for x in xs if isinstance(x.spec.dims[0], int)), xs[0])
    if not all(fits(x.spec.dims[0], model.spec.dims[0]) for x in xs):
        raise InputError(f"{_UNEQUAL}, not {' and '.join(show(x.spec.dims[0]) for x in xs)}.")
    results, are_equal = list(xs), True
    for index, x in enumerate(xs):
        if x.spec.dims[0] != model.spec.dims[0]:
            is_equal = x.lengths[0] == (size := Batch(model).size)
            results[index] = require(x, is_equal, f"{_UNEQUAL}.").reshape(size, *x.lengths[1:])
            are_equal = is_equal & are_equal
    return results, are_equal
