"""Recurrent layers over (time, batch, features), each input with a first axis of directions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Unpack

import numpy as np

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import Array, widened
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import integer, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.normalization import check_float

Activation = Callable[[Array], Array]

#: Each function, and the defaults of the alpha and the beta that it takes; None if it has none.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float | None, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x < alpha, 0, x), (1.0,)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (None, None)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}


class Cell(NamedTuple):
    """What one direction needs at every step."""

    weight: Array  # (hidden, gates * hidden)
    bias: Array
    peepholes: Sequence[Array]
    activations: Sequence[Activation]


class Recurrent(Operator):
    """Gives the hidden state of every step, and then each state after a sequence's last step."""

    gates: ClassVar[int]
    states: ClassVar[int] = 1
    usual_activations: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        hidden_size: int,
        direction: str,
        activations: Sequence[str] | None,
        activation_alpha: Sequence[float] | None,
        activation_beta: Sequence[float] | None,
        clip: float | None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.hidden_size, self.clip = integer(hidden_size, "hidden_size"), clip
        self.direction = one_of(direction, "direction", "forward", "reverse", "bidirectional")
        usual = self.usual_activations * self.directions
        self.activations = tuple(activations or usual)
        self.activation_alpha = tuple(activation_alpha or ())
        self.activation_beta = tuple(activation_beta or ())
        if len(list(self._functions())) != len(usual):
            raise InputError(f"takes {len(usual)} activations, not {self.activations}.")
        if self.hidden_size < 1 or (clip is not None and not clip > 0):
            raise InputError(f"hidden_size and clip must be positive, not {hidden_size}, {clip}.")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def step(self, cell: Cell, x: Array, states: list[Array]) -> list[Array]:
        """The next states, where `x` is already multiplied by its weight and has its bias."""
        raise NotImplementedError

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else x.clip(-self.clip, self.clip)

    def _functions(self) -> Iterator[Activation]:
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        for name in self.activations:
            function, defaults = _ACTIVATIONS[one_of(name.lower(), "an activation", *_ACTIVATIONS)]
            constants = list(map(next, supplies, defaults))
            if None in constants:
                raise InputError(f"the activation {name} needs an alpha and a beta.")
            yield functools.partial(function, *constants)

    def infer(
        self,
        x: TensorSpec,
        w: TensorSpec,
        r: TensorSpec,
        b: TensorSpec,
        lengths: TensorSpec,
        *others: TensorSpec,
    ) -> list[TensorSpec]:
        check_float(x)
        check_shape(x, "X", None, None, None)
        (steps, batch, features), count, hidden = x.dims, self.directions, self.hidden_size
        check_shape(w, "W", count, self.gates * hidden, features)
        check_shape(r, "R", count, self.gates * hidden, hidden)
        check_shape(b, "B", count, 2 * self.gates * hidden)
        check_shape(lengths, "sequence_lens", batch)
        for state in others[: self.states]:
            check_shape(state, "an initial state", count, batch, hidden)
        for peepholes in others[self.states :]:
            check_shape(peepholes, "P", count, 3 * hidden)
        last = x.with_dims([count, batch, hidden])
        return [x.with_dims([steps, *last.dims]), *[last] * self.states]

    def forward(
        self, x: Array, w: Array, r: Array, b: Array, lengths: Array, *others: Array
    ) -> list[Array]:
        if (outside := (lengths < 0) | (lengths > len(x))).any():
            raise InputError(f"the length {lengths[outside][0]} is not from 0 to {len(x)}.")
        x, w, r, b, *rest = (a.astype(widened(x.dtype), copy=False) for a in (x, w, r, b, *others))
        functions, each = list(self._functions()), len(self.usual_activations)
        results = []
        for d in range(self.directions):
            own_bias, state_bias = np.split(b[d], 2)
            peepholes = [p for given in rest[self.states :] for p in np.split(given[d], 3)]
            cell = Cell(r[d].T, state_bias, peepholes, functions[d * each : (d + 1) * each])
            # No step waits for the product with the input, so it is one large product.
            products = np.tensordot(x, w[d], (2, 1)) + own_bias
            initial = [state[d] for state in rest[: self.states]]
            backward = d == 1 or self.direction == "reverse"
            results.append(self._unroll(cell, products, initial, lengths, backward))
        every, *last = zip(*results, strict=True)
        return [np.stack(every, 1), *map(np.stack, last)]

    def _unroll(
        self, cell: Cell, x: Array, states: list[Array], lengths: Array, backward: bool
    ) -> list[Array]:
        y = np.zeros((len(x), *states[0].shape), x.dtype)
        shortest = lengths.min(initial=len(x))
        for t in range(lengths.max(initial=0))[:: -1 if backward else 1]:
            check_cancelled()
            new = self.step(cell, x[t], states)
            if t < shortest:
                y[t], states = new[0], new
            else:
                running = (t < lengths)[:, None]
                y[t] = np.where(running, new[0], 0)
                states = [np.where(running, *pair) for pair in zip(new, states, strict=True)]
        return [y, *(np.where(lengths[:, None] > 0, state, 0) for state in states)]


