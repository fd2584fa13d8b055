"""Recurrent layers, with their weights laid out as one layer of PyTorch's has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Unpack

from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Options, Symbols
from serrano_py.core.settings import integer, one_of
from serrano_py.core.sizes import Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight
from serrano_py.operators import recurrent
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.recurrent import Operand

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class RecurrentLayer(Composite):
    """Reads x, the sequences' lengths if they differ, any initial states, and the weights.

    Each direction has a weight_ih, a weight_hh, a bias_ih and a bias_hh.
    """

    states: ClassVar[int] = 1
    #: For each of ONNX's gates, its index among PyTorch's.
    gate_order: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        hidden_size: int,
        bidirectional: bool = False,
        batch_first: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.hidden_size = integer(hidden_size, "hidden_size")
        self.bidirectional, self.batch_first = bool(bidirectional), bool(batch_first)
        if self.hidden_size < 1:
            raise InputError(
                f"{self._operator_kind}: hidden_size must be at least 1, not {hidden_size}."
            )

    def in_onnx(self, direction: str) -> recurrent.Recurrent:
        raise NotImplementedError

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    def _shapes_of_weights(self, x: TensorSpec) -> dict[str, Dims]:
        width = len(self.gate_order) * self.hidden_size
        shapes: dict[str, Dims] = {
            "weight_ih": (width, x.dims[-1]),
            "weight_hh": (width, self.hidden_size),
            "bias_ih": (width,),
            "bias_hh": (width,),
        }
        ends = ["", "_reverse"][: self.directions]
        return {name + end: shape for end in ends for name, shape in shapes.items()}

    def _parted(
        self, inputs: Sequence[Operand]
    ) -> tuple[Operand | None, list[Operand], list[Operand]]:
        """The lengths, the states and the weights, any of which may be left out."""
        lengths, others = recurrent.lengths_and_others(inputs)
        count = len(others) % 4
        if count not in (0, self.states) or len(others) - count not in (0, 4 * self.directions):
            raise InputError(
                f"takes 0 or {self.states} initial states and then 0 or {4 * self.directions}"
                f" weights, not {len(others)} tensors."
            )
        return lengths, others[:count], others[count:]

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        if not inputs or self._parted(inputs[1:])[2]:
            return []
        self.infer(*inputs)
        x, limit = inputs[0], 1 / math.sqrt(self.hidden_size)
        return [
            NewWeight(name, shape, x.dtype, lambda rng, shape: rng.uniform(-limit, limit, shape))
            for name, shape in self._shapes_of_weights(x).items()
        ]

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        check_shape(x, "x", None, None, None)
        lengths, states, weights = self._parted(others)
        batch = x.dims[0 if self.batch_first else 1]
        last = x.with_dims([self.directions, batch, self.hidden_size])
        if lengths is not None:
            check_shape(lengths, "lengths", batch)
        for state in states:
            check_shape(state, "an initial state", *last.dims)
        for weight, (name, shape) in zip(weights, self._shapes_of_weights(x).items(), strict=False):
            check_shape(weight, name, *shape)
        y = x.with_dims([*x.dims[:2], self.directions * self.hidden_size])
        return [y, *[last] * self.states]

    def compose(self, x: Symbol, *others: Symbol) -> Symbols:
        lengths, states, weights = self._parted(others)
        if not weights:
            raise InputError("needs its weights: only a graph can make them.")
        x = x.transpose(1, 0, 2) if self.batch_first else x
        (steps, batch, _), count, hidden = x.lengths, self.directions, self.hidden_size
        zeros = FillOperator([count, batch, hidden], 0, x.dtype)
        states = [s.astype(x.dtype) for s in states] or [*x.record(zeros, [])] * self.states
        weights = [self._reordered(weight.astype(x.dtype))[None] for weight in weights]
        w, r, *biases = (ConcatOperator()(*weights[index::4]) for index in range(4))
        given = [x, w, r, ConcatOperator(1)(*biases), *([] if lengths is None else [lengths])]
        op = self.in_onnx("bidirectional" if self.bidirectional else "forward")
        y, *last = x.record(op, [*given, *states])
        y = y.transpose(0, 2, 1, 3).reshape(steps, batch, count * hidden)
        return [y.transpose(1, 0, 2) if self.batch_first else y, *last]

    def _reordered(self, weight: Symbol) -> Symbol:
        size = self.hidden_size
        return ConcatOperator()(*(weight[i * size : (i + 1) * size] for i in self.gate_order))


class RNNOperator(RecurrentLayer):
    """Elman's recurrent layer over (time, batch, features): every hidden state, and the last."""

    gate_order = (0,)

    def __init__(
        self,
        hidden_size: int,
        bidirectional: bool = False,
        batch_first: bool = False,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(hidden_size, bidirectional, batch_first, **options)
        self.nonlinearity = one_of(nonlinearity, "nonlinearity", "tanh", "relu")

    def in_onnx(self, direction: str) -> recurrent.Recurrent:
        functions = [self.nonlinearity.title()] * self.directions
        return recurrent.OnnxRNNOperator(self.hidden_size, direction, functions, None, None, None)


class GRUOperator(RecurrentLayer):
    """A gated recurrent layer over (time, batch, features): every hidden state, and the last."""

    gate_order = (1, 0, 2)

    def in_onnx(self, direction: str) -> recurrent.Recurrent:
        return recurrent.OnnxGRUOperator(
            self.hidden_size, direction, None, None, None, None, linear_before_reset=True
        )


class LSTMOperator(RecurrentLayer):
    """Long short-term memory over (time, batch, features): every h, the last h and the last c."""

    states, gate_order = 2, (0, 3, 1, 2)

    def in_onnx(self, direction: str) -> recurrent.Recurrent:
        return recurrent.OnnxLSTMOperator(
            self.hidden_size, direction, None, None, None, None, input_forget=False
        )
