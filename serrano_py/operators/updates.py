"""What an assignment makes of a tensor: a new one, with some of its elements replaced.

Like every operator these leave their inputs alone. It is the compiler that does them in place,
where nothing reads the old value afterwards (`compiler/in_place.py`).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, broadcast, show
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.sizes import Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.indexing import GatherOperator, ScatterOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.scattering import Targets
from serrano_py.operators.views import BroadcastOperator, SliceOperator, Slicing

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class UpdateSliceOperator(Slicing):
    """x with a value, which is broadcast, in place of the given slice."""

    _moves_elements = True

    def infer(self, x: TensorSpec, value: TensorSpec) -> list[TensorSpec]:
        _check_value(value, self.window(Layout.dense(x.dims)).dims)
        return [x]

    def _infer_open(self, x: TensorSpec, value: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array, value: Array) -> list[Array]:
        result = x.copy()
        result[self.numpy_index(x.shape)] = value
        return [result]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (g,), window = upstream, (self.starts, self.ends, self.axes, self.steps)
        return [UpdateSliceOperator(*window)(g, np.zeros((), g.dtype)), SliceOperator(*window)(g)]


class PutOperator(Composite):
    """x with a value, which is broadcast, in place of what a gather along `axis` would take.

    The inputs are x, the indices and the value. Of repeated indices the last one counts.
    """

    _index_inputs = (1,)

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, x: TensorSpec, indices: TensorSpec, value: TensorSpec) -> list[TensorSpec]:
        _check_value(value, GatherOperator(self.axis).infer(x, indices)[0].dims)
        return [x]

    def compose(self, x: Symbol, indices: Symbol, value: Symbol) -> list[Symbol]:
        axis = axis_in(self.axis, x.ndim)
        taken = [*x.lengths[:axis], *indices.lengths, *x.lengths[axis + 1 :]]
        return [ScatterOperator("none", axis)(x, indices, BroadcastOperator(taken)(value))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (_, indices, _), (g,) = inputs, upstream
        axis, taken = axis_in(self.axis, g.ndim), GatherOperator(self.axis)(g, indices)
        if indices.ndim:
            line = BroadcastOperator(g.lengths[axis : axis + 1])(g.graph.constant(0))
            is_last = Targets(line, indices[..., None], indices).is_last()
            taken = WhereOperator()(is_last[..., *[None] * (g.ndim - axis - 1)], taken, 0)
        return [PutOperator(axis)(g, indices, np.zeros((), g.dtype)), None, taken]


def _check_value(value: TensorSpec, dims: Dims) -> None:
    try:
        does_fit = all_fit(broadcast(value.dims, dims), dims)
    except InputError:
        does_fit = False
    if not does_fit:
        raise InputError(f"cannot broadcast a value of {show(value.dims)} to {show(dims)}.")