class RNNOperator(Recurrent):
    """Elman's simple recurrent layer."""

    gates, usual_activations = 1, ("Tanh",)

    def step(self, cell: Cell, x: Array, states: list[Array]) -> list[Array]:
        return [cell.activations[0](self.clipped(x + states[0] @ cell.weight + cell.bias))]


class GRUOperator(Recurrent):
    """A gated recurrent layer, whose gates are in the order update, reset, hidden."""

    gates, usual_activations = 3, ("Sigmoid", "Tanh")

    def __init__(
        self,
        hidden_size: int,
        direction: str,
        activations: Sequence[str] | None,
        activation_alpha: Sequence[float] | None,
        activation_beta: Sequence[float] | None,
        clip: float | None,
        linear_before_reset: bool,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            hidden_size, direction, activations, activation_alpha, activation_beta, clip, **options
        )
        self.linear_before_reset = bool(linear_before_reset)

    def step(self, cell: Cell, x: Array, states: list[Array]) -> list[Array]:
        (h,), (f, g), n = states, cell.activations, self.hidden_size
        gates = f(self.clipped(x[:, :-n] + h @ cell.weight[:, :-n] + cell.bias[:-n]))
        update, reset, weight, bias = (
            gates[:, :n],
            gates[:, n:],
            cell.weight[:, -n:],
            cell.bias[-n:],
        )
        if self.linear_before_reset:
            recalled = reset * (h @ weight + bias)
        else:
            recalled = (reset * h) @ weight + bias
        return [(1 - update) * g(self.clipped(x[:, -n:] + recalled)) + update * h]


class LSTMOperator(Recurrent):
    """Long short-term memory, whose gates are in the order input, output, forget, cell."""

    gates, states, usual_activations = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def __init__(
        self,
        hidden_size: int,
        direction: str,
        activations: Sequence[str] | None,
        activation_alpha: Sequence[float] | None,
        activation_beta: Sequence[float] | None,
        clip: float | None,
        input_forget: bool,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            hidden_size, direction, activations, activation_alpha, activation_beta, clip, **options
        )
        self.input_forget = bool(input_forget)

    def step(self, cell: Cell, x: Array, states: list[Array]) -> list[Array]:
        (h, c), (gate, squash_input, squash_output) = states, cell.activations
        total = (x + h @ cell.weight + cell.bias).reshape(len(x), 4, self.hidden_size)

        def opening(index: int, seen: Array) -> Array:
            peeped = total[:, index] + cell.peepholes[index] * seen if cell.peepholes else None
            return gate(self.clipped(total[:, index] if peeped is None else peeped))

        written = opening(0, c)
        kept = 1 - written if self.input_forget else opening(2, c)
        c = kept * c + written * squash_input(self.clipped(total[:, 3]))
        return [opening(1, c) * squash_output(c), c]
