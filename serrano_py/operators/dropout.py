"""Dropout, whose mask is a random draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import BOOL, FLOAT32, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import Traced
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.elementwise import real
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.random import RandomOperator

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


class DropoutOperator(RandomOperator):
    """x with a share `ratio` of it set to 0 and the rest scaled up, and the mask of what was kept.

    Outside training it keeps everything. `training=None` follows the call.
    """

    _salt = 5

    def __init__(
        self,
        ratio: Any = 0.5,
        training: bool | None = None,
        seed: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.ratio = ratio if ratio is None or isinstance(ratio, Traced) else real(ratio, "ratio")
        self.training = None if training is None else bool(training)
        self._take_seed(seed)
        if isinstance(self.ratio, int | float) and not 0 <= self.ratio < 1:
            raise InputError(f"Dropout: the ratio must be at least 0 and below 1, not {ratio}.")

    def __call__(self, *inputs: Any) -> Any:
        if isinstance(self.ratio, Traced):  # it shapes nothing, so it is simply a second input
            return settings.replace(self, ratio=None)(*inputs, self.ratio)
        return super().__call__(*inputs)

    def _for_call(self, training: bool) -> Operator:
        return self if self.training is not None else settings.replace(self, training=training)

    def infer(self, x: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        _, data = self._checked([x, *others])
        inference.check_count(self.compose, len(data))
        ratio = data[1] if data[1:] else None
        check_float(x)
        if (ratio is None) == (self.ratio is None):
            raise InputError(
                "takes its ratio either as a setting or, with ratio=None, as an input."
            )
        if ratio is not None and not fits(ratio.size, 1):
            raise InputError(f"the ratio must be one number, not {show(ratio.dims)}.")
        return [x, TensorSpec(x.dims, BOOL)]

    def _ratio(self, inputs: Sequence[Symbol]) -> Any:
        return inputs[1].reshape(()).astype(widened(inputs[0].dtype)) if inputs[1:] else self.ratio

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        op, data = self.with_operands(inputs)
        return op.compose(*data)

    def compose(self, x: Symbol, ratio: Symbol | None = None) -> list[Symbol]:
        if self.training is False:
            return [x, *x.record(FillOperator(x.lengths, True), [])]
        share = self._ratio([x] if ratio is None else [x, ratio])
        kept = self.uniform(x.graph, x.spec.dims, FLOAT32) >= share
        return [WhereOperator()(kept, widen(x) / (1 - share), 0).astype(x.dtype), kept]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        g = upstream[0]
        if self.training is not False:
            share = self._ratio(self.with_operands(inputs)[1])
            g = WhereOperator()(outputs[1], widen(g) / (1 - share), 0)
        return [g, *[None] * (len(inputs) - 1)]
