"""The loop over the first axis of tensors, whose shapes are all known before it begins."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar, Unpack

import numpy as np

from serrano_py.core import sizes
from serrano_py.core.assumptions import all_fit, fits, is_equal, show
from serrano_py.core.device_arrays import on_host
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.inference import spec_of
from serrano_py.core.operator import Gradients, Options, Symbols, label_of
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body, Builder, carve
from serrano_py.graph.control import ControlFlow, IfOperator, Interpreter, Invocation, outside_dims
from serrano_py.graph.editing import connect
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.scan_gradients import scan_gradients
from serrano_py.graph.shadows import Cargoes, Layout, Shadowed, body_with_shadows
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.operators.creation import ShapeOperator
from serrano_py.operators.views import IdentityOperator

Item = TypeVar("Item")


class Pruned(NamedTuple):
    """A smaller scan, and the indices that its inputs and outputs had in the whole one."""

    operator: ScanOperator
    inputs: list[int]
    outputs: list[int]


class ScanOperator(ControlFlow):
    """Runs `body` once for each row of the scanned inputs, from the last row if `reverse`.

    The inputs are the `carried` values, the `scanned` ones, and what the body reads from outside.
    The body takes the same, with one row of each scanned value. It gives the next carried values,
    which keep their shapes and dtypes, and then values that are stacked in the order of the rows.

    The outputs at the indices in `ragged` may have another shape in each iteration. They are padded
    with zeros, and the output after each holds its rows' own shapes.

    One that `is_map` stands for a vmap, whose rows are no iterations of the user's. A draw with a
    traced seed, which depends on the iteration of each loop around it, therefore ignores this one.
    """

    def __init__(
        self,
        body: Body,
        carried: int,
        scanned: int,
        reverse: bool = False,
        ragged: Sequence[int] = (),
        is_map: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.body, self.carried, self.scanned, self.reverse = body, carried, scanned, bool(reverse)
        self.ragged, self.is_map = tuple(ragged), is_map
        self.hold(body, formals=carried + scanned)

    def split(self, inputs: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """The carried, the scanned and the captured among the node's or the body's inputs."""
        end = self.carried + self.scanned
        return list(inputs[: self.carried]), list(inputs[self.carried : end]), list(inputs[end:])

    def takes(self, inputs: Sequence[Symbol]) -> bool:
        """Whether these have the dtypes that the body was built for."""
        return [x.dtype for x in inputs] == [x.dtype for x in self.body.inputs]

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        initial, xs, captured = self.split(inputs)
        arguments = [*initial, *rows_of(xs), *captured]
        results = self._results_for(arguments)
        for before, after in zip(initial, results, strict=False):
            check_carried(before, after)
        return initial + [y.with_dims([xs[0].dims[0], *y.dims]) for y in results[self.carried :]]

    def _results_for(self, arguments: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The body's outputs, inferred again. A length that data decides is unknown."""
        graph = Graph()
        results = self.body.inline(graph, [graph.placeholder(spec) for spec in arguments])
        given = {atom for spec in arguments for dim in spec.dims for atom in sizes.atoms_of(dim)}
        return [
            y.spec.with_dims(
                # A length that was captured as a number is known only to the body as it was built.
                dim if given.issuperset(sizes.atoms_of(dim)) else built
                for dim, built in zip(
                    y.spec.dims, outside_dims(self.body, own, arguments), strict=False
                )
            )
            for y, own in zip(results, self.body.outputs, strict=True)
        ]

    def most_iterations(self, *inputs: Array) -> int:
        return int(inputs[self.carried].shape[0])

    def interpret(self, *inputs: Array) -> Interpreter:
        carried, given, captured = self.split(inputs)
        xs = [on_host(x) for x in given]
        stacks: list[Array] = []
        for index in range(len(xs[0]))[:: -1 if self.reverse else 1]:
            # A row's draws go by its index, whichever way the scan goes.
            arguments = [*carried, *(x[index, ...] for x in xs), *captured]
            results = yield Invocation(self.body, arguments, index + 1)
            for before, after in zip(carried, results, strict=False):
                if before.shape != after.shape:
                    check_carried(spec_of(before), spec_of(after))
            carried, rows = results[: self.carried], results[self.carried :]
            stacks = stacks or [np.zeros((len(xs[0]), *y.shape), y.dtype) for y in rows]
            for position, (stack, y) in enumerate(zip(stacks, rows, strict=True)):
                if self.carried + position in self.ragged:
                    stack = stacks[position] = _with_room_for(y.shape, stack)
                elif y.shape != stack.shape[1:]:
                    raise InputError(f"cannot stack an iteration's {y.shape} on {stack.shape[1:]}.")
                stack[index, ...][tuple(map(slice, y.shape))] = on_host(y)
        if not len(xs[0]):
            specs = self.infer(*map(spec_of, inputs))[self.carried :]
            stacks = [
                np.empty([n if type(n) is int else 0 for n in y.dims], y.dtype) for y in specs
            ]
        return carried + stacks

    def decided(self, inputs: Sequence[Symbol]) -> list[Symbol] | None:
        initial, xs, captured = self.split(inputs)
        rows_of([x.spec for x in xs])
        if self._is_random or not is_equal(xs[0].spec.dims[0], 1):
            return None
        rows = [x.reshape(x.spec.dims[1:]) for x in xs]
        results = self.body.inline(xs[0].graph, [*initial, *rows, *captured])
        for before, after in zip(initial, results, strict=False):
            check_carried(before.spec, before.spec.with_dims(after.spec.dims))
        return results[: self.carried] + [y[None] for y in results[self.carried :]]

    def without_answers(self, unread: Collection[int]) -> tuple[ControlFlow, list[int]] | None:
        answers, results = set(self.body.answers()), self.body.outputs
        spare = {i for i in unread if i >= self.carried and results[i] in answers}
        spare |= {i + 1 for i in self.ragged if i in spare and i + 1 in unread}
        kept = [i for i in range(len(results)) if i not in spare]
        ragged = [position for position, i in enumerate(kept) if i in self.ragged]
        body = self.body.only(kept)
        op = ScanOperator(body, self.carried, self.scanned, self.reverse, ragged, self.is_map)
        return op, kept

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return scan_gradients(self, inputs, outputs, upstream)

    def with_shadows(self, inputs: Cargoes, outputs: Cargoes) -> Shadowed:
        # A pole in one iteration comes before all of the next, so every carried float gets one.
        carried = {i: cargo for i, cargo in outputs.items() if i < self.carried}
        stacked = len(self.body.outputs) - self.carried
        reads = Layout([self.carried, self.scanned, self.captured_count], {**inputs, **carried})
        gives = Layout(
            [self.carried, stacked], {i: outputs[i] for i in outputs if i not in self.ragged}
        )
        body = body_with_shadows(self.body, reads, gives)
        ragged = [i + len(carried) for i in self.ragged]
        op = ScanOperator(body, reads.sizes[0], reads.sizes[1], self.reverse, ragged, self.is_map)
        return Shadowed(op, reads, gives)

    def pruned(self, wanted: Collection[int]) -> Pruned:
        """The part of this scan that the `wanted` outputs need."""
        body, kept = self.body, {*wanted, *(i + 1 for i in self.ragged if i in wanted)}
        while True:
            results = [body.outputs[index] for index in kept]
            read = {*results, *(x for operation in ancestors(results) for x in operation.inputs)}
            carried = {index for index in range(self.carried) if body.inputs[index] in read}
            if carried <= kept:
                break
            kept |= carried
        outputs = sorted(kept)
        initial, xs, captured = self.split(range(len(body.inputs)))
        initial = [index for index in initial if index in kept]
        xs = [index for index in xs if body.inputs[index] in read] or xs[:1]  # one gives the length
        inputs = [*initial, *xs, *(index for index in captured if body.inputs[index] in read)]
        part = Body(
            body.graph, [body.inputs[i] for i in inputs], [body.outputs[i] for i in outputs]
        )
        ragged = [position for position, index in enumerate(outputs) if index in self.ragged]
        op = ScanOperator(part, len(initial), len(xs), self.reverse, ragged, self.is_map)
        op.operator_label = label_of(self)
        return Pruned(op, inputs, outputs)


