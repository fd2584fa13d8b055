"""An ONNX model as a graph."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.exchange import converters as converters
from serrano_py.exchange.files import ModelFile, Source, dtype_of, opened
from serrano_py.exchange.nodes import CONVERTERS, Node, signature_of
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.operators.views import IdentityOperator

OLDEST_OPSET = 7
_DEFAULT_DOMAINS = ("", "ai.onnx")


def read(source: Source) -> Graph:
    with opened(source) as file:
        try:
            return _Reader(file).read()
        except InputError as error:
            raise ModelError(str(error)) from None


class _Reader:
    def __init__(self, file: ModelFile) -> None:
        self._file, self._proto = file, file.proto.graph
        if not file.proto.HasField("graph"):
            raise ModelError("it has no graph: it is empty, truncated or not an ONNX model.")
        self._opset = _opset_of(file.proto)
        self._graph = Graph()
        self._graph.strict_axes = False
        self._values: dict[str, Symbol] = {}
        self._named: set[Symbol] = set()

    def read(self) -> Graph:
        self._refuse_unsupported()
        self._read_initializers()
        for value in self._proto.input:
            if value.name not in self._values:  # old files list their weights among the inputs
                self._define(value.name, self._read_input(value))
        for node in self._proto.node:
            check_cancelled()
            self._read_node(node)
        for value in self._proto.output:
            if value.name not in self._graph.outputs:
                self._graph.output(value.name, self._value(value.name))
        return self._graph

    def _refuse_unsupported(self) -> None:
        unknown = {
            node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
            for node in self._proto.node
            if node.domain not in _DEFAULT_DOMAINS
            or node.op_type not in CONVERTERS
            or signature_of(node.op_type, self._opset) is None
        }
        if unknown:
            names = ", ".join(map(repr, sorted(unknown, key=str)))
            raise ModelError(f"these operators of opset {self._opset} are not supported: {names}.")
        if self._proto.sparse_initializer:
            raise ModelError("sparse initializers are not supported.")

    def _read_initializers(self) -> None:
        only_settings = _only_settings(self._proto.node)
        for index, tensor in enumerate(self._proto.initializer):
            array = self._file.initializer(index)
            if is_float(array.dtype) and array.ndim and tensor.name not in only_settings:
                self._define(tensor.name, self._graph.parameter(tensor.name, array))
            else:
                self._define(tensor.name, self._graph.constant(array, tensor.name))

    def _read_input(self, value: onnx.ValueInfoProto) -> Symbol:
        what = f"the input {value.name!r}"
        if not value.type.HasField("tensor_type"):
            raise ModelError(f"{what} is not a tensor, which is not supported.")
        tensor = value.type.tensor_type
        if not tensor.HasField("shape"):
            raise ModelError(f"{what} has no declared rank, which is not supported.")
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        ]
        return self._graph.input(value.name, shape, dtype_of(tensor.elem_type, what))

    def _read_node(self, proto: onnx.NodeProto) -> None:
        try:
            inputs = [self._value(name) if name else None for name in proto.input]
            node = Node(proto, inputs, self._opset, self._graph, self._file)
            results = CONVERTERS[proto.op_type].convert(node)
            if node.unread:
                raise ModelError(f"its attribute {min(node.unread, key=str)!r} is not supported.")
            results = [results] if isinstance(results, Symbol) else list(results)
            for index, name in enumerate(proto.output):
                if name and (index >= len(results) or results[index] is None):
                    raise ModelError(f"its output {index} is not supported.")
                if name:
                    self._name(node, results[index], name)
        except (InputError, ModelError) as error:
            where = f"{proto.op_type} {proto.name!r}" if proto.name else proto.op_type
            raise ModelError(f"{where}: {getattr(error, 'problem', error)}") from None

    def _name(self, node: Node, symbol: Symbol, name: str) -> None:
        if symbol in self._named or symbol.role in (Role.INPUT, Role.PARAMETER):
            symbol = node.apply(IdentityOperator(), symbol)
        self._define(name, symbol)
        self._graph.rename(symbol, name)

    def _define(self, name: str, symbol: Symbol) -> None:
        if name in self._values:
            raise ModelError(f"the value {name!r} is defined twice.")
        self._values[name] = symbol
        self._named.add(symbol)

    def _value(self, name: str) -> Symbol:
        if name not in self._values:
            raise ModelError(f"the value {name!r} is read before anything has defined it.")
        return self._values[name]


def _opset_of(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _DEFAULT_DOMAINS]
    newest = onnx.defs.onnx_opset_version()
    if not model.opset_import:
        raise ModelError("it names no opset: it is truncated, or not an ONNX model.")
    version: int = max(versions, default=newest)
    if version > newest:
        raise ModelError(f"its opset {version} is newer than {newest}: upgrade the onnx package.")
    if version < OLDEST_OPSET:
        raise ModelError(f"its opset {version} is older than {OLDEST_OPSET}, the oldest supported.")
    return version


def _only_settings(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The values that are read, and only ever as settings or scales."""
    as_setting, as_data = set[str](), set[str]()
    for node in nodes:
        constant = CONVERTERS[node.op_type].constant_inputs
        for index, name in enumerate(node.input):
            (as_setting if index in constant else as_data).add(name)
    return as_setting - as_data
