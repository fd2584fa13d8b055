"""Resizing as users meet it, with the conventions of PyTorch's `interpolate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from serrano_py.core import inference
from serrano_py.core.assumptions import show
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import integers, is_pending, length_of, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.resizing import ResampleOperator, Sampling, numbers

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class ResizeOperator(Composite):
    """x with some axes resampled to `sizes`, or by `scales`, as by PyTorch's `interpolate`.

    The `axes` are by default those after the batch and the channels, and one number serves for
    all. The `mode` is "nearest", "linear" or "cubic". With `align_corners` the first and the last
    elements stay where they are. `antialias` widens the filter of an axis that shrinks.
    """

    _symbolic_settings = ("sizes",)

    def __init__(
        self,
        sizes: Any = None,
        scales: Any = None,
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
        axes: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        with inference.blaming(self):
            self.sizes, self.scales = integers(sizes, "sizes"), numbers(scales, "scales")
            self.mode = one_of(mode, "mode", "nearest", "linear", "cubic")
            self.align_corners, self.antialias = bool(align_corners), bool(antialias)
            self.axes = integers(axes, "axes")
            if (sizes is None) == (scales is None):
                raise InputError("give either sizes or scales.")
            if is_pending(self.scales) or is_pending(self.axes):
                raise InputError("scales and axes cannot be symbols: compute the sizes instead.")
            if mode == "nearest" and (align_corners or antialias):
                raise InputError("align_corners and antialias need the mode 'linear' or 'cubic'.")
            if align_corners and antialias:
                raise InputError("takes align_corners or antialias, and not both.")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return self._general(x, self.sizes).infer(x)

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return self._general(x, (1,) * length_of(self.sizes))._infer_open(x)

    def compose(self, x: Symbol) -> list[Symbol]:
        sizes = self.sizes
        if is_pending(sizes):
            sizes = tuple(sizes.reshape(length_of(sizes)))
        return [self._general(x.spec, sizes)(x)]

    def _general(self, x: TensorSpec, sizes: tuple[Any, ...] | None) -> ResampleOperator:
        axes = tuple(range(2, x.ndim)) if self.axes is None else self.axes
        given = self.scales if sizes is None else sizes
        if not axes or len(given) not in (1, len(axes)):
            raise InputError(
                f"cannot resize the axes {axes} of {show(x.dims)} by {len(given)} numbers:"
                " say which with `axes`."
            )
        each = given * len(axes) if len(given) == 1 else given
        target: dict[str, Any] = {"scales" if sizes is None else "sizes": each}
        return ResampleOperator(self._sampling(), axes=axes, **target)

    def _sampling(self) -> Sampling:
        if self.mode == "nearest":
            return Sampling("nearest", "asymmetric", "floor")
        plain = Sampling(self.mode, "align_corners" if self.align_corners else "half_pixel")
        # PyTorch's smoothing filters are Pillow's, which have another cubic and stop at the edge.
        smooth = plain._replace(antialias=True, cubic_coeff_a=-0.5, exclude_outside=True)
        return smooth if self.antialias else plain
