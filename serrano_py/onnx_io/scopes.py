"""Reading lists of nodes: the main graph's, a subgraph's, or a function's, which is inlined."""

from __future__ import annotations

import copy
import graphlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Operator
from serrano_py.core.progress import Stage, through
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.custom import Factories, custom_results
from serrano_py.onnx_io.descriptions import ATTRIBUTE, DOMAIN, described
from serrano_py.onnx_io.files import ModelFile
from serrano_py.onnx_io.nodes import CONVERTERS, OnnxNode, Opsets, id_of, nested_nodes, subgraphs
from serrano_py.onnx_io.small_totals import is_small_total, wrapped_total
from serrano_py.onnx_io.support import check_nesting, check_size, is_supported, opsets_of
from serrano_py.onnx_io.writer import type_proto


@dataclass
class _Shared:
    functions: dict[tuple[str, str, str], onnx.FunctionProto]
    nodes: int = 0


class Scope:
    """The names that some nodes can see, and the graph that those nodes are added to."""

    def __init__(
        self,
        file: ModelFile,
        graph: Graph,
        opsets: Opsets,
        values: Mapping[str, Symbol | None] | None = None,
        expects_then: bool = True,
        factories: Factories | None = None,
    ) -> None:
        self.file, self.graph, self.opsets = file, graph, opsets
        self.values: ChainMap[str, Symbol | None] = ChainMap(dict(values or {}))
        #: The user's converters. They apply to the file's own nodes, not to a body in a schema.
        self.factories = factories or {}
        #: Which branch of a choice between ranks is taken to be the likelier.
        self.expects_then = expects_then
        #: Whether such a choice may be left to each plan, with the whole node that it is in.
        self.may_defer = False
        self._depth, self._prefix = 0, ""
        self._shared = _Shared({(f.domain, f.name, f.overload): f for f in file.proto.functions})

    def define(self, name: str, symbol: Symbol) -> None:
        if name in self.values.maps[0]:
            raise ModelError(f"the value {name!r} is defined twice.")
        self.values[name] = symbol

    def value(self, name: str) -> Symbol:
        if (symbol := self.values.get(name)) is None:
            raise ModelError(f"the value {name!r} is read, and nothing defines it.")
        return symbol

    def _optional(self, name: str) -> Symbol | None:
        """A function's input that its caller left out is defined, as None."""
        try:
            return self.values[name]
        except KeyError:
            return self.value(name)

    def read_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        self._shared.nodes += len(nodes)
        check_size(self._shared.nodes)
        for proto in through(_in_order(nodes), Stage.READING):
            try:
                if not isinstance(proto.name, str):  # protobuf gives bytes for what is not UTF-8
                    raise ModelError("its name is damaged.")
                self.bind(proto, self.results(proto))
            except (InputError, ModelError) as error:
                where = f"{proto.op_type} {proto.name!r}" if proto.name else proto.op_type
                raise ModelError(f"{where}: {getattr(error, 'problem', error)}") from None

    def read_subgraph(self, proto: onnx.GraphProto, arguments: Sequence[Symbol]) -> list[Symbol]:
        """Add a subgraph's nodes, which can also see every name here. Returns its outputs."""
        inner = self._child(self.values.new_child(), self.opsets, self._prefix)
        for tensor in proto.initializer:
            inner.define(tensor.name, self.graph.constant(self.file.array(tensor)))
        formals = [value.name for value in proto.input if value.name not in inner.values.maps[0]]
        if len(formals) != len(arguments):
            raise ModelError(
                f"its body takes {len(formals)} inputs, and is given {len(arguments)}."
            )
        inner.values.update(zip(formals, arguments, strict=True))
        inner.read_nodes(proto.node)
        return [inner.value(value.name) for value in proto.output]

    @staticmethod
    def our_operator(proto: onnx.NodeProto) -> Operator:
        """The operator that a node in our own domain describes."""
        texts = [attribute.s for attribute in proto.attribute if attribute.name == ATTRIBUTE]
        return described(texts[0] if texts else "")

    def _child(self, values: ChainMap[str, Symbol | None], opsets: Opsets, prefix: str) -> Scope:
        check_nesting(self._depth + 1)
        child = object.__new__(Scope)
        vars(child).update(vars(self), values=values, opsets=opsets)
        child._depth, child._prefix = self._depth + 1, prefix
        return child

    def results(self, proto: onnx.NodeProto) -> Sequence[Symbol | None]:
        inputs = [self._optional(name) if name else None for name in proto.input]
        op_id = id_of(proto)
        if (factory := self.factories.get(op_id)) is not None:
            return custom_results(self, proto, inputs, factory)
        if proto.domain == DOMAIN:
            op, present = self.our_operator(proto), [self.value(name) for name in proto.input]
            if is_small_total(op, present):
                return [wrapped_total(op, present, proto.name or None)]
            return self.graph.add(op, present, proto.name or None)
        function = self._shared.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, proto, inputs, defaults)
        if not is_supported(op_id, opset := self.opsets.of(proto.domain)):
            raise ModelError(f"is not supported in opset {opset}.")
        node = OnnxNode(
            proto, inputs, self, self._prefix + proto.name if proto.name else self._prefix[:-1]
        )
        converter = CONVERTERS.get(op_id)
        results = converter.convert(node) if converter else NotImplemented
        if results is NotImplemented:
            return self._call_definition(node, inputs)
        node.refuse_unread()
        return [results] if isinstance(results, Symbol) else list(results)

    def _call_definition(self, node: OnnxNode, inputs: list[Symbol | None]) -> list[Symbol | None]:
        """Inline the body that ONNX's schema defines the operator by."""
        schema = node.schema.whole
        for name in list(node.unread):
            node.get(name)
        node.refuse_unread()
        contextual = schema.has_context_dependent_function
        versions = (
            schema.context_dependent_function_opset_versions
            if contextual
            else schema.function_opset_versions
        )
        version = max((v for v in versions if v <= node.opset), default=min(versions, default=None))
        text = b""
        if version is not None and contextual:
            types = [
                (onnx.TypeProto() if x is None else type_proto(x.spec)).SerializeToString()
                for x in inputs
            ]
            try:
                text = schema.get_context_dependent_function_with_opset_version(
                    version, node.proto.SerializeToString(), types
                )
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise ModelError(str(error)) from None
        elif version is not None:
            text = schema.get_function_with_opset_version(version)
        function = onnx.FunctionProto.FromString(text)
        if not function.node:
            raise ModelError("is not supported with these attributes and types.")
        defaults = {
            name: a.default_value for name, a in schema.attributes.items() if a.default_value.type
        }
        standard = copy.copy(self)
        standard.factories = {}
        return standard._call(function, node.proto, inputs, defaults, version)

    def _call(
        self,
        function: onnx.FunctionProto,
        caller: onnx.NodeProto,
        inputs: list[Symbol | None],
        defaults: Mapping[str, onnx.AttributeProto],
        opset: int | None = None,
    ) -> list[Symbol | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"takes at most {len(function.input)} inputs, not {len(inputs)}.")
        given = [*inputs, *[None] * (len(function.input) - len(inputs))]
        values: ChainMap[str, Symbol | None] = ChainMap(
            dict(zip(function.input, given, strict=True))
        )
        outer = self.opsets._replace(default=opset or self.opsets.default)
        opsets = opsets_of(function.opset_import, outer)
        inner = self._child(values, opsets, f"{self._prefix}{caller.name or caller.op_type}/")
        attributes = {**defaults, **{attribute.name: attribute for attribute in caller.attribute}}
        inner.read_nodes([_with_attributes(node, attributes) for node in function.node])
        return [values.get(name) for name in function.output]

    def bind(self, proto: onnx.NodeProto, results: Sequence[Symbol | None]) -> None:
        for index, name in enumerate(proto.output):
            if not name:
                continue
            symbol = results[index] if index < len(results) else None
            if symbol is None:
                raise ModelError(f"its output {index} is not supported.")
            self._define_result(name, symbol, proto)

    def _define_result(self, name: str, symbol: Symbol, proto: onnx.NodeProto) -> None:
        self.define(name, symbol)


def _with_attributes(
    node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A function's node, with its caller's attributes in place of its references to them."""
    if not any(a.ref_attr_name for each in nested_nodes([node]) for a in each.attribute):
        return node
    twin = onnx.NodeProto()
    twin.CopyFrom(node)
    for each in list(nested_nodes([twin])):
        for index, attribute in reversed(list(enumerate(each.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                del each.attribute[index]
    return twin


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """The nodes in topological order, which the format requires but graph editors forget."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    reads = [*map(names_read_by, nodes)]
    if all(makers.get(name, -1) < index for index, names in enumerate(reads) for name in names):
        return nodes
    needs = {
        index: {makers[name] for name in names if name in makers}
        for index, names in enumerate(reads)
    }
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ModelError("its nodes read each other's outputs in a cycle.") from None


def names_read_by(node: onnx.NodeProto) -> set[str]:
    """The names that a node reads, those that its subgraphs take from outside included."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {value.name for value in graph.output}.union(*map(names_read_by, graph.node)) - own
    return names
