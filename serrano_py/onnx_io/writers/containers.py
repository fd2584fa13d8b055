"""Sequences and optionals, which came from ONNX and go back as they came."""

from __future__ import annotations

from typing import Any

from serrano_py.core import settings
from serrano_py.core.containers import ContainerSpec
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.descriptions import op_type_of
from serrano_py.onnx_io.writer import Writer, type_code, type_proto, writes
from serrano_py.operators import containers


@writes(
    containers.Boxing,
    containers.ConcatFromSequenceOperator,
    containers.OptionalGetElementOperator,
    containers.OptionalHasElementOperator,
    containers.SequenceAtOperator,
    containers.SequenceLengthOperator,
)
def _alike(w: Writer, op: Any, *inputs: Symbol) -> Any:
    given = settings.settings_of(op).items()
    return w.node(op_type_of(op), *inputs, **{k: int(v) for k, v in given if k != "rank"})


@writes(containers.EmptyOperator)
def _empty(w: Writer, op: containers.EmptyOperator) -> Any:
    if not op.is_optional:
        return w.node("SequenceEmpty", dtype=type_code(op.dtype))
    value = ContainerSpec(op.dtype, op.rank, op.is_sequence, is_optional=False)
    return w.node("Optional", type=type_proto(value))
