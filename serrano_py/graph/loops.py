"""The loop that a condition ends, and whose carried values may grow: ONNX's Loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.containers import either
from serrano_py.core.device_arrays import on_host
from serrano_py.core.dtypes import BOOL, INT64, Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.inference import title
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body, Builder, carve
from serrano_py.graph.control import ControlFlow, Interpreter, Invocation, outside_dims
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.views import ReshapeOperator

#: The count of a loop that only its condition ends.
ENDLESS = np.iinfo(INT64).max


class LoopOperator(ControlFlow):
    """Runs `body` at most `count` times, while its condition holds.

    The inputs are the count, the first condition, the `carried` values and what the body reads
    from outside. The body takes the iteration's number and the same, less the count. It gives the
    next condition, the next carried values, and values that are stacked over the iterations.
    """

    def __init__(self, body: Body, carried: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.body, self.carried = body, carried
        self.hold(body, formals=2 + carried)

    def infer(
        self, count: TensorSpec, condition: TensorSpec, *others: TensorSpec
    ) -> list[TensorSpec]:
        for spec in (count, condition, self.body.outputs[0].spec):
            if not fits(spec.size, 1):
                raise InputError(f"a count or a condition is one value, not {show(spec.dims)}.")
        body, captured = self.body, others[self.carried :]
        finals = []
        for x, y in zip(body.inputs[2 : 2 + self.carried], body.outputs[1:], strict=False):
            # An open length is known only if an iteration leaves it as it was.
            lengths = zip(x.spec.dims, y.spec.dims, outside_dims(body, x, others), strict=True)
            dims = [a if isinstance(a, int) else own if a == b else None for a, b, own in lengths]
            finals.append(x.spec.with_dims(dims))
        stacked = body.outputs[1 + self.carried :]
        return finals + [
            TensorSpec([None, *outside_dims(body, y, captured)], y.dtype) for y in stacked
        ]

    def most_iterations(self, *inputs: Array) -> int:
        return int(inputs[0].item())

    def interpret(self, count: Array, condition: Array, *others: Array) -> Interpreter:
        carried, captured = list(others[: self.carried]), others[self.carried :]
        stacked = self.body.outputs[1 + self.carried :]
        rows: list[list[Array]] = [[] for _ in stacked]
        for number in range(count.item()):
            if not condition.item():
                break
            arguments = [np.array(number, INT64), np.array(True), *carried, *captured]
            condition, *results = yield Invocation(self.body, arguments, number + 1)
            carried = results[: self.carried]
            for row, value in zip(rows, results[self.carried :], strict=True):
                if row and value.shape != row[0].shape:
                    raise InputError(
                        f"cannot stack an iteration's {value.shape} on {row[0].shape}."
                    )
                row.append(on_host(value))
        specs = [TensorSpec(array.shape, BOOL) for array in captured]
        shapes = ([dim or 0 for dim in outside_dims(self.body, y, specs)] for y in stacked)
        return carried + [
            np.stack(row) if row else np.empty((0, *shape), y.dtype)  # type: ignore[type-var]
            for row, y, shape in zip(rows, stacked, shapes, strict=True)
        ]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        raise ModelError(
            f"{title(self)} has no gradient, as data decides how often it repeats: use F.scan, or"
            " F.stop_gradient on its results."
        )


def loop(
    count: Symbol,
    condition: Symbol,
    initial: Sequence[Symbol],
    step: Callable[..., Sequence[Any]],
    label: str | None = None,
) -> Sequence[Symbol]:
    """A loop whose body is what `step(number, condition, *carried)` builds."""
    graph, specs = count.graph, [x.spec for x in initial]
    for attempt in itertools.count():
        # If an iteration changes a carried value's length, that is opened and we build again.
        formals = [TensorSpec((), INT64), TensorSpec((), BOOL), *specs]
        (body,), captured = carve(graph, [step], formals)
        if len(body.outputs) <= len(specs):
            raise InputError("its body must give a condition, and each carried value.")
        joined = [
            _joined(spec, y.spec, attempt) for spec, y in zip(specs, body.outputs[1:], strict=False)
        ]
        if joined == specs:
            break
        specs = joined
    op = LoopOperator(body, len(specs), operator_label=label)
    return graph.apply(op, [count, condition, *initial, *captured])


def while_loop(
    graph: Graph, holds: Callable[..., Any], step: Builder, initial: Sequence[Symbol]
) -> Sequence[Symbol]:
    """A loop of `step(*carried)`, for as long as `holds(*carried)` is nonzero."""

    def condition(carried: Sequence[Symbol]) -> Symbol:
        going = graph.lift(holds(*carried))
        if not fits(going.spec.size, 1):
            raise InputError(f"The condition of while_loop must be one value, not {going.shape}.")
        as_scalar = ReshapeOperator((), operator_label="condition of while_loop")
        return (as_scalar(going) if going.ndim else going).astype(BOOL)

    def body(number: Symbol, going: Symbol, *carried: Symbol) -> list[Symbol]:
        results = step(*carried)
        return [condition(results), *results]

    return loop(graph.lift(ENDLESS), condition(initial), initial, body)


def _joined(before: TensorSpec, after: TensorSpec, attempt: int) -> TensorSpec:
    joined = either(before, after)
    if joined is None:
        raise InputError(f"an iteration changes a carried value from {before} to {after}.")
    return joined.with_dims([None] * joined.ndim) if attempt and joined != before else joined
