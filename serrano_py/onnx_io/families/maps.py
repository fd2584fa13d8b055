"""The operators of `ai.onnx.ml` that make and read maps."""

from typing import Any

from serrano_py.core.dtypes import is_string
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.classifiers import class_labels
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import maps


@converts("ZipMap", domain=ML)
def _read_zip_map(node: OnnxNode) -> Converted:
    return node.apply(maps.ZipMapOperator(class_labels(node).tolist()), node.input(0))


@writes(maps.ZipMapOperator)
def _write_zip_map(w: Writer, op: maps.ZipMapOperator, x: Symbol) -> Any:
    name = "classlabels_strings" if is_string(maps.key_type(op.keys)) else "classlabels_int64s"
    labels: dict[str, Any] = {name: op.keys}
    return w.node("ZipMap", x, domain=ML, **labels)
