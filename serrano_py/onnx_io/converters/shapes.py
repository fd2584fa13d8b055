"""Operators that make, reshape, cut and index tensors."""

import numpy as np

from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import length_of, setting_names
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import creation, indexing, joining, views

#: Operators whose settings are ONNX's attributes or inputs, name for name, and their data inputs.
ALIKE: dict[str, tuple[type[Operator], int | None]] = {
    "Concat": (joining.ConcatOperator, None),
    "Expand": (views.BroadcastOperator, 1),
    "Flatten": (views.FlattenOperator, 1),
    "Gather": (indexing.GatherOperator, 2),
    "GatherElements": (indexing.GatherElementsOperator, 2),
    "GatherND": (indexing.GatherNDOperator, 2),
    "Identity": (views.IdentityOperator, 1),
    "NonZero": (indexing.NonZeroOperator, 1),
    "Reshape": (views.ReshapeOperator, 1),
    "Shape": (creation.ShapeOperator, 1),
    "Size": (creation.SizeOperator, 1),
    "Slice": (views.SliceOperator, 1),
    "Tile": (joining.TileOperator, 1),
    "Transpose": (views.TransposeOperator, 1),
    "Unsqueeze": (views.UnsqueezeOperator, 1),
}


@converts(*ALIKE)
def _alike(node: Node) -> Converted:
    kind, count = ALIKE[node.op_type]
    given = {
        name: value for name in setting_names(kind) if (value := node.setting(name)) is not None
    }
    inputs = node.inputs if count is None else [node.input(index) for index in range(count)]
    return node.apply(kind(**given), *inputs)


@converts("Squeeze")
def _squeeze(node: Node) -> Converted:
    axes = node.setting("axes")
    absent = axes is None or length_of(axes if not isinstance(axes, int) else (axes,)) == 0
    return node.apply(views.SqueezeOperator(None if absent else axes), node.input(0))


@converts("Split")
def _split(node: Node) -> Converted:
    sizes, count = node.setting("split"), len(node.proto.output)
    node.choice("num_outputs", [None, count])
    op = joining.SplitOperator(node["axis"], sizes, count if sizes is None else None)
    return node.apply(op, node.input(0))


@converts("Constant")
def _constant(node: Node) -> Converted:
    dtypes = {"value": None, "value_float": np.float32, "value_floats": np.float32}
    dtypes |= {"value_int": np.int64, "value_ints": np.int64}  # type: ignore[dict-item]
    found = [
        np.asarray(v, dtype) for name, dtype in dtypes.items() if (v := node[name]) is not None
    ]
    if len(found) != 1:
        raise ModelError("must have one value, which is a dense tensor or numbers.")
    return node.graph.constant(found[0])


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Converted:
    return node.apply(creation.FillOperator(node.setting("input"), node.get("value", 0.0)))


@converts("Range", constant_inputs=(0, 1, 2))
def _range(node: Node) -> Converted:
    node.choice("stash_type", [None, 1])
    start, limit, delta = map(node.setting, ("start", "limit", "delta"))
    return node.apply(creation.RangeOperator(start, limit, delta, node.input(0).dtype))
