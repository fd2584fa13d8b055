"""Recurrent layers."""

from serrano_py.core.dtypes import INT32, INT64
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.operators import recurrent

_KINDS: dict[str, type[recurrent.Recurrent]] = {
    "RNN": recurrent.RNNOperator,
    "GRU": recurrent.GRUOperator,
    "LSTM": recurrent.LSTMOperator,
}
for op_type, kind in _KINDS.items():
    writes_alike(op_type, kind)


@converts(*_KINDS)
def _read_recurrent(node: OnnxNode) -> Converted:
    x, w, r = map(node.input, range(3))
    check_shape(x.spec, "X", None, None, None)
    check_shape(r.spec, "R", None, None, None)
    batch_first = node.choice("layout", [0, 1], 0)

    def swapped(x: Symbol) -> Symbol:
        return x.transpose(1, 0, 2) if batch_first else x

    kind, activations = _KINDS[node.op_type], node["activations"]
    if node.op_type == "RNN" and node["direction"] != "bidirectional" and len(activations) == 2:
        activations = activations[:1]  # the default has two, whatever the direction
    hidden = node.get("hidden_size", r.shape[2])
    op = node.operator(kind, hidden_size=hidden, activations=activations)
    x, (directions, width, _) = swapped(x), r.lengths
    steps, batch, _ = x.lengths
    bias = node.input_or_filled(3, [directions, 2 * width], 0, x.dtype)
    if (lengths := node.optional(4)) is None:
        lengths = (node.input_or_filled(4, [batch], 0, INT64) + steps).astype(INT32)
    state = [batch, directions, hidden] if batch_first else [directions, batch, hidden]
    states = [swapped(node.input_or_filled(5 + i, state, 0, x.dtype)) for i in range(kind.states)]
    peepholes = [p for p in [node.optional(7)] if p is not None]
    y, *last = node.apply(op, x, w, r, bias, lengths, *states, *peepholes)
    return y.transpose(2, 0, 1, 3) if batch_first else y, *map(swapped, last)
