"""The types that a file declares."""

from typing import NamedTuple

import onnx

from serrano_py.core.containers import ContainerSpec, MapSpec
from serrano_py.core.dtypes import DType
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import has_shape
from serrano_py.core.specs import Shape, TensorSpec
from serrano_py.onnx_io.files import dtype_of


class Declared(NamedTuple):
    dtype: DType
    shape: Shape | None
    is_sequence: bool
    is_optional: bool


def type_of(proto: onnx.TypeProto, what: str) -> Declared:
    if is_optional := proto.HasField("optional_type"):
        proto = proto.optional_type.elem_type
    if is_sequence := proto.HasField("sequence_type"):
        proto = proto.sequence_type.elem_type
    if not proto.HasField("tensor_type"):
        raise ModelError(f"{what} is not a tensor, or a sequence or an optional of tensors.")
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type, what)
    return Declared(dtype, shape if tensor.HasField("shape") else None, is_sequence, is_optional)


def map_spec(proto: onnx.TypeProto, what: str) -> MapSpec | None:
    """None unless it is a map, or a sequence of maps."""
    if is_sequence := proto.HasField("sequence_type"):
        proto = proto.sequence_type.elem_type
    if not proto.HasField("map_type"):
        return None
    element = dtype_of(proto.map_type.value_type.tensor_type.elem_type, what)
    return MapSpec(dtype_of(proto.map_type.key_type, what), element, is_sequence)


def input_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    what = f"the input {value.name!r}"
    if (maps := map_spec(value.type, what)) is not None and not maps.is_sequence:
        return maps
    dtype, shape, is_sequence, is_optional = type_of(value.type, what)
    if is_sequence or is_optional:
        return ContainerSpec(dtype, None if shape is None else len(shape), is_sequence, is_optional)
    if shape is None:
        raise ModelError(f"{what} has no declared rank, which ONNX requires of a model's inputs.")
    return TensorSpec(shape, dtype)


def default_spec(value: onnx.ValueInfoProto, stored: TensorSpec) -> TensorSpec:
    """What may be fed in place of an initializer: as declared, if that describes that too."""
    shape = type_of(value.type, f"the input {value.name!r}").shape
    if shape is not None and has_shape(stored, declared := TensorSpec(shape, stored.dtype)):
        return declared
    return stored
