"""Operators that mirror one of ONNX's, which its schema says how to write."""

from __future__ import annotations

from typing import Any

import onnx

from serrano_py.core import inference, settings
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.descriptions import op_type_of
from serrano_py.onnx_io.nodes import signature_of
from serrano_py.onnx_io.writer import OPSET, Input, Writer, writes
from serrano_py.operators.rare.base import RareOperator
from serrano_py.operators.rare.scattering import ScatterNDOperator


@writes(RareOperator)
def _rare(w: Writer, op: RareOperator, *data: Input) -> Any:
    signature = signature_of(op_type_of(op), OPSET)
    if signature is None:
        raise ModelError(f"{inference.title(op)} is newer than opset {OPSET}, which files use.")
    given, others = settings.settings_of(op), iter(data)
    inputs = [
        _as_input(w, given.pop(name)) if name in given else next(others, None)
        for name in signature.inputs
    ]
    attributes = {
        name: float(value)
        if value is not None and signature.attributes[name].type.value == onnx.AttributeProto.FLOAT
        else value
        for name, value in given.items()
        if value != ()
    }
    return w.node(op_type_of(op), *inputs, outputs=len(signature.schema.outputs), **attributes)


def _as_input(w: Writer, setting: Any) -> Input:
    is_vector = isinstance(setting, tuple) or (
        isinstance(setting, Symbol) and setting.spec.size != 1
    )
    return w.vector(setting) if is_vector else w.scalar(setting)


@writes(ScatterNDOperator)
def _scatter(
    w: Writer, op: ScatterNDOperator, data: Symbol, indices: Symbol, updates: Symbol
) -> Any:
    if op.reduction == "mean":
        raise ModelError(f"{inference.title(op)} has no mean in opset {OPSET}, which files use.")
    return _rare(w, op, data, w.cast(indices, INT64), updates)
