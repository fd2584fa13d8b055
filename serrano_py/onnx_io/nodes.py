"""One ONNX node as its converter sees it, and the table of converters.

The installed `onnx` package's schemas say which attributes an operator has in the model's opset,
and what they default to. So most differences between opsets need no code at all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import onnx

from serrano_py.core import settings
from serrano_py.core.dtypes import DType
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.onnx_io.files import dtype_of

if TYPE_CHECKING:
    from serrano_py.onnx_io.scopes import Scope

#: A symbol, or one for each output, with None for those that the node does not want.
#: `NotImplemented` leaves this node to the function body that its schema defines it by.
Converted: TypeAlias = Any


class RankChoiceError(Exception):
    """Shapes choose between ranks, so the main graph's node that is being read must be deferred."""


class Converter(NamedTuple):
    convert: Callable[[Node], Converted]
    #: The inputs that are settings or scales, and so do not make an initializer a parameter.
    constant_inputs: tuple[int, ...]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *op_types: str, constant_inputs: tuple[int, ...] = ()
) -> Callable[[Callable[[Node], Converted]], Callable[[Node], Converted]]:
    def register(convert: Callable[[Node], Converted]) -> Callable[[Node], Converted]:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(convert, constant_inputs)))
        return convert

    return register


class Signature(NamedTuple):
    """What the schema of one operator in one opset says."""

    schema: Any
    attributes: dict[str, Any]
    inputs: list[str]


#: What ONNX Runtime runs, and its optimizers write, in opsets that lack it; and the standard
#: operator that it became.
_AHEAD_OF_THE_STANDARD = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
    "ThresholdedRelu": ("ThresholdedRelu", 10),
}


@functools.lru_cache(maxsize=4096)
def signature_of(op_type: str, opset: int) -> Signature | None:
    if op_type in _AHEAD_OF_THE_STANDARD:
        op_type, since = _AHEAD_OF_THE_STANDARD[op_type]
        opset = max(opset, since)
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None
    return Signature(schema, dict(schema.attributes), [each.name for each in schema.inputs])


class Node:
    """A converter must read every attribute that the node has: none is ever ignored."""

    def __init__(
        self, proto: onnx.NodeProto, inputs: list[Symbol | None], scope: Scope, name: str
    ) -> None:
        opset, signature = scope.opset, signature_of(proto.op_type, scope.opset)
        assert signature is not None
        self.proto, self.op_type, self.name, self.schema = (
            proto,
            proto.op_type,
            name,
            signature.schema,
        )
        self.scope, self.graph, self.opset, self.file = scope, scope.graph, opset, scope.file
        self._inputs, self._signature = inputs, signature
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self._attributes)
        schema = signature.schema
        for attribute, declared in signature.attributes.items():
            if declared.required and attribute not in self._attributes:
                raise ModelError(f"lacks its attribute {attribute!r}.")
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise ModelError(f"cannot have {len(inputs)} inputs in opset {opset}.")
        if not schema.min_output <= len(proto.output) <= schema.max_output:
            raise ModelError(f"cannot have {len(proto.output)} outputs in opset {opset}.")

    @property
    def inputs(self) -> list[Symbol]:
        """All the inputs up to the last that is present."""
        count = max((i + 1 for i, x in enumerate(self._inputs) if x is not None), default=0)
        return [self.input(index) for index in range(count)]

    def input(self, index: int) -> Symbol:
        found = self.optional(index)
        if found is None:
            raise ModelError(f"lacks its input {index}.")
        return found

    def optional(self, index: int) -> Symbol | None:
        return self._inputs[index] if index < len(self._inputs) else None

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or its default in this opset; `default` where the opset has neither."""
        declared = self._signature.attributes.get(name)
        if declared is None:
            return default
        self.unread.discard(name)
        attribute = self._attributes.get(name, declared.default_value)
        if name in self._attributes and attribute.type != declared.type.value:
            raise ModelError(f"its attribute {name!r} must be of the type {declared.type.name}.")
        return (
            self._plain(onnx.helper.get_attribute_value(attribute)) if attribute.type else default
        )

    def setting(self, name: str, default: Any = None) -> Any:
        """What is an attribute in some opsets and an input in others: numbers, or a symbol."""
        if name not in self._signature.inputs:
            return self.get(name, default)
        symbol = self.optional(self._signature.inputs.index(name))
        if symbol is not None and symbol.role is Role.CONSTANT and symbol.array is not None:
            return settings.plain(symbol.array)
        return default if symbol is None else symbol

    def dtype(self, name: str, default: DType | None = None) -> Any:
        """An attribute that holds an element type."""
        code = self[name]
        if not code and default is None:
            raise ModelError(f"its attribute {name!r} names no element type.")
        return dtype_of(code, f"its attribute {name!r}") if code else default

    def choice(self, name: str, supported: Sequence[Any], default: Any = None) -> Any:
        """An attribute that must have one of a few values."""
        value = self.get(name, default)
        if value not in supported:
            raise ModelError(f"its attribute {name}={value!r} is not supported.")
        return value

    def apply(self, op: Operator, *inputs: Any) -> Any:
        """Call `op` under the node's name. Several results come as a tuple."""
        op.operator_label = self.name or None
        results = self.graph.apply(op, inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._plain, value))
        if isinstance(value, onnx.TensorProto):
            return self.file.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, and those in their subgraphs."""
    stack = [iter(nodes)]
    while stack:
        node = next(stack[-1], None)
        if node is None:
            stack.pop()
        else:
            yield node
            stack += [iter(graph.node) for graph in subgraphs(node)]
