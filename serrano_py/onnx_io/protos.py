"""One operator as one ONNX node, and back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from serrano_py.core import inference, settings
from serrano_py.core.chains import input_specs
from serrano_py.core.dtypes import FLOAT32, INT64, DType
from serrano_py.core.errors import InputError, ModelError, SerranoError
from serrano_py.core.operator import Operator, detached, label_of
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.descriptions import ATTRIBUTE, DOMAIN, describe, op_type_of
from serrano_py.onnx_io.files import ModelFile
from serrano_py.onnx_io.nodes import Opsets
from serrano_py.onnx_io.scopes import Scope
from serrano_py.onnx_io.writer import ML_OPSET, OPSET, Name, Writer
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import ElementwiseOperator, NamedFormulaOperator


class Spelt(NamedTuple):
    """An operator in standard nodes, which read x0, x1, ... and give `outputs`."""

    nodes: list[onnx.NodeProto]
    outputs: list[Name]
    #: Whether reading the last node gives this very operator back, so that it needs no wrapping.
    is_standard: bool


def storable(op: Operator, dtypes: Sequence[DType]) -> Operator:
    """`op` as an instance of a class of ours. A user's formula is kept, and other code is not."""
    if settings.is_ours(type(op)):
        return op
    methods = (op.infer, op.forward, op.backward, op.gradient, getattr(op, "compose", op.infer))
    if not all(map(settings.is_ours, methods)):
        raise ModelError(f"{inference.title(op)} is Python code, which a file cannot hold.")
    if isinstance(op, ElementwiseOperator):
        roots = op._expressions(dtypes)
        return NamedFormulaOperator(
            roots, op._operator_kind, operator_label=label_of(op), input_type=op.input_type
        )
    twin: Operator = object.__new__(next(filter(settings.is_ours, type(op).__mro__)))
    vars(twin).update(vars(op))
    return twin


def spell(op: Operator, specs: Sequence[TensorSpec], like: Sequence[Symbol] = ()) -> Spelt:
    graph = Graph()
    graph.strict_axes = False
    inputs = [graph.declare(f"x{index}", spec) for index, spec in enumerate(specs)]
    for own, x in zip(inputs, like, strict=False):
        own.known = x.known
    writer = Writer({x: Name(x.name) for x in inputs})
    with inference.blaming(op):
        outputs = writer.spell(op, inputs)
    *constants, last = writer.nodes or [onnx.NodeProto()]
    is_standard = False
    named = list(filter(None, last.output))
    if named == outputs and all(node.op_type == "Constant" for node in constants):
        with contextlib.suppress(SerranoError):
            again, read = _read_back(writer.nodes, inputs)
            same = settings.signature_of(again) == settings.signature_of(op)
            is_standard = same and list(map(id, read)) == list(map(id, inputs))
    return Spelt(writer.nodes, outputs, is_standard)


def _read_back(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[Symbol], graph: Graph | None = None
) -> tuple[Operator, Sequence[Symbol]]:
    graph = graph or (inputs[0].graph if inputs else Graph())
    scope = Scope(
        ModelFile(onnx.ModelProto(), None, None),
        graph,
        Opsets(OPSET, ML_OPSET),
        {x.name: x for x in inputs},
    )
    scope.read_nodes(nodes)
    if len(graph.operations) != 1:
        raise ModelError(f"{nodes[-1].op_type} is no single operator of serrano_py.")
    return graph.operations[0].operator, graph.operations[0].inputs


def export_proto(op: Operator) -> onnx.NodeProto:
    """Without input tensors to go by, the inputs are taken to be float32."""
    specs = input_specs(op)[0] or _likely_specs(op)
    op = storable(detached(op), [spec.dtype for spec in specs])
    op._follows_onnx = True  # a lone node has no room for the guards that a file puts around it
    inputs, count = [f"input_{index}" for index in range(len(specs))], 1
    with contextlib.suppress(SerranoError):
        spelt = spell(op, specs)
        count = len(spelt.outputs)
        if spelt.is_standard and len(spelt.nodes) == 1:
            (node,) = spelt.nodes
            node.input[:], node.output[:] = inputs, _output_names(count)
            node.name = label_of(op) or ""
            if settings.signature_of(from_proto(node)) == settings.signature_of(op):
                return node
    return onnx.helper.make_node(
        op_type_of(op),
        inputs,
        _output_names(count),
        label_of(op),
        domain=DOMAIN,
        **{ATTRIBUTE: describe(op)},
    )


def from_proto(node: onnx.NodeProto) -> Operator:
    if not isinstance(node, onnx.NodeProto):
        raise InputError(f"from_proto takes an onnx.NodeProto, not a {type(node).__name__}.")
    if node.domain == DOMAIN:
        return Scope.our_operator(node)
    twin = onnx.NodeProto()
    twin.CopyFrom(node)
    twin.input[:] = [f"x{index}" for index in range(len(node.input))]
    twin.output[:] = _output_names(len(node.output) or 1)
    # A converter needs inputs of some rank and type, and a node alone does not say which.
    errors = []
    for rank in (4, 2, 3, 1, 5):
        for last in (FLOAT32, INT64):
            graph = Graph()
            dtypes = [*[FLOAT32] * (len(node.input) - 1), last]
            inputs = [
                graph.input(n, [None] * rank, d) for n, d in zip(twin.input, dtypes, strict=False)
            ]
            try:
                return _read_back([twin], inputs, graph)[0]
            except ModelError as error:
                errors.append(error)
    raise errors[0]


def _likely_specs(op: Operator) -> list[TensorSpec]:
    count = inference.fewest_inputs(getattr(op, "formula", op.infer))
    if not count and isinstance(op, Composite):  # whose own `infer` takes any number
        count = inference.fewest_inputs(op.compose)
    rank = len(getattr(op, "perm", None) or range(4))
    return [unknown(rank, INT64 if i in op._index_inputs else FLOAT32) for i in range(count)]


def _output_names(count: int) -> list[str]:
    return [f"output_{index}" for index in range(count)]
