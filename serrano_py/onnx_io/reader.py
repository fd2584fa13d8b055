"""An ONNX model as a graph."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.files import ModelFile, Source, opened
from serrano_py.onnx_io.nodes import CONVERTERS, nested_nodes
from serrano_py.onnx_io.notes import Notes, notes_of
from serrano_py.onnx_io.scopes import Scope
from serrano_py.onnx_io.support import opset_of, refuse_unsupported
from serrano_py.onnx_io.types import input_spec


def read(source: Source) -> Graph:
    with opened(source) as file:
        try:
            return _read(file)
        except InputError as error:
            raise ModelError(str(error)) from None


def _read(file: ModelFile) -> Graph:
    model, proto = file.proto, file.proto.graph
    if not model.HasField("graph"):
        raise ModelError("it has no graph: it is empty, truncated or not an ONNX model.")
    opset, notes = opset_of(model.opset_import), notes_of(model)
    refuse_unsupported(model, opset)
    graph = _empty_graph(notes)
    scope = Scope(file, graph, opset, keeps_names=True)
    for name, symbol in _initializers(file, graph, notes):
        scope.define(name, symbol)
    for value in proto.input:
        if value.name not in scope.values:  # old files list their weights among the inputs
            scope.define(value.name, graph.declare(value.name, input_spec(value)))

    aliases = set(notes.aliases if notes else ())
    renamed = {
        node.output[0]: node.input[0]
        for node in proto.node
        if node.op_type == "Identity"
        and len(node.input) == len(node.output) == 1
        and node.output[0] in aliases
    }
    scope.read_nodes(
        [node for node in proto.node if not (node.output and node.output[0] in renamed)]
    )
    for value in proto.output:
        if value.name not in graph.outputs:
            graph.output(value.name, scope.value(renamed.get(value.name, value.name)))
    for name, value_name in (notes.assignments if notes else {}).items():
        graph.assign(scope.value(name), scope.value(value_name))
    return graph


def _empty_graph(notes: Notes | None) -> Graph:
    graph = Graph(notes.seed if notes else None)
    graph.strict_axes = notes.strict_axes if notes else False
    if notes:
        graph.entropy, graph.draws, graph.streams = notes.entropy, notes.draws, notes.stream_counts
    return graph


def _initializers(
    file: ModelFile, graph: Graph, notes: Notes | None
) -> Iterable[tuple[str, Symbol]]:
    proto = file.proto.graph
    if proto.sparse_initializer:
        raise ModelError("sparse initializers are not supported.")
    settings, statistics = _special_values(proto.node)
    for index, tensor in enumerate(proto.initializer):
        name, array = tensor.name, file.initializer(index)
        if notes:
            trainable = notes.parameters.get(name)
        else:
            is_parameter = is_float(array.dtype) and array.ndim > 0 and name not in settings
            trainable = name not in statistics if is_parameter else None
        yield (
            name,
            graph.constant(array, name)
            if trainable is None
            else graph.parameter(name, array, trainable),
        )


def _special_values(nodes: Iterable[onnx.NodeProto]) -> tuple[set[str], set[str]]:
    """The values that are read only as settings or scales, and the running statistics."""
    as_setting, as_data, statistics = set[str](), set[str](), set[str]()
    for node in nested_nodes(nodes):
        converter = CONVERTERS.get(node.op_type)
        for index, name in enumerate(node.input):
            (as_setting if converter and index in converter.constant_inputs else as_data).add(name)
        if node.op_type == "BatchNormalization":
            statistics.update(node.input[3:])
    return as_setting - as_data, statistics