def _with_room_for(row: tuple[int, ...], stack: Array) -> Array:
    """`stack`, padded if a `row` of this shape would not fit. A short axis at least doubles."""
    lengths = zip(row, stack.shape[1:], strict=True)
    more = [(0, 0 if needed <= room else max(needed - room, room)) for needed, room in lengths]
    return np.pad(stack, [(0, 0), *more]) if any(after for _, after in more) else stack


def prune_scans(operations: Sequence[Operation], results: Iterable[Symbol]) -> None:
    """Cut each scan down, in place, to what `results` need of it, and each branch that draws."""
    needed = set(results)
    for operation in reversed(operations):
        op, inputs, outputs = operation.operator, operation.inputs, operation.outputs
        wanted = [index for index, y in enumerate(outputs) if y in needed]
        if isinstance(op, ScanOperator) and op._has_effects and wanted:  # every node must stay
            read = {x for each in op.body.operations for x in each.inputs}
            last = (i for i, y in enumerate(op.body.outputs) if i < op.carried or y not in read)
            wanted = sorted({*wanted, *last})
        if isinstance(op, ScanOperator) and 0 < len(wanted) < len(outputs):
            part = op.pruned(wanted)
            connect(operation, part.operator, [inputs[index] for index in part.inputs])
            operation.outputs = tuple(outputs[index] for index in part.outputs)
        elif op._is_random and isinstance(op, IfOperator) and 0 < len(wanted) < len(outputs):
            # Or a scan in a branch would stack all its draws, with no gradient to read them.
            smaller, kept = op.without_answers(set(range(len(outputs))).difference(wanted))
            operation.operator, operation.outputs = smaller, tuple(outputs[i] for i in kept)
        if wanted:
            needed.update(operation.inputs)


