"""Windows on images that have their channels first (NCHW), so that each channel is a *plane*.

No graph holds these operators. The compiler puts them in the place of those in `pooling.py` and
`convolution.py` where a CPU does better with vectors of neighbouring pixels than with vectors of
channels (`compiler/rewrites/windows.py`).
"""

from __future__ import annotations

from typing import Unpack

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.pooling import WindowReduction
from serrano_py.operators.windows import ChannelsLastOperator, Window


class PlanarOperator(Operator):
    """What `inner` does to an image with its channels last, this does to one with them first."""

    def __init__(
        self, inner: CorrelateOperator | WindowReduction, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.inner = inner

    @property
    def window(self) -> Window:
        return self.inner.window

    def infer(self, x: TensorSpec, *weights: TensorSpec) -> list[TensorSpec]:
        (y,) = self.inner.infer(x.with_dims((x.dims[0], *x.dims[2:], x.dims[1])), *weights)
        return [y.with_dims((y.dims[0], y.dims[-1], *y.dims[1:-1]))]

    def forward(self, x: Array, *weights: Array) -> list[Array]:
        (y,) = self.inner.forward(np.moveaxis(x, 1, -1), *weights)
        return [np.moveaxis(y, -1, 1)]


class FromPlanesOperator(ChannelsLastOperator):
    """The transpose of a `PlanarOperator`'s result, which the compiler sinks below its epilogue."""
