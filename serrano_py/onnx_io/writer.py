"""Spelling an operator in standard ONNX nodes, and the table of how each is spelt."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from serrano_py.core import inference, settings
from serrano_py.core.containers import ContainerSpec, MapSpec
from serrano_py.core.dtypes import INT64, Array, DType, is_string
from serrano_py.core.errors import ModelError
from serrano_py.core.lazy import import_all
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io import families
from serrano_py.operators.composite import Composite

#: Fixed, and old enough for the runtimes that are in use.
OPSET, ML_OPSET, IR_VERSION = 21, 5, 10


class Name(str):
    """A value that has been written."""

    __slots__ = ()


#: What a node may read: a written value, an input of the operator, an array, or None for nothing.
Input: TypeAlias = "Name | Symbol | np.ndarray[Any, Any] | np.generic | None"
Spelling = TypeVar("Spelling", bound=Callable[..., Any])

SPELLINGS: dict[type, Callable[..., Any]] = {}


def writes(*kinds: type[Operator]) -> Callable[[Spelling], Spelling]:
    """Register `spell(writer, op, *inputs)`, which returns the result, or a sequence of them.

    The inputs are symbols, for their specs. A setting that the graph computes is a symbol too.
    It need only compute what the operator does outside training: the file also says which
    operator it is, so that we read back the operator, and never this spelling of it. A composite
    needs none if it can be composed while its axes are still open.
    """

    def register(spell: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(kinds, spell))
        return spell

    return register


def type_code(dtype: Any) -> int:
    dtype = np.dtype(dtype)
    return int(
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(object) if is_string(dtype) else dtype)
    )


def tensor_proto(array: Array, name: str | None = None) -> onnx.TensorProto:
    plain = array.astype(object) if is_string(array.dtype) else array
    return onnx.numpy_helper.from_array(plain, name)


def type_proto(spec: TensorSpec) -> onnx.TypeProto:
    if not isinstance(spec, ContainerSpec):
        return onnx.helper.make_tensor_type_proto(type_code(spec.dtype), spec.shape)
    shape = None if spec.rank is None else [None] * spec.rank
    proto = onnx.helper.make_tensor_type_proto(type_code(spec.element), shape)
    if isinstance(spec, MapSpec):
        proto = onnx.helper.make_map_type_proto(type_code(spec.key), proto)
    proto = onnx.helper.make_sequence_type_proto(proto) if spec.is_sequence else proto
    return onnx.helper.make_optional_type_proto(proto) if spec.is_optional else proto


class Writer:
    """Collects nodes. `names` has the name of each symbol that they may read."""

    def __init__(self, names: dict[Symbol, Name], fresh: Iterator[Name] | None = None) -> None:
        import_all(families)  # which fill `SPELLINGS`
        self.nodes: list[onnx.NodeProto] = []
        self._names = names
        self._fresh = fresh or (Name(f"t{number}") for number in itertools.count())

    def node(self, op_type: str, *inputs: Input, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, and return its result, or a list of them. Attributes of None are left out.

        `domain=` names another domain than the default one.
        """
        names = [self.name(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        results = self.fresh_names(outputs)
        given: dict[str, Any] = {
            key: tensor_proto(value) if isinstance(value, np.ndarray) else value
            for key, value in attributes.items()
            if value is not None
        }
        self.nodes.append(onnx.helper.make_node(op_type, names, results, **given))
        return results[0] if outputs == 1 else results

    def fresh_names(self, count: int) -> list[Name]:
        return list(itertools.islice(self._fresh, count))

    def name(self, x: Input) -> Name:
        if x is None or isinstance(x, Name):
            return x or Name("")
        if not isinstance(x, Symbol):
            return Name(self.node("Constant", value=np.asarray(x)))
        if x not in self._names:
            self._names[x] = self.name(x.array)
        return self._names[x]

    def cast(self, x: Input, dtype: DType) -> Any:
        if isinstance(x, Symbol) and x.dtype == dtype:
            return self.name(x)
        return self.node("Cast", x, to=type_code(dtype))

    def vector(self, setting: Any, dtype: DType = INT64) -> Input:
        """A setting as a tensor of rank 1, or None if it is absent."""
        if not isinstance(setting, Symbol):
            return None if setting is None else np.array(setting, dtype).reshape(-1)
        typed: Name = self.cast(setting, dtype)
        return typed if setting.ndim == 1 else self.node("Reshape", typed, np.array([-1], INT64))

    def scalar(self, setting: Any, dtype: DType = INT64) -> Input:
        """A setting as a tensor of rank 0, or None if it is absent."""
        if not isinstance(setting, Symbol):
            return None if setting is None else np.array(setting, dtype).reshape(())
        typed: Name = self.cast(setting, dtype)
        return typed if setting.ndim == 0 else self.node("Reshape", typed, np.zeros(0, INT64))

    def spell(self, op: Operator, inputs: Sequence[Symbol]) -> list[Name]:
        """Add the nodes for `op`, whose fed settings are the last of `inputs`."""
        op = op._for_call(training=False)
        if (dtype := op.output_type) is not None:
            uncast = self.spell(settings.replace(op, _output_type=None), inputs)
            return [self.cast(y, dtype) for y in uncast]
        spelling = next((SPELLINGS[kind] for kind in type(op).__mro__ if kind in SPELLINGS), None)
        if spelling is None and isinstance(op, Composite):
            return self.composed(lambda graph, *own: _expanded(op, graph, own), inputs)
        if spelling is None or not settings.is_builtin(op):
            why = "has no ONNX form" if settings.is_ours(type(op)) else "is Python code"
            raise ModelError(f"{inference.title(op)} {why}, which a file cannot hold.")
        op, data = settings.with_fed_symbols(op, inputs)
        results = spelling(self, op, *data)
        return [self.name(y) for y in (results if isinstance(results, list | tuple) else [results])]

    def composed(
        self, function: Callable[..., Sequence[Symbol]], inputs: Sequence[Symbol]
    ) -> list[Name]:
        """Add the nodes for what `function(graph, *inputs)` builds with our own operators."""
        body = Body.of(function, inputs)
        self._names.update({own: self.name(x) for own, x in zip(body.inputs, inputs, strict=True)})
        return self._spell_body(body)

    def subgraph(self, body: Body, captured: Sequence[Symbol]) -> onnx.GraphProto:
        """`body` for a node's attribute. Its last inputs are the `captured` values from here."""
        formals = body.inputs[: len(body.inputs) - len(captured)]
        given = [*self.fresh_names(len(formals)), *map(self.name, captured)]
        inner = Writer(dict(zip(body.inputs, given, strict=True)), self._fresh)
        results = [inner.node("Identity", y) for y in inner._spell_body(body)]
        inputs, outputs = (
            [
                onnx.helper.make_value_info(name, type_proto(unknown(x.ndim, x.dtype)))
                for name, x in zip(names, symbols, strict=False)
            ]
            for names, symbols in ((given, formals), (results, body.outputs))
        )
        return onnx.helper.make_graph(inner.nodes, "body", inputs, outputs)

    def _spell_body(self, body: Body) -> list[Name]:
        for operation in body.operations:
            results = self.spell(operation.operator, operation.inputs)
            self._names.update(zip(operation.outputs, results, strict=True))
        return [self.name(y) for y in body.outputs]

    def as_symbol(self, name: Name, spec: TensorSpec) -> Symbol:
        """A written value, for `composed` to go on from."""
        symbol = Graph().placeholder(spec)
        self._names[symbol] = name
        return symbol


def _expanded(op: Any, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
    whole, data = settings.with_fed_symbols(op, inputs)
    results: list[Symbol] = whole.expand(graph, data)
    return results