def check_carried(before: TensorSpec, after: TensorSpec) -> None:
    if before.dtype != after.dtype or not all_fit(before.dims, after.dims):
        raise InputError(
            f"an iteration changes a carried value from {before.dtype} {show(before.dims)} to"
            f" {after.dtype} {show(after.dims)}: it must keep its initial shape and dtype."
        )


def rows_of(xs: Sequence[TensorSpec]) -> list[TensorSpec]:
    if not xs or not all(x.ndim and fits(x.dims[0], xs[0].dims[0]) for x in xs):
        shapes = " and ".join(show(x.dims) for x in xs) or "nothing"
        raise InputError(f"scans tensors whose first axes have one length, not {shapes}.")
    return [x.with_dims(x.dims[1:]) for x in xs]


def scan(
    step: Builder,
    initial: Sequence[Symbol],
    xs: Sequence[Symbol],
    reverse: bool = False,
    label: str | None = None,
    is_map: bool = False,
) -> Sequence[Symbol]:
    """A scan whose body is what `step(*carried, *rows)` builds. It may read any outer value."""
    graph, formals = xs[0].graph, [*(x.spec for x in initial), *rows_of([x.spec for x in xs])]
    count = xs[0].spec.dims[0]
    is_sure_to_run = isinstance(count, int) and count > 0
    (body,), captured = carve(graph, [step], formals, initial if is_sure_to_run else None)
    if len(body.outputs) < len(initial):
        raise InputError("its body must give each carried value.")
    whole, ragged = _stacking_answers(body, len(initial))
    op = ScanOperator(whole, len(initial), len(xs), reverse, ragged, is_map, operator_label=label)
    return graph.apply(op, [*initial, *xs, *captured])[: len(body.outputs)]


def _stacking_answers(body: Body, carried: int) -> tuple[Body, list[int]]:
    """`body`, giving its `answers` too, for the gradient; and the indices of the ragged ones."""
    steady = {atom for x in body.inputs for dim in x.spec.dims for atom in sizes.atoms_of(dim)}
    stacked, more = set(body.outputs[carried:]), list[Symbol]()
    ragged = _saved_as_ragged(body, carried)
    for y in body.answers():
        if y in stacked:
            continue
        if all(steady.issuperset(sizes.atoms_of(dim)) for dim in y.spec.dims):
            more.append(y)
        else:
            ragged.append(len(body.outputs) + len(more))
            more += [y, ShapeOperator()(y)]
    return body.giving(more), ragged


def _saved_as_ragged(body: Body, carried: int) -> list[int]:
    """In a body from a file, the indices of the answers that are followed by their own shapes."""

    def operand(y: Symbol | None, kind: type) -> Symbol | None:
        node = None if y is None else y.operation
        return node.inputs[0] if node and isinstance(node.operator, kind) else None

    answers = set(body.answers())
    results = [operand(y, IdentityOperator) for y in body.outputs[carried:]]  # as they are written
    return [
        position
        for position, (y, following) in enumerate(itertools.pairwise(results), carried)
        if y in answers and operand(following, ShapeOperator) is y
    ]


def closed_scan(
    step: Callable[[list[Symbol], list[Symbol], list[Symbol]], Sequence[Symbol]],
    initial: Sequence[Symbol],
    xs: Sequence[Symbol],
    captured: Sequence[Symbol],
    reverse: bool,
) -> Sequence[Symbol]:
    """A scan of `step(carried, rows, captured)`, which reads nothing else.

    Its nodes never enter the outer graph, so that may be a trace, which rewrites what enters it.
    """
    graph = Graph()
    graph.strict_axes = xs[0].graph.strict_axes
    carried, rows, own = (
        [graph.placeholder(spec) for spec in specs]
        for specs in (
            [x.spec for x in initial],
            rows_of([x.spec for x in xs]),
            [x.spec for x in captured],
        )
    )
    for inner, outer in zip(own, captured, strict=True):
        inner.known = outer.known
    body = Body(graph, [*carried, *rows, *own], step(carried, rows, own))
    op = ScanOperator(body, len(initial), len(xs), reverse)
    return xs[0].graph.add(op, [*initial, *xs, *captured])
