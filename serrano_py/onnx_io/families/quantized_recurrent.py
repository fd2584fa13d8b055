"""ONNX Runtime's DynamicQuantizeLSTM: an LSTM whose two products are quantized to 8 bits.

The input is quantized once, and the hidden state at every step, each with one scale for the whole
batch. So a sequence's result depends a little on what stands beside it, and agreeing with ONNX
Runtime means putting the same rows together:

- The input's scale comes from the steps up to the longest sequence's end, padding included.
- Going backwards, every sequence starts at the first iteration, however short it is.
- A sequence that has ended counts as zeros, or as its last state if the output Y is not wanted.
"""

import functools
from collections.abc import Sequence

from serrano_py.core.dtypes import FLOAT32
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Symbols
from serrano_py.graph.scans import closed_scan
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.indexing import reversed_sequences
from serrano_py.onnx_io.families.qlinear import Quantized, quantized
from serrano_py.onnx_io.families.scaled_products import dynamic_product
from serrano_py.onnx_io.families.strictness import in_range
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators.indexing import positions
from serrano_py.operators.joining import StackOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.recurrent import Activation, OnnxLSTMOperator
from serrano_py.operators.views import BroadcastOperator

_where = WhereOperator()


@converts_contrib(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    "Y? Y_h? Y_c?",
    frozen_inputs=(8, 10),
    hidden_size=int,
    direction="forward",
    activations=tuple[str, ...] | None,
    activation_alpha=tuple[float, ...] | None,
    activation_beta=tuple[float, ...] | None,
    clip=float | None,
    input_forget=0,
)
def _read_lstm(node: ContribNode) -> Converted:
    layer, x = node.operator(OnnxLSTMOperator), node.input("X")
    check_shape(x.spec, "X", None, None, None)
    batch, count, hidden = x.lengths[1], layer.directions, layer.hidden_size
    w, r = _weight(node, layer, "W"), _weight(node, layer, "R")
    bias = node.input_or_filled("B", [count, 8 * hidden], 0, FLOAT32)
    h, c = (node.input_or_filled(f"initial_{s}", [count, batch, hidden], 0, FLOAT32) for s in "hc")
    peepholes = [p for p in [node.optional("P")] if p is not None]
    layer.infer(*(each.spec for each in (x, w.q.mT, r.q.mT, bias, h, c, *peepholes)))

    times, ends = positions(x, 0, 3), _lengths(node, x)[:, None]
    x, results = _where(times < ends.max(initial=0), x, 0), []
    for d in range(count):
        own = Quantized(*(each[d] for each in w))
        projected = dynamic_product(x, own, bias[d, : 4 * hidden] + bias[d, 4 * hidden :])
        if is_backwards := layer.is_backwards(d):
            projected = reversed_sequences(projected, ends)
        last_h, last_c, _, every = closed_scan(
            functools.partial(_iteration, layer, layer.functions_of(d), node.wants(0)),
            [_where(ends > 0, h[d], 0), _where(ends > 0, c[d], 0), h[d]],
            [projected, times < ends],
            [each[d] for each in (*r, *peepholes)],
            reverse=False,
        )
        every = reversed_sequences(every, ends) if is_backwards else every
        results.append([every, last_h, last_c])
    ys, hs, cs = zip(*results, strict=True)
    return StackOperator(1)(*ys), StackOperator(0)(*hs), StackOperator(0)(*cs)


def _lengths(node: ContribNode, x: Symbol) -> Symbol:
    steps, batch, _ = x.lengths
    if (given := node.optional("sequence_lens")) is None:
        return BroadcastOperator([batch])(x.graph.lift(steps))
    check_shape(given.spec, "sequence_lens", x.spec.dims[1])
    return in_range(given, steps + 1, "length")


def _weight(node: ContribNode, layer: OnnxLSTMOperator, name: str) -> Quantized:
    """(directions, inputs, gates), with a scale for each direction or for each of its columns."""
    weight = quantized(node, name, f"{name}_scale", f"{name}_zero_point")
    check_shape(weight.q.spec, name, layer.directions, None, 4 * layer.hidden_size)
    shape = [layer.directions, 4 * layer.hidden_size][: max(weight.scale.ndim, 1)]
    check_shape(weight.scale.spec, f"{name}_scale", *shape)
    check_shape(weight.zero.spec, f"{name}_zero_point", *shape)
    return weight


def _iteration(
    layer: OnnxLSTMOperator,
    functions: Sequence[Activation],
    stacks: bool,
    states: Symbols,
    rows: Symbols,
    weights: Symbols,
) -> Symbols:
    """One step. `seen` is the hidden state as the product reads it, which differs after an end."""
    (h, c, seen), (x, is_running), (q, scale, zero, *peepholes) = states, rows, weights
    total = dynamic_product(seen, Quantized(q, scale, zero), None) + x
    new_h, new_c = layer.gated(functions, total, c, peepholes)
    h, c = _where(is_running, new_h, h), _where(is_running, new_c, c)
    y = _where(is_running, new_h, 0)
    return [h, c, y if stacks else h, y]
