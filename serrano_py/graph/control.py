"""Operators that decide, as they run, which graphs to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.containers import either
from serrano_py.core.dtypes import Array, is_float, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols, label_of
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import (
    Dim,
    Size,
    Variable,
    atoms_of,
    larger,
    of_atom,
    quotient,
    substitute,
)
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.autodiff import weighted_gradients
from serrano_py.graph.bodies import Body, carve
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.shadows import Cargoes, Layout, Shadowed, body_with_shadows
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.usage import Usage
from serrano_py.graph.values import interpret, is_determined, is_pure
from serrano_py.operators.creation import is_zeros
from serrano_py.operators.views import BroadcastOperator
from serrano_py.scalar.expression import constant

#: The functions that slices and arithmetic put in a size, as functions of symbols. A `quotient` by
#: 0 is no error.
_ON_LENGTHS: dict[Callable[..., int], Callable[..., Any]] = {
    max: np.maximum,
    min: np.minimum,
    quotient: lambda a, b: a // (b + (b == 0)),
}


class Invocation(NamedTuple):
    """A request to run `body`.

    `ordinal` is one more than an iteration's row or number, and 0 for a branch. Each iteration
    derives its own random draws from that.
    """

    body: Body
    arguments: Sequence[Array]
    ordinal: int = 0


Interpreter = Generator[Invocation, list[Array], list[Array]]


class ControlFlow(Operator):
    """An operator whose `interpret` yields the bodies to run, and is sent their results.

    So one definition serves both the NumPy form and the runtime, which runs each body on kernels.
    There a tensor may be a `DeviceArray`, which has a `shape` and an `item` as an array has.
    """

    _holds_graphs = _takes_strings = True
    #: Whether its bodies are the user's own nodes, which delegates may see, and not its parts.
    _shows_bodies = True
    #: Whether it is a scan that stands for a vmap: see `ScanOperator`.
    is_map = False
    #: For `gradient`, the indices of the inputs that need none.
    _inactive: Collection[int] = ()

    def hold(self, *bodies: Body, formals: int = 0) -> None:
        """After their `formals`, the bodies take the node's last inputs as they are."""
        self.bodies, self.captured_count = bodies, len(bodies[0].inputs) - formals
        inner = [operation for body in bodies for operation in body.operations]
        self._has_effects = any(not is_pure(each.operator) or is_watched(each) for each in inner)
        self._is_random = not all(is_determined(each.operator) for each in inner)

    def interpret(self, *inputs: Any, **_: Any) -> Interpreter:
        raise NotImplementedError

    def most_iterations(self, *inputs: Any) -> int:
        """How many bodies `interpret` yields for these, at most."""
        return 1

    def decided(self, inputs: Sequence[Symbol]) -> list[Symbol] | None:
        """The outputs without this node, if what is known of `inputs` settles which bodies run."""
        return None

    def without_answers(self, unread: Collection[int]) -> tuple[ControlFlow, list[int]] | None:
        """Without the `unread` outputs that are there for a gradient, and the others' indices."""
        return None

    def forward(self, *inputs: Array) -> list[Array]:
        interpreter = self.interpret(*inputs)
        try:
            body, arguments, _ = next(interpreter)
            while True:
                check_cancelled()
                results = interpret(body.outputs, dict(zip(body.inputs, arguments, strict=True)))
                body, arguments, _ = interpreter.send(results)
        except StopIteration as stop:
            outputs: list[Array] = stop.value
            return outputs


def is_watched(operation: Operation) -> bool:
    return operation.breakpoint is not None or operation.operator.computation_delegate is not None


def shows_bodies(operation: Operation | None) -> bool:
    """Whether this node is a branch or a loop as its user wrote it."""
    op = operation and operation.operator
    return isinstance(op, ControlFlow) and op._shows_bodies


def all_operations(operations: Iterable[Operation]) -> Iterator[Operation]:
    """`operations`, and those inside them."""
    for operation in operations:
        yield operation
        if isinstance(operation.operator, ControlFlow):
            for body in operation.operator.bodies:
                yield from all_operations(body.operations)


