"""The operators of `ai.onnx.ml` that select, scale and encode features."""

from typing import Any

import numpy as np

from serrano_py.core.assumptions import concrete, fits, show
from serrano_py.core.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    STRING,
    Array,
    DType,
    dtype_name,
    is_float,
    is_string,
)
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.classifiers import numbers_of, one_list, rows_of
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.operators.arithmetic import (
    DivideOperator,
    MaxOperator,
    MinOperator,
    MultiplyOperator,
    SqrtOperator,
)
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator, check_indices
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import IsNaNOperator, WhereOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.ranking import SearchSortedOperator
from serrano_py.operators.requirements import require
from serrano_py.operators.strings import StringLookupOperator
from serrano_py.operators.views import FlattenOperator

_where, _is_nan = WhereOperator(), IsNaNOperator()


@converts("ArrayFeatureExtractor", domain=ML)
def _read_extractor(node: OnnxNode) -> Converted:
    x, indices = node.input(0), node.input(1)
    check_indices(indices.spec)
    if not x.ndim:
        raise ModelError("cannot take features from a scalar.")
    indices = CheckedClassOperator(x.lengths[-1], "index")(indices.reshape(-1))
    if x.ndim == 1:  # a vector is one row
        return node.apply(GatherOperator(0), x, indices.reshape(1, indices.lengths[0]))
    return node.apply(GatherOperator(-1), x, indices)


@converts("FeatureVectorizer", domain=ML)
def _read_feature_vectorizer(node: OnnxNode) -> Converted:
    """Each input is cut, or padded with zeros, to its number of features."""
    counts = node.get("inputdimensions", ())
    if len(counts) != len(node.inputs) or min(counts, default=-1) < 0:
        raise ModelError(f"needs inputdimensions for its {len(node.inputs)} inputs, not {counts}.")
    pieces = []
    for x, count in zip(map(numbers_of, node.inputs), counts, strict=True):
        rows = FlattenOperator(int(x.ndim > 1))(x.astype(FLOAT32))
        width = concrete(rows.spec.dims[1]) or 0  # an open one may be 0, for all that is known
        if width < count:
            rows = PadOperator([0, 0, 0, count - width])(rows)
        pieces.append(rows[:, :count].reshape(rows.lengths[0], count))
    return node.apply(ConcatOperator(1), *pieces)


def _per_feature(x: Symbol, values: Any, name: str, dtype: DType) -> Array:
    """An attribute that has one value for all features, or one for each."""
    if len(values) == 1:
        return np.array(values[0], dtype)
    if not (len(values) and x.ndim and fits(x.spec.dims[-1], len(values))):
        raise ModelError(
            f"needs one {name}, or one for each feature of {show(x.spec.dims)}, not {len(values)}."
        )
    return np.array(values, dtype)


@converts("Scaler", domain=ML)
def _read_scaler(node: OnnxNode) -> Converted:
    x = numbers_of(node.input(0))
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
    offset = _per_feature(x, node.get("offset", (0,)), "offset", x.dtype)
    scale = _per_feature(x, node.get("scale", (1,)), "scale", x.dtype)
    return node.apply(MultiplyOperator(), x - offset, scale).astype(FLOAT32)


@converts("Imputer", domain=ML)
def _read_imputer(node: OnnxNode) -> Converted:
    x = numbers_of(node.input(0))
    values = one_list(node, {"imputed_value_floats": FLOAT32, "imputed_value_int64s": INT64})
    if is_float(values.dtype) != is_float(x.dtype):
        raise ModelError(f"cannot impute {values.dtype} to {x.dtype}.")
    integer, real = node["replaced_value_int64"], node["replaced_value_float"]
    missing = real if is_float(x.dtype) else integer
    is_missing = _is_nan(x) if np.isnan(missing) else x == missing
    return node.apply(WhereOperator(), is_missing, _per_feature(x, values, "value", x.dtype), x)


@converts("Binarizer", domain=ML)
def _read_binarizer(node: OnnxNode) -> Converted:
    x = numbers_of(node.input(0))
    y = (x > node["threshold"]).astype(x.dtype)
    return require(y, ~_is_nan(x), "Binarizer cannot compare a NaN with its threshold.")


@converts("Normalizer", domain=ML)
def _read_normalizer(node: OnnxNode) -> Converted:
    """A row whose norm is 0 stays as it is. MAX is the largest element, not the largest in size."""
    x, given = rows_of(node), node.input(0)
    if given.dtype == FLOAT64:  # the quotients may fit in float32 where the features do not
        x = given.reshape(x.lengths)
    match node.choice("norm", ("MAX", "L1", "L2")):
        case "MAX":  # which passes over a NaN
            least = np.finfo(x.dtype).min
            norm = np.max(_where(_is_nan(x), least, x), -1, keepdims=True, initial=least)
        case "L1":
            x = _scaled(x)
            norm = abs(x).sum(-1, keepdims=True)
        case _:
            x = _scaled(x)
            norm = SqrtOperator()((x * x).sum(-1, keepdims=True))
    y = node.apply(DivideOperator(), x, _where(norm == 0, 1, norm)).astype(FLOAT32)
    return y if given.ndim == 2 else y[0]


