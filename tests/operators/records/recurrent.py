"""Recurrent layers, by the equations in PyTorch's documentation."""

import numpy as np
from scipy.special import expit

from serrano_py import functions as F
from tests.operators.record import B, Case, Drawn, Record

LENGTHS = np.array([3, 1, 2, 3, 2])


def rnn(own, seen, h, nonlinearity="tanh"):
    return [np.tanh(own + seen) if nonlinearity == "tanh" else np.maximum(own + seen, 0)]


def gru(own, seen, h):
    reset, update, _ = np.split(expit(own + seen), 3)
    new = np.tanh(np.split(own, 3)[2] + reset * np.split(seen, 3)[2])
    return [(1 - update) * new + update * h]


def lstm(own, seen, h, c):
    i, f, g, o = np.split(own + seen, 4)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return [expit(o) * np.tanh(c), c]


def parted(inputs):
    lengths = inputs[0] if inputs[0].dtype.kind == "i" else None
    others = inputs[lengths is not None :]
    return lengths, others[: len(others) % 4], others[len(others) % 4 :]


def layer(kind, cell, gates, count, **special):
    def definition(x, *inputs, hidden_size, bidirectional=False, batch_first=False, **settings):
        lengths, states, weights = parted(inputs)
        x = x if batch_first else x.swapaxes(0, 1)
        y = np.zeros((*x.shape[:2], 1 + bidirectional, hidden_size))
        last = np.zeros((count, 1 + bidirectional, len(x), hidden_size)) + (states or 0)
        for d, row in np.ndindex(last.shape[1:3]):
            w_ih, w_hh, b_ih, b_hh = weights[4 * d : 4 * d + 4]
            for t in range(x.shape[1] if lengths is None else lengths[row])[:: -1 if d else 1]:
                state = last[:, d, row]
                state[:] = cell(w_ih @ x[row, t] + b_ih, w_hh @ state[0] + b_hh, *state, **settings)
                y[row, t, d] = state[0]
        y = y.reshape(*x.shape[:2], (1 + bidirectional) * hidden_size)
        return y if batch_first else y.swapaxes(0, 1), *last

    def call(x, *inputs, hidden_size, **settings):
        lengths, states, weights = parted(inputs)
        state = None if not states else states if count > 1 else states[0]
        return getattr(F, kind.lower())(x, weights, state, lengths, **settings)

    width = 2 * gates
    weights = [Drawn(shape, -1, 1) for shape in [(width, 4), (width, 2), (width,), (width,)]]
    both = {"hidden_size": 2, "bidirectional": True, "batch_first": True}
    return Record(
        kind,
        definition,
        [
            Case((3, B, 4), *weights, hidden_size=2),
            Case((B, 3, 4), LENGTHS, *[(2, B, 2)] * count, *weights * 2, **both, **special),
        ],
        {
            "at least 1": Case((3, B, 4), hidden_size=0),
            "x must have the shape": Case((3, 4), *weights, hidden_size=2),
            "weight_ih must have the shape": Case((3, B, 6), *weights, hidden_size=2),
            "0 or 8 weights": Case((B, 3, 4), *weights, **both),
            "needs its weights": Case((3, B, 4), hidden_size=2),
            "the length 3 is not from 0 to 2": Case((2, B, 4), LENGTHS, *weights, hidden_size=2),
        },
        call=call,
    )


RECORDS = [
    layer("RNN", rnn, 1, 1, nonlinearity="relu"),
    layer("GRU", gru, 3, 1),
    layer("LSTM", lstm, 4, 2),
]
