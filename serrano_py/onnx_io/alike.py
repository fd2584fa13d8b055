"""Reading and writing an operator that mirrors one of ONNX's, by its schema alone.

Its settings have the names of that operator's attributes or inputs, and its own inputs are the
others, in order. A setting that the schema lacks is left out of the node.
"""

import functools
from typing import Any

import onnx

from serrano_py.core import inference, settings
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts, schema_of
from serrano_py.onnx_io.writer import OPSET, Input, Writer, writes


def mirrors(op_type: str, kind: type[Operator], constant_inputs: tuple[int, ...] = ()) -> None:
    reads_alike(op_type, kind, constant_inputs)
    writes_alike(op_type, kind)


def reads_alike(op_type: str, kind: type[Operator], constant_inputs: tuple[int, ...] = ()) -> None:
    @converts(op_type, constant_inputs=constant_inputs)
    def read(node: OnnxNode) -> Converted:
        return node.apply(node.operator(kind), *node.inputs_but(settings.setting_names(kind)))


def writes_alike(op_type: str, kind: type[Operator]) -> None:
    writes(kind)(functools.partial(written_alike, op_type))


def written_alike(op_type: str, w: Writer, op: Operator, *data: Input) -> Any:
    schema = schema_of(("", op_type), OPSET)
    if schema is None:
        raise ModelError(f"{inference.title(op)} is newer than opset {OPSET}, which files use.")
    given, others = settings.settings_of(op), iter(data)
    inputs = [
        _as_input(w, given[name]) if name in given else next(others, None) for name in schema.inputs
    ]
    attributes = {
        name: float(value) if declared.type.value == onnx.AttributeProto.FLOAT else value
        for name, declared in schema.attributes.items()
        if (value := given.get(name)) not in (None, ())
    }
    return w.node(op_type, *inputs, *others, outputs=len(schema.whole.outputs), **attributes)


def _as_input(w: Writer, setting: Any) -> Input:
    is_vector = isinstance(setting, tuple) or (
        isinstance(setting, Symbol) and setting.spec.size != 1
    )
    return w.vector(setting) if is_vector else w.scalar(setting)
