"""When a convolution is left to Winograd's method, which `backends/cpu/conv/winograd.py` has."""

from __future__ import annotations

from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, Dims
from serrano_py.operators.convolution import Filtering
from serrano_py.plan.steps import MOST_SHARED_ROWS

#: The products for each 2 by 2 output pixels, and those of the direct sum for each pixel.
COMPONENTS, TAPS = 16, 9
_FEWEST_CHANNELS = 16  # with fewer, the transforms cost more than the products that they save


def suits_winograd(op: Filtering, channels: Dim, dims: Dims) -> Dim:
    """1 if that method is the faster for a result of these `dims`, and else 0."""
    window = op.window
    if op.groups > 1 or window.kernel != (3, 3) or {*window.strides, *window.dilations} != {1}:
        return 0
    if any(isinstance(n, int) and n < _FEWEST_CHANNELS for n in (channels, dims[-1])):
        return 0  # whatever the image's size, so that no plan compiles this for nothing
    return sizes.apply(_pays, *dims[1:], channels, nonnegative=True)


def _pays(lines: int, length: int, filters: int, channels: int) -> int:
    """The two methods round differently, so only one image's size may decide between them.

    An image that is small enough for continuous batching is left to the driver, which does that.
    """
    products = COMPONENTS * -(-lines // 2) * -(-length // 2)
    is_large = lines * length > MOST_SHARED_ROWS and min(filters, channels) >= _FEWEST_CHANNELS
    return int(is_large and 3 * products <= 2 * TAPS * lines * length)