def outside_dims(body: Body, y: Symbol, arguments: Sequence[TensorSpec]) -> list[Dim | None]:
    """The shape of a body's output in terms of the `arguments` for its last inputs."""
    actual: dict[Dim, Dim | None] = {}
    for x, spec in zip(body.inputs[::-1], arguments[::-1], strict=False):
        for own, dim in zip(x.spec.dims, spec.dims, strict=False):
            actual[own] = dim if actual.get(own, dim) == dim else None
    values = {
        own.atom: dim
        for own, dim in actual.items()
        if isinstance(own, Size) and own.atom is not None and dim is not None
    }

    def outside(dim: Dim) -> Dim | None:
        if dim in actual and not isinstance(dim, int):
            return actual[dim]
        variables = (atom for atom in atoms_of(dim) if isinstance(atom, Variable))
        return substitute(dim, values) if all(atom in values for atom in variables) else None

    return list(map(outside, y.spec.dims))


class IfOperator(ControlFlow):
    """The results of `if_true` if its first input is nonzero, and else those of `if_false`."""

    def __init__(self, if_true: Body, if_false: Body, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.if_true, self.if_false = if_true, if_false
        self.hold(if_true, if_false)

    def infer(self, predicate: TensorSpec, *captured: TensorSpec) -> list[TensorSpec]:
        if not fits(predicate.size, 1):
            raise InputError(f"the predicate must be one value, not {show(predicate.dims)}.")
        for x, spec in zip(self.if_true.inputs, captured, strict=True):
            if (x.dtype, x.ndim) != (spec.dtype, spec.ndim):
                raise InputError(f"its branches were built for {x.spec}, not for {spec}.")
        first, second = (
            [y.spec.with_dims(outside_dims(body, y, captured)) for y in body.outputs]
            for body in self.bodies
        )
        specs = [spec for spec in map(either, first, second) if spec is not None]
        if not len(specs) == len(first) == len(second):
            raise InputError(f"the branches must agree in dtype and rank: {first} and {second}.")
        return specs

    def interpret(self, predicate: Array, *captured: Array) -> Interpreter:
        return (yield Invocation(self.if_true if predicate.item() else self.if_false, captured))

    def decided(self, inputs: Sequence[Symbol]) -> list[Symbol] | None:
        known = inputs[0].known
        if known is None or known.dtype == object or known.size != 1:
            return None
        return (self.if_true if known.item() else self.if_false).inline(inputs[0].graph, inputs[1:])

    def without_answers(self, unread: Collection[int]) -> tuple[IfOperator, list[int]]:
        spare = {i for body in self.bodies for i in _answers_in(body).values() if i in unread}
        kept = [i for i in range(len(self.if_true.outputs)) if i not in spare]
        branches = (body.only(kept) for body in self.bodies)
        return IfOperator(*branches, operator_label=label_of(self)), kept

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        """The same choice between the branches' gradients, each of which redoes what it needs."""
        indices = sorted({index for body in self.bodies for index in _answers_in(body).values()})
        branches = [_gradient_of(body, indices, [*map(is_zeros, upstream)]) for body in self.bodies]
        given = [*inputs, *upstream, *(outputs[index] for index in indices)]
        grads = iter(inputs[0].record(IfOperator(*branches), given))
        return [None, *(next(grads) if is_float(x.dtype) else None for x in inputs[1:])]

    def with_shadows(self, inputs: Cargoes, outputs: Cargoes) -> Shadowed:
        captured = Layout([self.captured_count], {i - 1: cargo for i, cargo in inputs.items()})
        gives = Layout([len(self.if_true.outputs)], outputs)
        op = IfOperator(*(body_with_shadows(body, captured, gives) for body in self.bodies))
        return Shadowed(
            op, Layout([1, self.captured_count], {i: inputs[i] for i in inputs if i}), gives
        )


def _answers_in(body: Body) -> dict[Symbol, int]:
    answers = set(body.answers())
    return {y: index for index, y in enumerate(body.outputs) if y in answers}


def _gradient_of(original: Body, indices: Sequence[int], unread: Sequence[bool]) -> Body:
    """It takes the branch's inputs, the upstream gradients, and its outputs at `indices`."""
    body = original.copy()
    upstream = [body.graph.placeholder(y.spec) for y in body.outputs]
    floating = [x for x in body.inputs if is_float(x.dtype)]
    seeds = [(y, g) for y, g, skip in zip(body.outputs, upstream, unread, strict=True) if not skip]
    grads = weighted_gradients(seeds, floating, Usage.UNKNOWN)
    answers = {index: y for y, index in _answers_in(body).items()}
    known = [answers.get(i, body.graph.placeholder(body.outputs[i].spec)) for i in indices]
    formals = [*body.inputs, *upstream, *known]
    return Body.between(formals, grads) if answers else Body(body.graph, formals, grads)


def with_answers(bodies: Sequence[Body], outer: Graph) -> list[Body]:
    """Each branch also gives its answers, and a stand-in for each of the other's."""
    answers, is_nested = [y for body in bodies for y in body.answers()], outer.open_bodies > 0
    return [
        body.giving(
            [y if y.graph is body.graph else _stand_in(body, y, is_nested) for y in answers]
        )
        for body in bodies
    ]


def _stand_in(body: Body, answer: Symbol, may_be_in_loop: bool) -> Symbol:
    """Zeros that `body` gives in place of the other branch's `answer`, and that nothing reads.

    A scan stacks the answers for its gradient. To be native, or to run as ONNX's Scan, it needs the
    same shape whichever branch is taken, so there the zeros have the shape of a draw. Elsewhere
    they are empty. So are those for a user's code, whose loop is interpreted anyway.
    """
    graph = body.graph
    is_draw = answer.operation is not None and is_pure(answer.operation.operator)
    if may_be_in_loop and is_draw and (shape := _shape_in(body, answer.spec.dims)) is not None:
        return graph.apply(BroadcastOperator(shape), [np.zeros((), answer.dtype)])[0]
    return graph.constant(np.zeros([0] * answer.ndim, answer.dtype))


def _shape_in(body: Body, dims: Sequence[Dim]) -> list[Any] | None:
    """`dims` as ints and symbols of `body`, or None if its inputs' lengths do not give them."""
    axes = {dim: (x, axis) for x in body.inputs for axis, dim in enumerate(x.spec.dims)}

    def computed(dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        if dim in axes or isinstance(atom := dim.atom, Variable):
            return body.graph.length(*axes[dim])
        if atom is not None:
            return _ON_LENGTHS[atom.function](*map(computed, atom.arguments))
        terms = dim.terms.items()
        return sum(math.prod(map(computed, map(of_atom, atoms)), start=k) for atoms, k in terms)

    try:
        # The other branch's length may be negative in a run that never takes that branch.
        return [computed(dim if dim in axes else larger(dim, 0)) for dim in dims]
    except KeyError:  # a variable that no input has, or a function that is not in the table
        return None


def choose(predicate: Symbol, if_true: Any, if_false: Any) -> Any:
    """`F.cond` on a symbol."""
    returned: list[Any] = []

    def builder(branch: Any) -> Any:
        def build() -> list[Any]:
            returned.append(branch())
            return list(returned[-1]) if isinstance(returned[-1], tuple | list) else returned[-1:]

        return build

    bodies, captured = carve(predicate.graph, [builder(if_true), builder(if_false)])
    count = len(bodies[0].outputs)
    if count == len(bodies[1].outputs):
        pairs = (returned, returned[::-1])
        bodies = [_typed(body, *pair) for body, pair in zip(bodies, pairs, strict=True)]
    results = predicate.record(
        IfOperator(*with_answers(bodies, predicate.graph)), [predicate, *captured]
    )
    return tuple(results[:count]) if isinstance(returned[0], tuple | list) else results[0]


def _typed(body: Body, own: Any, other: Any) -> Body:
    """A Python number, or what stands for one, takes the other branch's dtype."""
    outputs = list(body.outputs)
    mine, theirs = (x if isinstance(x, tuple | list) else [x] for x in (own, other))
    for index, (x, y) in enumerate(zip(mine, theirs, strict=True)):
        if not isinstance(y, Traced):
            continue
        if type(x) in (int, float):
            outputs[index] = body.graph.constant(constant(x, promoted(y.dtype, x)).detail)
        elif isinstance(x, Traced) and x.is_number and not y.is_number:
            outputs[index] = outputs[index].astype(promoted(y.dtype, x.dtype.type(0).item()))
    return Body(body.graph, body.inputs, outputs)
