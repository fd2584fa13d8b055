"""ONNX's recurrent operators, over (time, batch, features), as one scan for each direction.

The weights and the states have a first axis of directions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, Unpack

from serrano_py.core.dtypes import INT64, widened
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Options, Symbols
from serrano_py.core.settings import integer, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators import activations as act
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.joining import StackOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.transcendental import TanhOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

Activation: TypeAlias = Callable[["Symbol"], "Symbol"]
Operand = TypeVar("Operand", TensorSpec, "Symbol")

_where, _tanh = WhereOperator(), TanhOperator()

#: What makes each function, and the defaults of its alpha and its beta; None if it has none.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float | None, ...]]] = {
    "relu": (act.ReLUOperator, ()),
    "tanh": (TanhOperator, ()),
    "sigmoid": (act.SigmoidOperator, ()),
    "affine": (lambda alpha, beta: lambda x: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (act.LeakyReLUOperator, (0.01,)),
    "thresholdedrelu": (lambda alpha: lambda x: _where(x < alpha, 0, x), (1.0,)),
    "scaledtanh": (lambda alpha, beta: lambda x: alpha * _tanh(beta * x), (None, None)),
    "hardsigmoid": (act.HardSigmoidOperator, (0.2, 0.5)),
    "elu": (act.ELUOperator, (1.0,)),
    "softsign": (act.SoftsignOperator, ()),
    "softplus": (act.SoftplusOperator, ()),
}


class Recurrent(Composite):
    """Gives the hidden state of every step, and then each state after a sequence's last step.

    It reads X, W, R and B, each sequence's length if they differ, the states, and any peepholes.
    """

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

    @property
    def _operator_kind(self) -> str:
        return super()._operator_kind.removeprefix("Onnx")

    def prepare(self, r: Symbol, own_bias: Symbol, state_bias: Symbol) -> tuple[Symbol, Symbols]:
        """The bias that is added before the loop, and the weights that `step` reads."""
        return own_bias + state_bias, [r.T]

    def step(
        self, functions: Sequence[Activation], x: Symbol, states: Symbols, weights: Symbols
    ) -> Symbols:
        """The next states, where `x` is already multiplied by its weight and has its bias."""
        raise NotImplementedError

    def clipped(self, x: Symbol) -> Symbol:
        return x if self.clip is None else ClampOperator(-self.clip, self.clip)(x)

    def gate(self, x: Symbol, index: int) -> Symbol:
        return x[..., index * self.hidden_size : (index + 1) * self.hidden_size]

    def is_backwards(self, direction: int) -> bool:
        return direction == 1 or self.direction == "reverse"

    def functions_of(self, direction: int) -> list[Activation]:
        each = len(self.usual_activations)
        return list(self._functions())[direction * each : (direction + 1) * each]

    def _functions(self) -> Iterator[Activation]:
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        for name in self.activations:
            make, defaults = _ACTIVATIONS[one_of(name.lower(), "an activation", *_ACTIVATIONS)]
            constants = list(map(next, supplies, defaults))
            if None in constants:
                raise InputError(f"the activation {name} needs an alpha and a beta.")
            yield make(*constants)

    def infer(
        self, x: TensorSpec, w: TensorSpec, r: TensorSpec, b: TensorSpec, *rest: TensorSpec
    ) -> list[TensorSpec]:
        check_float(x)
        check_shape(x, "X", None, None, None)
        (steps, batch, features), count, hidden = x.dims, self.directions, self.hidden_size
        check_shape(w, "W", count, self.gates * hidden, features)
        check_shape(r, "R", count, self.gates * hidden, hidden)
        check_shape(b, "B", count, 2 * self.gates * hidden)
        lengths, others = lengths_and_others(rest)
        if lengths is not None:
            check_shape(lengths, "sequence_lens", batch)
        if len(others) < self.states:
            raise InputError(f"takes {self.states} initial states, not {len(others)}.")
        for state in others[: self.states]:
            check_shape(state, "an initial state", count, batch, hidden)
        for peepholes in others[self.states :]:
            check_shape(peepholes, "P", count, 3 * hidden)
        last = x.with_dims([count, batch, hidden])
        return [x.with_dims([steps, *last.dims]), *[last] * self.states]

    def compose(self, x: Symbol, w: Symbol, r: Symbol, b: Symbol, *rest: Symbol) -> Symbols:
        (lengths, others), dtype = lengths_and_others(rest), x.dtype
        x, w, r, b, *others = (a.astype(widened(dtype)) for a in (x, w, r, b, *others))
        if lengths is not None and lengths.dtype.kind not in "iu":
            raise InputError(f"the lengths must be integers, not {lengths.dtype}.")
        masks = []
        if lengths is not None and not _are_full(lengths, x):
            lengths = CheckedClassOperator(x.lengths[0] + 1, "length")(lengths)[:, None]
            (steps,) = x.record(RangeOperator(x.lengths[0], dtype=INT64), [])
            masks = [steps[:, None, None] < lengths]
        width, results = self.gates * self.hidden_size, []
        for d in range(self.directions):
            bias, weights = self.prepare(r[d], b[d, :width], b[d, width:])
            *last, every = engine().scan(
                functools.partial(self._iteration, self.functions_of(d)),
                [state[d] for state in others[: self.states]],
                # The input projection does not depend on the state, so it is hoisted out of the
                # loop as one large product.
                [x @ w[d].T + bias, *masks],
                [*weights, *(peepholes[d] for peepholes in others[self.states :])],
                reverse=self.is_backwards(d),
            )
            if masks and lengths is not None:
                last = [_where(lengths > 0, state, 0) for state in last]
            results.append([every, *last])
        return [
            StackOperator(0 if index else 1)(*parts).astype(dtype)
            for index, parts in enumerate(zip(*results, strict=True))
        ]

    def _iteration(
        self, functions: Sequence[Activation], states: Symbols, rows: Symbols, weights: Symbols
    ) -> Symbols:
        x, *mask = rows
        new = self.step(functions, x, states, weights)
        if not mask:
            return [*new, new[0]]
        kept = [_where(mask[0], *pair) for pair in zip(new, states, strict=True)]
        return [*kept, _where(mask[0], new[0], 0)]


def lengths_and_others(inputs: Sequence[Operand]) -> tuple[Operand | None, list[Operand]]:
    """Split off the sequences' lengths, which are optional. Only they can be a vector."""
    if inputs and inputs[0].ndim == 1:
        return inputs[0], list(inputs[1:])
    return None, list(inputs)


