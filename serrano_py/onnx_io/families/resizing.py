"""Resizing, and moving pixels between an image's space and its channels."""

from typing import Any

from serrano_py.core import inference
from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, reads_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import pixels, resizing
from serrano_py.operators.resizing import ResampleOperator, Sampling

mirrors("DepthToSpace", pixels.DepthToSpaceOperator)
reads_alike("SpaceToDepth", pixels.SpaceToDepthOperator)  # which has no mode in a file's opset


@converts("Resize", "Upsample", constant_inputs=(1, 2))
def _read_resize(node: OnnxNode) -> Converted:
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
    return node.apply(ResampleOperator(sampling, scales, sizes, roi, node["axes"]), node.input(0))


def _unless_empty(setting: Any) -> Any:
    """Before opset 13 an input of Resize is left out by giving an empty tensor for it."""
    is_empty = 0 in setting.spec.dims if isinstance(setting, Symbol) else setting == ()
    return None if is_empty else setting


@writes(ResampleOperator)
def _write_resize(w: Writer, op: ResampleOperator, x: Symbol) -> Any:
    sampling = op.sampling
    if sampling.nearest_mode == "inward" and isinstance(op.scales, tuple) and min(op.scales) >= 1:
        sampling = sampling._replace(nearest_mode="floor")
    is_retired = sampling.coordinate_transformation_mode == "tf_half_pixel_for_nn" or (
        sampling.nearest_mode == "inward" and sampling.mode == "nearest"
    )
    if is_retired:
        return _write_by_tables(w, op, x)
    attributes = sampling._asdict()
    if sampling.mode != "nearest":
        del attributes["nearest_mode"]
    roi, scales = w.vector(op.roi, FLOAT32), w.vector(op.scales, FLOAT32)
    return w.node("Resize", x, roi, scales, w.vector(op.sizes), axes=op.axes, **attributes)


@writes(resizing.UnresizeOperator)
def _write_by_tables(w: Writer, op: resizing.Resampling, *inputs: Symbol) -> Any:
    """As the gathers and sums that it stands for, whose tables need the lengths to be known."""
    x, given = inputs[-1], (op.scales, op.sizes, op.roi)
    is_fixed = not any(isinstance(each, Symbol) for each in given) and all(
        isinstance(n, int) for each in op.stretches(x.spec.dims) for n in (each.old, each.new)
    )
    if not is_fixed:
        raise ModelError(
            f"{inference.title(op)} can be saved only if the axes that it resizes have fixed"
            f" lengths before and after, but its input is {x.shape}."
        )
    return w.composed(lambda graph, *own: op.compose(*own), inputs)
