"""Recurrent layers. On a symbol, without their weights, they make parameters in its graph."""

from collections.abc import Sequence
from typing import Any, Literal

from serrano_py.core.annotations import T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.functions.layers import shape_of
from serrano_py.operators import recurrent_layers


def lstm(
    x: TensorLike[T],
    weights: Sequence[TensorLike[T]] = (),
    state: tuple[TensorLike[T], TensorLike[T]] | None = None,
    lengths: TensorLike[T] | None = None,
    *,
    hidden_size: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    operator_label: str | None = None,
) -> tuple[T, T, T]:
    """Every h, the last h and the last c of an LSTM over x, which is (time, batch, features).

    Give either `hidden_size` or the weights of one layer of `torch.nn.LSTM`, in its order. The
    `state` is the first h and c, each (directions, batch, hidden), and by default zeros. Steps
    beyond a sequence's entry in `lengths` give zeros.
    """
    size = _hidden_size("LSTM", hidden_size, weights)
    op = recurrent_layers.LSTMOperator(
        size, bidirectional, batch_first, operator_label=operator_label
    )
    results: tuple[T, T, T] = _called(op, x, weights, state, lengths)
    return results


def gru(
    x: TensorLike[T],
    weights: Sequence[TensorLike[T]] = (),
    state: TensorLike[T] | None = None,
    lengths: TensorLike[T] | None = None,
    *,
    hidden_size: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    operator_label: str | None = None,
) -> tuple[T, T]:
    """Every h and the last h of a gated recurrent layer. Otherwise it is like `lstm`."""
    size = _hidden_size("GRU", hidden_size, weights)
    op = recurrent_layers.GRUOperator(
        size, bidirectional, batch_first, operator_label=operator_label
    )
    results: tuple[T, T] = _called(op, x, weights, None if state is None else [state], lengths)
    return results


def rnn(
    x: TensorLike[T],
    weights: Sequence[TensorLike[T]] = (),
    state: TensorLike[T] | None = None,
    lengths: TensorLike[T] | None = None,
    *,
    hidden_size: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    operator_label: str | None = None,
) -> tuple[T, T]:
    """Every h and the last h of Elman's recurrent layer. Otherwise it is like `lstm`."""
    size = _hidden_size("RNN", hidden_size, weights)
    op = recurrent_layers.RNNOperator(
        size, bidirectional, batch_first, nonlinearity, operator_label=operator_label
    )
    results: tuple[T, T] = _called(op, x, weights, None if state is None else [state], lengths)
    return results


def _hidden_size(kind: str, given: int | None, weights: Sequence[Any]) -> int:
    if not isinstance(weights, list | tuple) or len(weights) % 4:
        raise InputError(
            f"{kind}: the weights are a list of weight_ih, weight_hh, bias_ih and bias_hh for each"
            " direction."
        )
    if given is None and not (weights and shape_of(weights[1])):
        raise InputError(f"{kind}: give its weights, or hidden_size.")
    return shape_of(weights[1])[-1] if given is None else given


def _called(
    op: recurrent_layers.RecurrentLayer, x: Any, weights: Sequence[Any], states: Any, lengths: Any
) -> Any:
    if states is not None and not (isinstance(states, list | tuple) and len(states) == op.states):
        raise InputError(f"{op._operator_kind}: the state is a pair of h and c.")
    given = [] if lengths is None else [lengths]
    return op(x, *given, *(states or ()), *weights)
