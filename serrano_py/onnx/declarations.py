"""A model's inputs, outputs and metadata, in the forms that ONNX Runtime gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from serrano_py.core.errors import InputError
from serrano_py.core.specs import TensorSpec
from serrano_py.models.model import Model
from serrano_py.onnx.options import FixedAxes
from serrano_py.onnx_io.reader import FIRST_IR_WITH_DEFAULTS
from serrano_py.onnx_io.writer import type_code

Axis = int | str | None

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True, eq=False)
class NodeArg:
    """An input or an output. The shape of a sequence, a map or an unknown rank is empty."""

    name: str
    type: str
    shape: list[Axis]


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declarations:
    """What a file declares. It keeps no reference to the file, whose nodes may hold weights."""

    def __init__(self, model: onnx.ModelProto, fixed: FixedAxes) -> None:
        graph = model.graph
        stored = {tensor.name for tensor in graph.initializer}
        listed = [_node_arg(value, fixed) for value in graph.input]
        can_override = model.ir_version >= FIRST_IR_WITH_DEFAULTS
        self.inputs = [x for x in listed if x.name not in stored]
        self.initializers = [x for x in listed if x.name in stored and can_override]
        self.outputs = [_node_arg(value, fixed) for value in graph.output]
        self.metadata = ModelMetadata(
            model.producer_name,
            graph.name,
            model.domain,
            model.doc_string,
            graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def complete_outputs(self, model: Model) -> None:
        """Fill in what the file leaves open and shape inference knows, as ONNX Runtime does.

        A tensor's type is that of its results. skl2onnx declares double for trees that give float.
        """
        inputs, outputs = model.inputs, model.outputs
        overridden = {
            name: length
            for x in self.inputs
            if x.shape
            for name, length in zip(inputs[x.name].shape, x.shape, strict=False)
            if isinstance(name, str) and isinstance(length, int)
        }
        self.outputs = [_completed(y, outputs.get(y.name), overridden) for y in self.outputs]


def _completed(y: NodeArg, spec: TensorSpec | None, overridden: Mapping[str, int]) -> NodeArg:
    if type(spec) is not TensorSpec or (y.type and not y.type.startswith("tensor")):
        return y
    inferred = [
        overridden.get(axis, axis) if isinstance(axis, str) else axis for axis in spec.shape
    ]
    shape = y.shape or inferred
    if len(shape) == len(inferred):
        shape = list(map(_more_exact, shape, inferred))
    return NodeArg(y.name, f"tensor({_element_name(type_code(spec.dtype))})", shape)


def _more_exact(declared: Axis, inferred: Axis) -> Axis:
    """A length says more than a name, and a name more than None. The file wins a tie."""
    return max(declared, inferred, key=lambda axis: (isinstance(axis, int), axis is not None))


def _node_arg(value: onnx.ValueInfoProto, fixed: FixedAxes) -> NodeArg:
    kind = value.type
    held = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    shape = [_axis(dim, fixed, value.name) for dim in held.tensor_type.shape.dim]
    return NodeArg(value.name, _type_name(kind), shape)


def _axis(dim: onnx.TensorShapeProto.Dimension, fixed: FixedAxes, owner: str) -> Axis:
    declared = dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
    given = (
        declared,
        fixed.by_name.get(dim.dim_param),
        fixed.by_denotation.get(dim.denotation.lower()),
    )
    lengths = sorted({length for length in given if length is not None})
    if len(lengths) > 1:
        raise InputError(
            f"The free dimension overrides conflict: an axis of {owner!r} would have the lengths"
            f" {lengths}. Remove an override."
        )
    return lengths[0] if lengths else dim.dim_param or None


def _type_name(kind: onnx.TypeProto) -> str:
    """Such as "seq(map(int64,tensor(float)))". It is empty if the file declares no type."""
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.elem_type:
            return f"tensor({_element_name(kind.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key, value = kind.map_type.key_type, kind.map_type.value_type
            return f"map({_element_name(key)},{_type_name(value)})"
    return ""


def _element_name(code: int) -> str:
    is_known = code in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(code) if is_known else code).lower()
