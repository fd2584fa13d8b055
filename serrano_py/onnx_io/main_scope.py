"""The main graph's nodes, whose results keep their names, and which may have to be deferred."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.text import printable
from serrano_py.graph.deferred import defer
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.onnx_io.custom import Factories
from serrano_py.onnx_io.files import ModelFile
from serrano_py.onnx_io.nodes import Opsets, RankChoiceError, nested_nodes
from serrano_py.onnx_io.scopes import Scope, names_read_by
from serrano_py.operators.views import IdentityOperator


class MainScope(Scope):
    def __init__(
        self,
        file: ModelFile,
        graph: Graph,
        opsets: Opsets,
        expects_then: bool,
        factories: Factories,
    ) -> None:
        super().__init__(file, graph, opsets, expects_then=expects_then, factories=factories)
        self.may_defer = True
        self._named, self._deferred = set[Symbol](), set[Symbol]()

    def define(self, name: str, symbol: Symbol) -> None:
        super().define(name, symbol)
        self._named.add(symbol)

    def results(self, proto: onnx.NodeProto) -> Sequence[Symbol | None]:
        if self._deferred and not self._deferred.isdisjoint(self._read_by(proto).values()):
            return self._defer(proto)
        try:
            return super().results(proto)
        except RankChoiceError:
            return self._defer(proto)

    def _define_result(self, name: str, symbol: Symbol, proto: onnx.NodeProto) -> None:
        if symbol in self._named:
            (symbol,) = self.graph.add(IdentityOperator(), [symbol], proto.name or None)
        self.define(name, symbol)
        self.graph.rename(symbol, name)

    def _read_by(self, proto: onnx.NodeProto) -> dict[str, Symbol]:
        return {name: self.value(name) for name in sorted(names_read_by(proto)) if name}

    def _defer(self, proto: onnx.NodeProto) -> list[Symbol | None]:
        read = self._read_by(proto)
        constants = {name: x.array for name, x in read.items() if x.role is Role.CONSTANT}
        inputs = {name: x for name, x in read.items() if name not in constants}
        node = self._self_contained(proto)
        build = _Conversion(
            self._context,
            self.opsets,
            self.expects_then,
            self.factories,
            node,
            constants,
            [*inputs],
        )
        outputs = defer(build, [*inputs.values()], proto.op_type, proto.name)
        self._deferred.update(outputs)
        results = iter(outputs)
        return [next(results) if name else None for name in proto.output]

    def _self_contained(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        """A copy that keeps neither the whole model alive nor a need for its data files."""
        twin = onnx.NodeProto()
        twin.CopyFrom(proto)
        for attribute in (a for node in nested_nodes([twin]) for a in node.attribute):
            for tensor in (attribute.t, *attribute.g.initializer):
                if tensor.data_location == onnx.TensorProto.EXTERNAL:
                    tensor.CopyFrom(
                        onnx.numpy_helper.from_array(self.file.array(tensor), tensor.name)
                    )
        return twin

    @cached_property
    def _context(self) -> onnx.ModelProto:
        """What a converter may need of the model: its functions, and the types that it declares."""
        model = self.file.proto
        declared = onnx.GraphProto(value_info=model.graph.value_info, output=model.graph.output)
        return onnx.ModelProto(functions=model.functions, graph=declared)


@dataclass(frozen=True, eq=False)
class _Conversion:
    """Converts one node, for inputs of whichever ranks it is called with."""

    context: onnx.ModelProto
    opsets: Opsets
    expects_then: bool
    factories: Factories
    node: onnx.NodeProto
    constants: dict[str, Array | None]
    inputs: list[str]

    def __repr__(self) -> str:
        return printable(f"<ONNX {self.node.op_type}>")

    def __call__(self, graph: Graph, *inputs: Symbol) -> list[Symbol]:
        values = {name: graph.constant(array) for name, array in self.constants.items()}
        values.update(zip(self.inputs, inputs, strict=True))
        file = ModelFile(self.context, None, None)
        scope = Scope(file, graph, self.opsets, values, self.expects_then, self.factories)
        try:
            scope.bind(self.node, scope.results(self.node))
        except ModelError as error:  # in a plan, it is the shapes that were fed that do not fit
            raise InputError(str(error)) from None
        return [scope.value(name) for name in self.node.output if name]
