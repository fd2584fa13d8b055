"""The operators of `ai.onnx.ml` that make and read maps.

ZipMap's keys are in the order of the labels, where ONNX Runtime sorts them.
"""

from typing import Any

from serrano_py.core.dtypes import FLOAT32, INT64, STRING, is_string
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.classifiers import class_labels, one_list
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import maps

_CASTS = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


def _keys_attribute(keys: maps.Keys, for_strings: str, for_integers: str) -> dict[str, Any]:
    return {for_strings if is_string(maps.key_type(keys)) else for_integers: keys}


@converts("ZipMap", domain=ML)
def _read_zip_map(node: OnnxNode) -> Converted:
    return node.apply(maps.ZipMapOperator(class_labels(node).tolist()), node.input(0))


@writes(maps.ZipMapOperator)
def _write_zip_map(w: Writer, op: maps.ZipMapOperator, x: Symbol) -> Any:
    labels = _keys_attribute(op.keys, "classlabels_strings", "classlabels_int64s")
    return w.node("ZipMap", x, domain=ML, **labels)


@converts("DictVectorizer", domain=ML)
def _read_dict_vectorizer(node: OnnxNode) -> Converted:
    keys = one_list(node, {"string_vocabulary": STRING, "int64_vocabulary": INT64})
    return node.apply(maps.DictVectorizerOperator(keys.tolist()), node.input(0))


@writes(maps.DictVectorizerOperator)
def _write_dict_vectorizer(w: Writer, op: maps.DictVectorizerOperator, x: Symbol) -> Any:
    vocabulary = _keys_attribute(op.keys, "string_vocabulary", "int64_vocabulary")
    return w.node("DictVectorizer", x, domain=ML, **vocabulary)


@converts("CastMap", domain=ML)
def _read_cast_map(node: OnnxNode) -> Converted:
    to, length = _CASTS[node.choice("cast_to", [*_CASTS])], node["max_map"]
    if node.choice("map_form", ("DENSE", "SPARSE")) == "DENSE":
        length = None
    elif length < 1:
        raise ModelError(f"its max_map must be positive, not {length}.")
    return node.apply(maps.CastMapOperator(to, length), node.input(0))


@writes(maps.CastMapOperator)
def _write_cast_map(w: Writer, op: maps.CastMapOperator, x: Symbol) -> Any:
    to = next(name for name, dtype in _CASTS.items() if dtype == op.to)
    form = "DENSE" if op.length is None else "SPARSE"
    return w.node("CastMap", x, domain=ML, cast_to=to, map_form=form, max_map=op.length)
