"""An ONNX model as a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx

from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.garbage import collector_paused
from serrano_py.graph.draws import Draws
from serrano_py.graph.graph import Graph
from serrano_py.onnx_io.custom import Factories, OperatorFactory, factories_of
from serrano_py.onnx_io.files import ModelFile, Source, opened, spec_in
from serrano_py.onnx_io.main_scope import MainScope
from serrano_py.onnx_io.nodes import CONVERTERS, id_of, nested_nodes
from serrano_py.onnx_io.notes import Notes, header_of, notes_of
from serrano_py.onnx_io.support import opsets_of, refuse_unsupported
from serrano_py.onnx_io.types import default_spec, input_spec

#: Before this, every initializer had to be listed among the inputs, and none could be fed.
FIRST_IR_WITH_DEFAULTS = 4

Inspector = Callable[[onnx.ModelProto], None]


@contextlib.contextmanager
def reading(
    source: Source,
    operators: Mapping[str, OperatorFactory] | None = None,
    inspect: Inspector | None = None,
) -> Iterator[Graph]:
    """The graph's parameters are read when they are asked for, which must be within the block.

    So a weight that is packed at once never lies in memory beside all the others.
    """
    factories = factories_of(operators)
    with opened(source) as file:
        if inspect is not None:
            inspect(file.proto)
        try:
            graph = _read_as_openly_as_possible(file, factories)
        except InputError as error:
            raise ModelError(str(error)) from None
        yield graph


@collector_paused()
def _read_as_openly_as_possible(file: ModelFile, factories: Factories) -> Graph:
    """Read the model, with its defaults open to feeding unless a value's rank depends on one."""
    main = file.proto.graph
    inputs = {value.name: value for value in main.input}
    defaults = {t.name: inputs[t.name] for t in main.initializer if t.name in inputs}
    if defaults and file.proto.ir_version >= FIRST_IR_WITH_DEFAULTS:
        with contextlib.suppress(InputError, ModelError):
            return _read_for_either_rank(file, factories, defaults)
    return _read_for_either_rank(file, factories, {})


def _read_for_either_rank(
    file: ModelFile, factories: Factories, defaults: Mapping[str, onnx.ValueInfoProto]
) -> Graph:
    """Read the model. If it fails with the `then` branch's ranks as likeliest, try `else`."""
    try:
        return _read(file, factories, defaults, expects_then=True)
    except (InputError, ModelError):
        in_functions = (node for function in file.proto.functions for node in function.node)
        nodes = nested_nodes([*file.proto.graph.node, *in_functions])
        if any(node.op_type == "If" for node in nodes):
            with contextlib.suppress(InputError, ModelError):
                return _read(file, factories, defaults, expects_then=False)
        raise


def _read(
    file: ModelFile,
    factories: Factories,
    defaults: Mapping[str, onnx.ValueInfoProto],
    expects_then: bool,
) -> Graph:
    model, proto = file.proto, file.proto.graph
    if not model.HasField("graph"):
        raise ModelError("it has no graph: it is empty, truncated or not an ONNX model.")
    opsets, notes = opsets_of(model.opset_import), notes_of(model)
    refuse_unsupported(model, opsets, factories)
    graph = _empty_graph(notes)
    graph.header = header_of(model)
    scope = MainScope(file, graph, opsets, expects_then, factories)
    _add_initializers(scope, notes, defaults)
    for value in proto.input:
        if value.name not in scope.values:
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
        graph.entropy, graph.streams = notes.entropy, notes.stream_counts
        graph.draws = Draws(notes.draws, notes.draw_offset)
    return graph


def _add_initializers(
    scope: MainScope, notes: Notes | None, defaults: Mapping[str, onnx.ValueInfoProto]
) -> None:
    proto, graph = scope.file.proto.graph, scope.graph
    if proto.sparse_initializer:
        raise ModelError("sparse initializers are not supported.")
    settings, frozen = _special_values(proto.node, scope.factories)
    for index, tensor in enumerate(proto.initializer):
        name, spec = tensor.name, spec_in(tensor)
        declared = default_spec(defaults[name], spec) if name in defaults else spec
        if notes:
            trainable = notes.parameters.get(name)
        else:
            # Make weights parameters: unlike a constant, a parameter is freed once it is packed.
            is_weight = spec.ndim > 0 if is_float(spec.dtype) else spec.ndim > 1 and name in frozen
            is_weight &= declared.shape == spec.shape
            trainable = name not in frozen if is_weight and name not in settings else None
        if trainable is not None:
            symbol = graph.stored_parameter(name, spec, scope.file.postponed(index), trainable)
        elif name in defaults:
            symbol = graph.default(name, declared, scope.file.initializer(index))
        else:
            symbol = graph.constant(scope.file.initializer(index), name)
        if name in defaults:
            graph.defaults[name] = symbol
        scope.define(name, symbol)


def _special_values(
    nodes: Iterable[onnx.NodeProto], factories: Factories
) -> tuple[set[str], set[str]]:
    """The values that are read only as settings or scales, and those that must not be trained."""
    as_setting, as_data, frozen = set[str](), set[str](), set[str]()
    for node in nested_nodes(nodes):
        converter = None if (op_id := id_of(node)) in factories else CONVERTERS.get(op_id)
        for index, name in enumerate(node.input):
            (as_setting if converter and index in converter.constant_inputs else as_data).add(name)
            if converter and index in converter.frozen_inputs:
                frozen.add(name)
    return as_setting - as_data, frozen