def _scaled(x: Symbol) -> Symbol:
    """Each row over its largest magnitude, so that its norm can neither overflow nor underflow."""
    peak = MinOperator()(np.max(abs(x), -1, keepdims=True, initial=0), np.finfo(x.dtype).max)
    scaled: Symbol = x / _where(peak == 0, 1, peak)
    return scaled


@converts("OneHotEncoder", domain=ML)
def _read_one_hot_encoder(node: OnnxNode) -> Converted:
    x, categories = node.input(0), one_list(node, {"cats_strings": STRING, "cats_int64s": INT64})
    if is_string(x.dtype) != is_string(categories.dtype):
        raise ModelError(
            f"has {dtype_name(categories.dtype)} categories for {dtype_name(x.dtype)}."
        )
    if is_float(x.dtype):  # a cast would make 0 of NaN, which is no category
        x = _where(_is_nan(x), np.iinfo(INT64).min, x.astype(INT64))
    elif not is_string(x.dtype):
        x = numbers_of(x).astype(INT64)
    if is_string(x.dtype) or len(np.unique(categories)) < len(categories):
        positions = np.arange(len(categories))
        x, categories = _looked_up(node, x, categories, positions, -1), positions
    is_on = x[..., None] == categories
    y = is_on.astype(FLOAT32)
    if node["zeros"]:
        return y
    return require(y, is_on.any(-1), "OneHotEncoder has no category for a value.")


@converts("CategoryMapper", domain=ML)
def _read_category_mapper(node: OnnxNode) -> Converted:
    texts = one_list(node, {"cats_strings": STRING})
    numbers = one_list(node, {"cats_int64s": INT64})
    return _either_way(node, texts, numbers)


def _either_way(node: OnnxNode, texts: Array, numbers: Array) -> Converted:
    """Strings as their numbers, or numbers as their strings, whichever the input holds."""
    x, number, text = node.input(0), node["default_int64"], node["default_string"]
    if is_string(x.dtype):
        return _looked_up(node, x, texts, numbers, number)
    return _looked_up(node, x, numbers, texts, text)


@converts("LabelEncoder", domain=ML)
def _read_label_encoder(node: OnnxNode) -> Converted:
    if node.opset < 2:
        classes = one_list(node, {"classes_strings": STRING})
        return _either_way(node, classes, np.arange(len(classes)))
    kinds = {"strings": STRING, "int64s": INT64, "floats": FLOAT32, "tensor": None}
    keys, values = (
        one_list(node, {f"{side}_{kind}": dtype for kind, dtype in kinds.items()})
        for side in ("keys", "values")
    )
    text, integer, real = (node[f"default_{kind}"] for kind in ("string", "int64", "float"))
    default = text if is_string(values.dtype) else real if is_float(values.dtype) else integer
    if (tensor := node.get("default_tensor")) is not None:
        if tensor.size != 1 or tensor.dtype != values.dtype:
            raise ModelError(f"its default_tensor must be one {dtype_name(values.dtype)}.")
        default = tensor.item()
    x = node.input(0)
    if len(keys) == len(values):
        # As in ONNX Runtime, the first of equal keys counts, and NaN is a key from version 4 on.
        if node.opset < 4 and is_float(keys.dtype):
            values[np.isnan(keys)] = default
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        keys, values = keys[firsts], values[firsts]
    return _looked_up(node, x, keys, values, default)


def _looked_up(node: OnnxNode, x: Symbol, keys: Array, values: Array, default: Any) -> Converted:
    """The value of the last key that equals each element, or `default`. NaN may be a key."""
    if len(keys) != len(values):
        raise ModelError(f"has {len(keys)} keys, and {len(values)} values for them.")
    if x.dtype != keys.dtype:
        raise ModelError(f"has {dtype_name(keys.dtype)} keys for {dtype_name(x.dtype)}.")
    if is_string(keys.dtype) and values.dtype == INT64:
        return node.apply(StringLookupOperator(keys.tolist(), values.tolist(), default), x)
    if is_string(keys.dtype):
        positions = StringLookupOperator(keys.tolist(), range(len(keys)), len(keys))(x)
    else:  # by binary search, in which NaN comes last
        order = keys.argsort(stable=True)
        keys, values = keys[order], values[order]
        positions = MaxOperator()(SearchSortedOperator(right=True)(keys, x) - 1, 0)
        found = GatherOperator()(keys, positions)
        positions = _where((found == x) | (_is_nan(found) & _is_nan(x)), positions, len(keys))
    table = np.concatenate([values, np.array([default], values.dtype)])
    return node.apply(GatherOperator(), table, positions)
