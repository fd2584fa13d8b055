"""One ONNX node as its converter sees it, and the table of converters.

The installed `onnx` package's schemas say which attributes an operator has in the model's opset,
and what they default to. So most differences between opsets need no code at all.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import onnx

from serrano_py.core import settings
from serrano_py.core.dtypes import DType
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.onnx_io.files import ModelFile, dtype_of
from serrano_py.operators.creation import FillOperator

if TYPE_CHECKING:
    from serrano_py.onnx_io.scopes import Scope

#: A symbol, or one for each output, with None for those that the node does not want.
#: `NotImplemented` leaves this node to the function body that its schema defines it by.
Converted: TypeAlias = Any
Kind = TypeVar("Kind", bound=Operator)


class RankChoiceError(Exception):
    """Shapes choose between ranks, so the main graph's node that is being read must be deferred."""


class Converter(NamedTuple):
    convert: Callable[[OnnxNode], Converted]
    #: The inputs that are settings or scales, and so do not make an initializer a parameter.
    constant_inputs: tuple[int, ...]
    #: Those that make it a parameter which is not trainable, as a narrow weight and its scales do.
    frozen_inputs: Sequence[int] = ()


#: An operator's domain, which is "" for the default one, and its name.
OpId: TypeAlias = tuple[str, str]
DEFAULT_DOMAINS = ("", "ai.onnx")
#: The domain of classical machine learning: trees, linear models, and the steps before them.
ML = "ai.onnx.ml"


class Opsets(NamedTuple):
    """The versions of ONNX's two domains that some nodes are written in."""

    default: int
    ml: int

    def of(self, domain: str) -> int:
        return self.ml if domain == ML else self.default


CONVERTERS: dict[OpId, Converter] = {}


def id_of(node: onnx.NodeProto) -> OpId:
    return "" if node.domain in DEFAULT_DOMAINS else node.domain, node.op_type


def name_of(node: onnx.NodeProto) -> str:
    """How a message names the node's operator."""
    return ".".join(str(part) for part in id_of(node) if part)


def converts(
    *op_types: str,
    domain: str = "",
    constant_inputs: tuple[int, ...] = (),
    frozen_inputs: Sequence[int] = (),
) -> Callable[[Callable[[OnnxNode], Converted]], Callable[[OnnxNode], Converted]]:
    def register(convert: Callable[[OnnxNode], Converted]) -> Callable[[OnnxNode], Converted]:
        converter = Converter(convert, constant_inputs, frozen_inputs)
        CONVERTERS.update({(domain, n): converter for n in op_types})
        return convert

    return register


class Schema(NamedTuple):
    """The definition of one operator in one opset, with the parts that are slow to fetch."""

    whole: Any
    attributes: dict[str, Any]
    defaults: dict[str, onnx.AttributeProto]
    required: list[str]
    inputs: list[str]

    @staticmethod
    def of(whole: Any) -> Schema:
        attributes = dict(whole.attributes)
        defaults = {name: each.default_value for name, each in attributes.items()}
        required = [name for name, each in attributes.items() if each.required]
        return Schema(whole, attributes, defaults, required, [each.name for each in whole.inputs])


#: The schemas that the `onnx` package lacks. `contrib.py` registers them.
CONTRIB_SCHEMAS: dict[OpId, Schema] = {}

#: What ONNX Runtime runs, and its optimizers write, in opsets that lack it; and the standard
#: operator that it became.
_AHEAD_OF_THE_STANDARD = {
    "LayerNormalization": ("LayerNormalization", 17),
    # It became RMSNormalization, which has the same attributes but lacks its second output.
    "SimplifiedLayerNormalization": ("LayerNormalization", 17),
    "ThresholdedRelu": ("ThresholdedRelu", 10),
}


@functools.lru_cache(maxsize=4096)
def schema_of(op_id: OpId, opset: int) -> Schema | None:
    if op_id in CONTRIB_SCHEMAS:
        return CONTRIB_SCHEMAS[op_id]
    domain, op_type = op_id
    if not domain and op_type in _AHEAD_OF_THE_STANDARD:
        op_type, since = _AHEAD_OF_THE_STANDARD[op_type]
        opset = max(opset, since)
    try:
        return Schema.of(onnx.defs.get_schema(op_type, opset, domain))
    except (onnx.defs.SchemaError, TypeError):
        return None


