"""ONNX Runtime's CDist, which skl2onnx can write for nearest neighbours and Gaussian processes."""

from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.arithmetic import SqrtOperator


@converts_contrib("CDist", "A B", "C", metric="sqeuclidean")
def _read_distances(node: ContribNode) -> Converted:
    """From differences, since the terms of |a|^2 - 2 a b + |b|^2 cancel for the nearest rows."""
    a, b = node.input("A"), node.input("B")
    if a.ndim != 2 or b.ndim != 2 or a.dtype != b.dtype or not is_float(a.dtype):
        raise ModelError(f"takes two matrices of one float type, not {a.spec} and {b.spec}.")
    check_shape(b.spec, "B", b.spec.dims[0], a.spec.dims[1])
    differences = a[:, :, None] - b.T
    squares = (differences * differences).sum(1)
    is_squared = node.choice("metric", ("euclidean", "sqeuclidean")) == "sqeuclidean"
    return squares if is_squared else SqrtOperator()(squares)
