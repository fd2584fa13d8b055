"""Recurrent layers.

Where the specification is unclear, they do as ONNX Runtime does: `clip` bounds the input of each
gate but not an LSTM's cell state, and a sequence of length 0 ends in a state of zeros.
"""

from typing import Any

from serrano_py.core.dtypes import INT32
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import written_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import recurrent

_KINDS: dict[str, type[recurrent.Recurrent]] = {
    "RNN": recurrent.OnnxRNNOperator,
    "GRU": recurrent.OnnxGRUOperator,
    "LSTM": recurrent.OnnxLSTMOperator,
}


@writes(*_KINDS.values())
def _write_recurrent(w: Writer, op: recurrent.Recurrent, *inputs: Symbol) -> Any:
    op_type = next(name for name, kind in _KINDS.items() if isinstance(op, kind))
    lengths, others = recurrent.lengths_and_others(inputs[4:])
    typed = None if lengths is None else w.cast(lengths, INT32)
    return written_alike(op_type, w, op, *inputs[:4], typed, *others)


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
    hidden = node.get("hidden_size", r.spec.shape[2])
    op = node.operator(kind, hidden_size=hidden, activations=activations)
    x, (directions, width, _) = swapped(x), r.lengths
    batch = x.lengths[1]
    bias = node.input_or_filled(3, [directions, 2 * width], 0, x.dtype)
    lengths = [given for given in [node.optional(4)] if given is not None]
    for given in lengths:
        check_shape(given.spec, "sequence_lens", None)
    state = [batch, directions, hidden] if batch_first else [directions, batch, hidden]
    states = [swapped(node.input_or_filled(5 + i, state, 0, x.dtype)) for i in range(kind.states)]
    peepholes = [p for p in [node.optional(7)] if p is not None]
    y, *last = node.apply(op, x, w, r, bias, *lengths, *states, *peepholes)
    return y.transpose(2, 0, 1, 3) if batch_first else y, *map(swapped, last)
