"""Sequences and optionals."""

from typing import Any

from serrano_py.core.containers import ContainerSpec
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.onnx_io.alike import mirrors, writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.types import type_of
from serrano_py.onnx_io.writer import Writer, type_code, type_proto, writes
from serrano_py.operators import containers

mirrors("SequenceConstruct", containers.SequenceConstructOperator)
mirrors("SequenceErase", containers.SequenceEraseOperator)
mirrors("SequenceInsert", containers.SequenceInsertOperator)
mirrors("SequenceLength", containers.SequenceLengthOperator)
mirrors("SplitToSequence", containers.SplitToSequenceOperator)
writes_alike("Optional", containers.OptionalOperator)
writes_alike("OptionalGetElement", containers.OptionalGetElementOperator)
writes_alike("OptionalHasElement", containers.OptionalHasElementOperator)
writes_alike("SequenceAt", containers.SequenceAtOperator)
writes_alike("ConcatFromSequence", containers.ConcatFromSequenceOperator)


@converts("SequenceAt", "ConcatFromSequence")
def _read_opening(node: OnnxNode) -> Converted:
    is_one = node.op_type == "SequenceAt"
    kind = containers.SequenceAtOperator if is_one else containers.ConcatFromSequenceOperator
    rank = getattr(node.input(0).spec, "rank", None)
    return node.apply(node.operator(kind, rank=rank), *node.inputs)


@converts("SequenceEmpty")
def _read_sequence_empty(node: OnnxNode) -> Converted:
    return node.apply(containers.EmptyOperator(node.dtype("dtype", FLOAT32), None, True, False))


@converts("Optional")
def _read_optional(node: OnnxNode) -> Converted:
    declared = node["type"]
    if node.inputs:
        return node.apply(containers.OptionalOperator(), node.input(0))
    if declared is None:
        raise ModelError("needs an input or a type.")
    dtype, shape, is_sequence, _ = type_of(declared, "its value")
    return node.apply(
        containers.EmptyOperator(dtype, None if shape is None else len(shape), is_sequence, True)
    )


@writes(containers.EmptyOperator)
def _write_empty(w: Writer, op: containers.EmptyOperator) -> Any:
    if not op.is_optional:
        return w.node("SequenceEmpty", dtype=type_code(op.dtype))
    value = ContainerSpec(op.dtype, op.rank, op.is_sequence, is_optional=False)
    return w.node("Optional", type=type_proto(value))


def _is_optional(node: OnnxNode) -> bool:
    return any(isinstance(x.spec, ContainerSpec) for x in node.inputs)


@converts("OptionalGetElement")
def _read_get_element(node: OnnxNode) -> Converted:
    x = node.input(0)
    return node.apply(containers.OptionalGetElementOperator(), x) if _is_optional(node) else x


@converts("OptionalHasElement")
def _read_has_element(node: OnnxNode) -> Converted:
    if _is_optional(node):
        return node.apply(containers.OptionalHasElementOperator(), node.input(0))
    return node.graph.constant(bool(node.inputs))
