"""Sequences and optionals."""

from serrano_py.core.containers import ContainerSpec
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.onnx_io.types import type_of
from serrano_py.operators import containers

_PLAIN: dict[str, type[Operator]] = {
    "SequenceConstruct": containers.SequenceConstructOperator,
    "SequenceErase": containers.SequenceEraseOperator,
    "SequenceInsert": containers.SequenceInsertOperator,
    "SequenceLength": containers.SequenceLengthOperator,
}


@converts(*_PLAIN)
def _plain(node: Node) -> Converted:
    return node.apply(_PLAIN[node.op_type](), *node.inputs)


@converts("SequenceEmpty")
def _sequence_empty(node: Node) -> Converted:
    return node.apply(containers.EmptyOperator(node.dtype("dtype", FLOAT32), None, True, False))


@converts("SequenceAt")
def _sequence_at(node: Node) -> Converted:
    rank = getattr(node.input(0).spec, "rank", None)
    return node.apply(containers.SequenceAtOperator(rank), *node.inputs)


@converts("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Converted:
    rank = getattr(node.input(0).spec, "rank", None)
    op = containers.ConcatFromSequenceOperator(node["axis"], node["new_axis"], rank)
    return node.apply(op, node.input(0))


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> Converted:
    return node.apply(
        containers.SplitToSequenceOperator(node["axis"], node["keepdims"]), *node.inputs
    )


@converts("Optional")
def _optional(node: Node) -> Converted:
    declared = node["type"]
    if node.inputs:
        return node.apply(containers.OptionalOperator(), node.input(0))
    if declared is None:
        raise ModelError("needs an input or a type.")
    dtype, shape, is_sequence, _ = type_of(declared, "its value")
    return node.apply(
        containers.EmptyOperator(dtype, None if shape is None else len(shape), is_sequence, True)
    )


def _is_optional(node: Node) -> bool:
    return any(isinstance(x.spec, ContainerSpec) for x in node.inputs)


@converts("OptionalGetElement")
def _get_element(node: Node) -> Converted:
    x = node.input(0)
    return node.apply(containers.OptionalGetElementOperator(), x) if _is_optional(node) else x


@converts("OptionalHasElement")
def _has_element(node: Node) -> Converted:
    if _is_optional(node):
        return node.apply(containers.OptionalHasElementOperator(), node.input(0))
    return node.graph.constant(bool(node.inputs))
