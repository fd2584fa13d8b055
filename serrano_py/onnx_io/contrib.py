"""ONNX Runtime's contrib operators, of the domain `com.microsoft`, which `onnx` has no schemas for.

Each converter comes with its operator's signature, in `@converts_contrib`. A node stays one
operator in the graph, a composite of what its converter builds, and so is saved as it came.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

import onnx
from onnx.defs import OpSchema

from serrano_py.core import settings
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.lazy import import_all
from serrano_py.core.operator import Options
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io import families
from serrano_py.onnx_io.files import ModelFile
from serrano_py.onnx_io.nodes import (
    CONTRIB_SCHEMAS,
    CONVERTERS,
    Converted,
    Converter,
    OnnxNode,
    Schema,
)
from serrano_py.onnx_io.writer import OPSET, Name, Writer, writes
from serrano_py.operators.composite import Composite

CONTRIB, CONTRIB_VERSION = "com.microsoft", 1

ContribConverter: TypeAlias = Callable[["ContribNode"], Converted]
_COMPOSERS: dict[str, ContribConverter] = {}
_NO_FILE = ModelFile(onnx.ModelProto(), None, None)

_Kind, _Option = OpSchema.AttrType, OpSchema.FormalParameterOption
_WITHOUT_DEFAULT: dict[Any, tuple[Any, bool]] = {
    annotation: (kind, required)
    for python_type, kind in [
        (int, _Kind.INT),
        (float, _Kind.FLOAT),
        (str, _Kind.STRING),
        (tuple[int, ...], _Kind.INTS),
        (tuple[float, ...], _Kind.FLOATS),
        (tuple[str, ...], _Kind.STRINGS),
    ]
    for annotation, required in [(python_type, True), (python_type | None, False)]
}


def converts_contrib(
    op_type: str,
    inputs: str,
    outputs: str = "Y",
    /,
    constant_inputs: tuple[int, ...] = (),
    frozen_inputs: Sequence[int] = (),
    size_input: int | None = None,
    **attributes: Any,
) -> Callable[[ContribConverter], ContribConverter]:
    """Register a converter, with the signature that ONNX Runtime gives its operator.

        @converts_contrib("Example", "X scale bias? rest...", "Y mean?", heads=int, epsilon=1e-5)

    `?` marks an input or output that may be absent, and `...` any number of them. An attribute is
    given by its default; by its type if it is required; or by `type | None`.

    An attribute or an input that a node has and the converter does not read is refused by name. The
    converter runs again for each plan, on symbols: it cannot look at an initializer's values. The
    exception is the `size_input`, a number that shapes depend on, which it finds in `node.size`.
    """
    declare_contrib(op_type, inputs, outputs, **attributes)
    read = functools.partial(_read, size_input)
    CONVERTERS[CONTRIB, op_type] = Converter(read, constant_inputs, frozen_inputs)

    def register(convert: ContribConverter) -> ContribConverter:
        _COMPOSERS[op_type] = convert
        return convert

    return register


def declare_contrib(op_type: str, inputs: str, outputs: str, /, **attributes: Any) -> None:
    """Register a signature alone, in the notation of `converts_contrib`."""
    declared = [_attribute(name, given) for name, given in attributes.items()]
    whole = OpSchema(
        op_type,
        CONTRIB,
        CONTRIB_VERSION,
        inputs=_formals(inputs),
        outputs=_formals(outputs),
        attributes=declared,
    )
    CONTRIB_SCHEMAS[CONTRIB, op_type] = Schema.of(whole)


def _attribute(name: str, given: Any) -> OpSchema.Attribute:
    if given in _WITHOUT_DEFAULT:
        kind, required = _WITHOUT_DEFAULT[given]
        return OpSchema.Attribute(name, kind, required=required)
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, given))


def _formals(names: str) -> list[OpSchema.FormalParameter]:
    options = {"?": _Option.Optional, ".": _Option.Variadic}
    return [
        OpSchema.FormalParameter(
            name.rstrip("?."), "tensor(float)", param_option=options.get(name[-1], _Option.Single)
        )
        for name in names.split()
    ]


class ContribOperator(Composite):
    """A node of ONNX Runtime's own. `given` and `wanted` say which inputs and outputs it names.

    The input at `size_input` is the setting `size`, and does not count as given.
    """

    _symbolic_settings = ("size",)

    def __init__(
        self,
        op_type: str,
        attributes: tuple[tuple[str, Any], ...],
        given: tuple[bool, ...],
        wanted: tuple[bool, ...],
        size_input: int | None = None,
        size: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.op_type, self.attributes, self.given, self.wanted = op_type, attributes, given, wanted
        self.size_input = size_input
        self.size: Any = None if size is None else settings.integer(size, "size")

    @property
    def _operator_kind(self) -> str:
        return self.op_type

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        try:
            return ContribNode(self, inputs).converted()
        except ModelError as error:  # in a plan, it is the shapes that were fed that do not fit
            raise InputError(str(error)) from None

    def _infer_open(self, *inputs: TensorSpec) -> list[TensorSpec]:
        graph = Graph()
        op = settings.replace(self, size=graph.placeholder(self.size))
        return [y.spec for y in op.compose(*map(graph.placeholder, inputs))]

    def proto(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
        import_all(families)  # in a process that has unpickled this, and read no file
        node = onnx.NodeProto(op_type=self.op_type, domain=CONTRIB)
        node.input[:] = _spread(inputs, self.given, "")
        node.output[:] = _spread(outputs, self.wanted, "")
        declared = CONTRIB_SCHEMAS[CONTRIB, self.op_type].attributes
        node.attribute.extend(
            onnx.helper.make_attribute(name, value, attr_type=declared[name].type.value)
            for name, value in self.attributes
        )
        return node


def _spread(items: Sequence[Any], present: Sequence[bool], gap: Any) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if is_present else gap for is_present in present]


class ContribNode(OnnxNode):
    """A `ContribOperator` as its converter sees it. It belongs to no scope."""

    def __init__(self, op: ContribOperator, inputs: Sequence[Symbol]) -> None:
        self.graph, self.opset, self.name = inputs[0].graph, OPSET, ""
        self.file = _NO_FILE
        #: A number or a size in a plan, and a symbol before that. None if the input is absent.
        self.size: Any = op.size.reshape(()) if isinstance(op.size, Symbol) else op.size
        proto = op.proto(["x"] * len(inputs), ["y"] * sum(op.wanted))
        self._check(proto, _spread(inputs, op.given, None))
        self._unread_inputs = {index for index, given in enumerate(op.given) if given}

    def optional(self, index: int | str) -> Symbol | None:
        self._unread_inputs.discard(self._position(index))
        return super().optional(index)

    def converted(self) -> list[Symbol]:
        found = _COMPOSERS[self.op_type](self)
        self.refuse_unread()
        if self._unread_inputs:
            name = self._input_name(min(self._unread_inputs))
            raise ModelError(f"its input {name!r} is not supported.")
        results = dict(enumerate([found] if isinstance(found, Symbol) else found))
        wanted = [index for index in range(len(self.proto.output)) if self.wants(index)]
        for index in wanted:
            if results.get(index) is None:
                name = self.schema.whole.outputs[index].name
                raise ModelError(f"its output {name!r} is not supported.")
        return [results[index] for index in wanted]


def _read(size_input: int | None, node: OnnxNode) -> Converted:
    attributes = tuple((name, node[name]) for name in sorted(node.unread, key=str))
    node.refuse_unread()
    inputs = [node.optional(index) for index in range(len(node.proto.input))]
    for formal in node.schema.whole.inputs:
        if formal.option == _Option.Single:
            node.input(formal.name)  # which refuses a node that lacks it
    size = None
    if size_input is not None and (size := node.optional(size_input)) is not None:
        if size.ndim > 1:
            raise ModelError(f"{node.schema.inputs[size_input]} is one number, not {size.shape}.")
        inputs[size_input] = None
    given, wanted = tuple(x is not None for x in inputs), tuple(map(bool, node.proto.output))
    if not any(given):
        raise ModelError("has no inputs.")
    op = ContribOperator(node.op_type, attributes, given, wanted, size_input, size)
    op.operator_label = node.name or None
    return _spread(node.graph.apply(op, [x for x in inputs if x is not None]), wanted, None)


@writes(ContribOperator)
def _write(w: Writer, op: ContribOperator, *inputs: Symbol) -> list[Name]:
    outputs = w.fresh_names(sum(op.wanted))
    node = op.proto([w.name(x) for x in inputs], outputs)
    if op.size_input is not None and op.size is not None:
        node.input[op.size_input] = w.name(op.size)
    w.nodes.append(node)
    return outputs
