"""Operators with subgraphs. They are saved as If, Loop and Scan, with the graph that holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.assumptions import fits
from serrano_py.core.containers import ContainerSpec
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import axis_in
from serrano_py.graph.bodies import Body, carve
from serrano_py.graph.control import IfOperator, with_answers
from serrano_py.graph.loops import ENDLESS, loop
from serrano_py.graph.scans import ScanOperator, scan
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.onnx_io.nodes import Converted, OnnxNode, RankChoiceError, converts
from serrano_py.onnx_io.types import type_of
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import containers
from serrano_py.operators.creation import Measure
from serrano_py.operators.requirements import RequireOperator

#: The doc string of a Scan that stands for a vmap, which ONNX has no attribute for.
_MAP = "serrano_py.vmap"


@converts("If")
def _read_if(node: OnnxNode) -> Converted:
    predicate, branches = node.input(0), [node["then_branch"], node["else_branch"]]
    if any(len(branch.output) != len(node.proto.output) for branch in branches):
        raise ModelError("each branch must have as many outputs as the node.")
    known = predicate.known
    if known is not None and known.size == 1 and known.dtype != object:
        # Exporters choose by a shape between branches of which only one could be built.
        return node.scope.read_subgraph(branches[not known.item()], [])
    builders = [lambda proto=proto: node.scope.read_subgraph(proto, []) for proto in branches]
    bodies, captured = carve(node.graph, builders)
    ranks = [[y.spec.ndim for y in body.outputs] for body in bodies]
    are_tensors = all(x.dtype != object for b in bodies for x in (*b.inputs, *b.outputs))
    if ranks[0] != ranks[1] and are_tensors:
        if not node.scope.may_defer:
            return _one_branch(node, bodies, captured)
        if _is_of_shapes(predicate):
            raise RankChoiceError
    op = IfOperator(*with_answers(bodies, node.graph), operator_label=node.name or None)
    return node.graph.apply(op, [predicate, *captured])[: len(node.proto.output)]


def _is_of_shapes(x: Symbol) -> bool:
    """Whether nothing but shapes and constants decides `x`."""
    measured = {
        y for each in ancestors([x]) if isinstance(each.operator, Measure) for y in each.outputs
    }
    read = [x, *(y for each in ancestors([x], measured) for y in each.inputs)]
    return all(y.role in (Role.CONSTANT, Role.DEFAULT, Role.RESULT) for y in read)


def _one_branch(node: OnnxNode, bodies: list[Body], captured: list[Symbol]) -> list[Symbol]:
    """A choice between ranks whose predicate is not known: one branch, and a check of it.

    It is the branch whose ranks the file declares, or else the one that is expected.
    """
    main = node.file.proto.graph
    declared = {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in (*main.value_info, *main.output)
        if value.type.tensor_type.HasField("shape")
    }
    first, second = (
        all(declared.get(name, y.ndim) == y.ndim for name, y in zip(node.proto.output, b.outputs))  # noqa: B905
        for b in bodies
    )
    taken = node.scope.expects_then if first == second else first
    is_taken = node.input(0) == taken
    problem = (
        f"these inputs choose the {'else' if taken else 'then'} branch, whose results have other"
        " ranks. That is supported only where shapes decide it, and not data."
    )

    def checked(x: Symbol) -> Any:
        return node.apply(RequireOperator(problem), x, is_taken)

    # Checking what goes in lets this error come before any of the branch's own.
    arguments = [checked(x) if x.known is None else x for x in captured]
    return [*map(checked, bodies[not taken].inline(node.graph, arguments))]


@converts("Loop")
def _read_loop(node: OnnxNode) -> Converted:
    count, condition, body, graph = node.optional(0), node.optional(1), node["body"], node.graph
    if count is None and condition is None:
        raise ModelError("has neither a count nor a condition, and so would never end.")

    def iteration(*arguments: Symbol) -> list[Any]:
        results: list[Any] = node.scope.read_subgraph(body, arguments)
        going, *values = results or [None]
        # Without a condition, ONNX ignores the body's.
        return [True if condition is None else going, *values]

    initial = [node.input(index) for index in range(2, len(node.proto.input))]
    limit = graph.lift(ENDLESS if count is None else count).astype(np.int64)
    return loop(
        limit,
        graph.lift(True if condition is None else condition),
        initial,
        iteration,
        node.name or None,
    )


@converts("Scan")
def _read_scan(node: OnnxNode) -> Converted:
    if node.opset >= 9:
        return _scan_one(node, node.inputs, node["scan_input_directions"])
    if node.optional(0) is not None:
        raise ModelError("sequence_lens, which only opset 8 has, is not supported.")
    # In opset 8 every input has a batch axis first.
    batched, directions = (
        [node.input(i) for i in range(1, len(node.proto.input))],
        node["directions"],
    )
    return scan(lambda *row: _scan_one(node, row, directions), [], batched, label=node.name or None)


@writes(ScanOperator)
def _write_scan(w: Writer, op: ScanOperator, *inputs: Symbol) -> Any:
    """A scan among the parts of another operator. The exporter writes those of a graph itself."""
    initial, xs, captured = op.split(inputs)
    body, count = w.subgraph(op.body, captured), len(op.body.outputs)
    return w.node("Scan", *initial, *xs, outputs=count, body=body, **scan_attributes(op))


def scan_attributes(op: ScanOperator) -> dict[str, Any]:
    counts = {"input": op.scanned, "output": len(op.body.outputs) - op.carried}
    backward = {
        f"scan_{side}_directions": [1] * n for side, n in counts.items() if op.reverse and n
    }
    note = {"doc_string": _MAP} if op.is_map else {}
    return {"num_scan_inputs": op.scanned, **backward, **note}


def _scan_one(node: OnnxNode, inputs: Sequence[Symbol], directions: Any) -> list[Symbol]:
    body, count = node["body"], node["num_scan_inputs"]
    if not 0 < count <= len(inputs):
        raise ModelError(f"cannot scan {count} of its {len(inputs)} inputs.")
    states, backward = inputs[:-count], [bool(each) for each in _each(directions, count)]
    reverse = all(backward)
    xs = [
        _flipped(_moved(x, axis, 0), is_backward != reverse)
        for x, axis, is_backward in zip(
            inputs[-count:], _each(node["scan_input_axes"], count), backward, strict=True
        )
    ]
    if not all(fits(x.spec.dims[0], xs[0].spec.dims[0]) for x in xs):
        raise ModelError("its scanned inputs have different lengths.")
    results = scan(
        lambda *values: node.scope.read_subgraph(body, values),
        states,
        xs,
        reverse,
        node.name or None,
        is_map=node.proto.doc_string == _MAP,
    )
    ys = results[len(states) :]
    settings = (_each(node[f"scan_output_{name}"], len(ys)) for name in ("axes", "directions"))
    return [
        *results[: len(states)],
        *(
            _moved(_flipped(y, bool(is_prepended) != reverse), 0, axis)
            for y, axis, is_prepended in zip(ys, *settings, strict=True)
        ),
    ]


def _each(values: Any, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"has {len(values)} axes or directions for {count} values.")
    return values or (0,) * count


def _flipped(x: Symbol, flip: bool) -> Symbol:
    return x[::-1] if flip else x


def _moved(x: Symbol, source: int, destination: int) -> Symbol:
    source, destination = axis_in(source, x.ndim), axis_in(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else x.transpose(order)


@converts("SequenceMap")
def _read_sequence_map(node: OnnxNode) -> Converted:
    body, inputs = node["body"], node.inputs
    declared = [
        type_of(value.type, f"its body's output {value.name!r}")[0] for value in body.output
    ]
    empties = [
        node.graph.apply(containers.EmptyOperator(dtype, None, True, False), [])[0]
        for dtype in declared
    ]

    def element(x: Symbol, formal: Any, number: Symbol) -> Any:
        if not isinstance(x.spec, ContainerSpec):
            return x
        tensor = formal.type.tensor_type
        rank = (
            len(tensor.shape.dim)
            if x.spec.rank is None and tensor.HasField("shape")
            else x.spec.rank
        )
        return containers.SequenceAtOperator(rank)(x, number)

    def iteration(number: Symbol, condition: Symbol, *lists: Symbol) -> list[Any]:
        given = [element(x, formal, number) for x, formal in zip(inputs, body.input, strict=False)]
        results = node.scope.read_subgraph(body, given)
        return [True, *map(containers.SequenceInsertOperator(), lists, results)]

    count = containers.SequenceLengthOperator()(inputs[0])
    return loop(count, node.graph.lift(True), empties, iteration, node.name or None)
