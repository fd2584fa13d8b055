"""What ONNX Runtime's optimizer fuses around activations, products and normalizations."""

from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.activations import SwishOperator


@converts_contrib("QuickGelu", "X", alpha=1.702)
def _read_quick_gelu(node: ContribNode) -> Converted:
    return SwishOperator(node["alpha"])(node.input("X"))