def _are_full(lengths: Symbol, x: Symbol) -> bool:
    steps = x.spec.dims[0]
    known = lengths.known
    return known is not None and steps != 0 and all(n == steps for n in known.tolist())


class OnnxRNNOperator(Recurrent):
    """Elman's simple recurrent layer."""

    gates, usual_activations = 1, ("Tanh",)

    def step(
        self, functions: Sequence[Activation], x: Symbol, states: Symbols, weights: Symbols
    ) -> Symbols:
        return [functions[0](self.clipped(states[0] @ weights[0] + x))]


class OnnxGRUOperator(Recurrent):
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

    def prepare(self, r: Symbol, own_bias: Symbol, state_bias: Symbol) -> tuple[Symbol, Symbols]:
        if self.linear_before_reset:  # then the reset gate scales a part of the state's bias too
            return own_bias, [r.T, state_bias]
        return own_bias + state_bias, [r[: -self.hidden_size].T, r[-self.hidden_size :].T]

    def step(
        self, functions: Sequence[Activation], x: Symbol, states: Symbols, weights: Symbols
    ) -> Symbols:
        (h,), (f, g) = states, functions
        seen = h @ weights[0] + weights[1] if self.linear_before_reset else h @ weights[0]
        update, reset = (f(self.clipped(self.gate(x, i) + self.gate(seen, i))) for i in range(2))
        if self.linear_before_reset:
            recalled = reset * self.gate(seen, 2)
        else:
            recalled = (reset * h) @ weights[1]
        return [(1 - update) * g(self.clipped(recalled + self.gate(x, 2))) + update * h]


class OnnxLSTMOperator(Recurrent):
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

    def step(
        self, functions: Sequence[Activation], x: Symbol, states: Symbols, weights: Symbols
    ) -> Symbols:
        (h, c), (weight, *peepholes) = states, weights
        return self.gated(functions, h @ weight + x, c, peepholes)

    def gated(
        self, functions: Sequence[Activation], total: Symbol, c: Symbol, peepholes: Symbols
    ) -> Symbols:
        """The next hidden and cell states, given the `total` input of the four gates."""
        squash_gate, squash_input, squash_output = functions

        def opening(index: int, seen: Symbol) -> Symbol:
            own = self.gate(total, index)
            peeped = own + self.gate(peepholes[0], index) * seen if peepholes else own
            return squash_gate(self.clipped(peeped))

        written = opening(0, c)
        kept = 1 - written if self.input_forget else opening(2, c)
        c = kept * c + written * squash_input(self.clipped(self.gate(total, 3)))
        return [opening(1, c) * squash_output(c), c]
