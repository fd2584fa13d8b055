"""Convolution, pooling, padding and resizing."""

from typing import Any

from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import convolution, padding, pooling, reductions
from serrano_py.operators.composite import widen
from serrano_py.operators.resizing import ResizeOperator, Sampling
from serrano_py.operators.windows import OddPad, Window

_ODD_PADS: dict[str, OddPad | None] = {
    "NOTSET": None,
    "VALID": None,
    "SAME_UPPER": "last",
    "SAME_LOWER": "first",
}


def window_of(node: Node, weight: Symbol | None = None) -> Window:
    """The window in a node's attributes. A `weight` gives the kernel's shape if they do not."""
    kernel: Any = node["kernel_shape"] or (() if weight is None else weight.shape[2:])
    if not all(isinstance(length, int) for length in kernel):
        raise ModelError(f"needs kernel_shape, since its weight has the open lengths {kernel}.")
    automatic, pads = node.choice("auto_pad", list(_ODD_PADS), "NOTSET"), node["pads"]
    if automatic != "NOTSET" and any(pads or ()):
        raise ModelError(f"cannot have both auto_pad={automatic!r} and the pads {pads}.")
    ceil = bool(node["ceil_mode"]) and automatic == "NOTSET"
    return Window.of(kernel, node["strides"], node["dilations"], pads, _ODD_PADS[automatic], ceil)


@converts("Conv")
def _conv(node: Node) -> Converted:
    op = convolution.ConvOperator(window_of(node, node.input(1)), node["group"])
    return node.apply(op, *node.inputs)


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Converted:
    window, lengths = window_of(node, node.input(1)), node["output_shape"]
    if lengths is not None:
        window = window._replace(same=window.same or "first")
        lengths = lengths[2:] if len(lengths) == len(window.kernel) + 2 else lengths
    op = convolution.ConvTransposeOperator(window, node["group"], node["output_padding"], lengths)
    return node.apply(op, *node.inputs)


@converts("MaxPool")
def _max_pool(node: Node) -> Converted:
    x, window = node.input(0), window_of(node)
    indices = pooling.MaxPoolIndicesOperator(window, node.choice("storage_order", [0, 1], 0))
    return node.apply(pooling.MaxPoolOperator(window), x), indices(x) if node.wants(1) else None


@converts("AveragePool")
def _average_pool(node: Node) -> Converted:
    op = pooling.AveragePoolOperator(window_of(node), node["count_include_pad"])
    return node.apply(op, node.input(0))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Converted:
    x, is_max = node.input(0), node.op_type == "GlobalMaxPool"
    kind = reductions.ReduceMaxOperator if is_max else reductions.ReduceMeanOperator
    return node.apply(kind(range(2, x.ndim), keepdims=True), x)


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Converted:
    x, p = node.input(0), node["p"]
    if p < 1:
        raise ModelError(f"its attribute p must be at least 1, not {p}.")
    total = (
        pooling.SumPoolOperator(window_of(node))
        if node.op_type == "LpPool"
        else reductions.ReduceSumOperator(range(2, x.ndim), keepdims=True)
    )
    return (node.apply(total, abs(widen(x)) ** p) ** (1 / p)).astype(x.dtype)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Converted:
    x, window, shape = node.input(0), window_of(node), node.setting("output_shape")
    window.check_rank(x.spec)
    if shape is None:
        axes = zip(x.lengths[2:], window.strides, window.kernel, window.before, window.after)  # noqa: B905
        shape = [*x.lengths[:2], *((n - 1) * s + (k - a - b) for n, s, k, a, b in axes)]
    return node.apply(pooling.MaxUnpoolOperator(shape), x, node.input(1))


@converts("Pad", constant_inputs=(2,))
def _pad(node: Node) -> Converted:
    value = node.setting("constant_value", node.get("value", 0))
    mode = node.choice("mode", padding.MODES)
    op = padding.PadOperator(node.setting("pads"), mode, value, node.setting("axes"))
    return node.apply(op, node.input(0))


@converts("Resize", "Upsample", constant_inputs=(1, 2))
def _resize(node: Node) -> Converted:
    # The defaults here are what the opsets that lack these attributes do.
    sampling = Sampling(
        node["mode"],
        node.get("coordinate_transformation_mode", "asymmetric"),
        node.get("nearest_mode", "inward"),
        node.get("keep_aspect_ratio_policy", "stretch"),
        node.get("cubic_coeff_a", -0.75),
        bool(node["exclude_outside"]),
        bool(node["antialias"]),
        node.get("extrapolation_value", 0.0),
    )
    scales, sizes = _unless_empty(node.setting("scales")), _unless_empty(node.setting("sizes"))
    roi = _unless_empty(node.setting("roi")) if sampling.crops else None
    return node.apply(ResizeOperator(sampling, scales, sizes, roi, node["axes"]), node.input(0))


def _unless_empty(setting: Any) -> Any:
    """Before opset 13 an input of Resize is left out by giving an empty tensor for it."""
    is_empty = 0 in setting.shape if isinstance(setting, Symbol) else setting == ()
    return None if is_empty else setting