class OnnxNode:
    """A converter must read every attribute that the node has: none is ever ignored."""

    def __init__(
        self, proto: onnx.NodeProto, inputs: list[Symbol | None], scope: Scope, name: str
    ) -> None:
        self.scope, self.graph, self.file, self.name = scope, scope.graph, scope.file, name
        #: The version of the node's own domain, or for a contrib operator of the default one.
        self.opset = scope.opsets.of(proto.domain)
        self._check(proto, inputs)

    def _check(self, proto: onnx.NodeProto, inputs: list[Symbol | None]) -> None:
        schema = schema_of(id_of(proto), self.opset)
        assert schema is not None
        self.proto, self.op_type, self.schema, self._inputs = proto, proto.op_type, schema, inputs
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self._attributes)
        for attribute in schema.required:
            if attribute not in self._attributes:
                raise ModelError(f"lacks its attribute {attribute!r}.")
        if not schema.whole.min_input <= len(inputs) <= schema.whole.max_input:
            raise ModelError(f"cannot have {len(inputs)} inputs in opset {self.opset}.")
        if not schema.whole.min_output <= len(proto.output) <= schema.whole.max_output:
            raise ModelError(f"cannot have {len(proto.output)} outputs in opset {self.opset}.")

    @property
    def inputs(self) -> list[Symbol]:
        """All the inputs up to the last that is present."""
        return self.inputs_but(())

    def inputs_but(self, names: Sequence[str]) -> list[Symbol]:
        """Like `inputs`, without those that the schema calls by these names."""
        count = max((i + 1 for i, x in enumerate(self._inputs) if x is not None), default=0)
        left_out = [index for index, name in enumerate(self.schema.inputs) if name in names]
        return [self.input(index) for index in range(count) if index not in left_out]

    def input(self, index: int | str) -> Symbol:
        found = self.optional(index)
        if found is None:
            raise ModelError(f"lacks its input {index!r}.")
        return found

    def optional(self, index: int | str) -> Symbol | None:
        """An input, by its index or by its name in the schema."""
        position = self._position(index)
        return self._inputs[position] if position < len(self._inputs) else None

    def _position(self, index: int | str) -> int:
        return self.schema.inputs.index(index) if isinstance(index, str) else index

    def _input_name(self, position: int) -> str:
        return self.schema.inputs[min(position, len(self.schema.inputs) - 1)]

    def refuse_unread(self) -> None:
        if self.unread:
            raise ModelError(f"its attribute {min(self.unread, key=str)!r} is not supported.")

    def input_or_filled(self, index: int | str, shape: Any, value: float, dtype: DType) -> Symbol:
        given = self.optional(index)
        return (
            self.graph.apply(FillOperator(shape, value, dtype), [])[0] if given is None else given
        )

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def has(self, attribute: str) -> bool:
        return attribute in self._attributes

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or its default in this opset; `default` where the opset has neither."""
        if (attribute := self.attribute(name)) is None:
            return default
        if attribute.type == attribute.TENSOR:
            return self.file.shared_array(attribute.t)
        return plain_attribute(self.file, onnx.helper.get_attribute_value(attribute))

    def attribute(self, name: str) -> onnx.AttributeProto | None:
        """Like `get`, as the file has it: a long list need not become Python's objects."""
        declared = self.schema.attributes.get(name)
        if declared is None:
            return None
        self.unread.discard(name)
        if (attribute := self._attributes.get(name)) is None:
            attribute = self.schema.defaults[name]
        elif attribute.type != declared.type.value:
            raise ModelError(f"its attribute {name!r} must be of the type {declared.type.name}.")
        return attribute if attribute.type else None

    def setting(self, name: str, default: Any = None) -> Any:
        """What is an attribute in some opsets and an input in others: numbers, or a symbol."""
        if name not in self.schema.inputs:
            return self.get(name, default)
        symbol = self.optional(self.schema.inputs.index(name))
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

    def flag(self, name: str) -> bool:
        """An attribute that is 0 or 1. Runtimes disagree on what any other number means."""
        return bool(self.choice(name, (0, 1), 0))

    def operator(self, kind: type[Kind], **given: Any) -> Kind:
        """An operator whose settings are the node's of the same names, except those `given`."""
        found = {name: self.setting(name) for name in settings.setting_names(kind)} | given
        optional = _with_defaults(kind.__init__)
        return kind(**{k: v for k, v in found.items() if v is not None or k not in optional})

    def apply(self, op: Operator, *inputs: Any) -> Any:
        """Call `op` under the node's name. Several results come as a tuple."""
        op.operator_label, op._follows_onnx = self.name or None, True
        results = self.graph.apply(op, inputs)
        return results[0] if len(results) == 1 else tuple(results)


def plain_attribute(file: ModelFile, value: Any) -> Any:
    """An attribute's value with tuples for lists, arrays for tensors and text for bytes."""
    if isinstance(value, list):
        return tuple(plain_attribute(file, item) for item in value)
    if isinstance(value, onnx.TensorProto):
        return file.array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@functools.cache
def _with_defaults(constructor: Callable[..., None]) -> set[str]:
    parameters = inspect.signature(constructor).parameters.values()
    return {each.name for each in parameters if each.default is not each.empty}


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
            if node.attribute:
                stack += [iter(graph.node) for graph in subgraphs(node)]
