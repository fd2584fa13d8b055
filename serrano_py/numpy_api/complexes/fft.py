"""`np.fft`. Each transform is a `DFTOperator` for each axis, and one scaling at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import FLOAT16
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.numpy_api.arguments import whole
from serrano_py.numpy_api.complexes.pairs import Complex, in_precision, result_type, xp
from serrano_py.numpy_api.operands import Length, Operand, axes_of, graph_among, length
from serrano_py.numpy_api.table import implements
from serrano_py.operators.signals import DFTOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

Norm = Literal[None, "backward", "ortho", "forward"]
#: Which side of a transform is a real signal, so that the other is half of a spectrum.
Real = Literal["input", "output", "neither"]


def _transform(
    a: Operand,
    lengths: Sequence[Length | None],
    axes: Sequence[int],
    norm: Norm,
    inverse: bool,
    real: Real,
) -> Any:
    """The last of the `axes` is the one on which a real signal's spectrum is halved."""
    z = in_precision(graph_among([a, *lengths]), a, np.result_type(result_type(a), 1j))
    if real == "input" and isinstance(z, Complex):
        raise InputError("takes a real array: take .real, or use np.fft.fft.")
    if not axes:
        if real != "neither":
            raise InputError("needs at least one axis.")
        return a
    *others, (last, n) = zip(axes_of(z.real, axes), lengths, strict=True)
    if n is None and real == "output":
        n = 2 * (length(z.real, last) - 1)
    passes = [*((axis, n, "neither") for axis, n in others), (last, n, real)]
    count = math.prod(length(z.real, axis) if n is None else n for axis, n, _ in passes)
    for axis, n, side in passes if real == "output" else passes[::-1]:
        z = xp.moveaxis(_along_last(xp.moveaxis(z, axis, -1), n, inverse, side), -1, axis)
    # The result is divided by this power of the count. A real inverse has divided by its own length.
    power = 0.5 if norm == "ortho" else float(inverse != (norm == "forward"))
    scale = (count * 1.0) ** -power if power else 1
    if real != "output":
        return z.map(lambda part: part * _as_factor(scale, part)) if power else z
    y = z * _as_factor(scale * length(z, last), z)
    return y.astype(FLOAT16) if len(axes) == 1 and result_type(a) == FLOAT16 else y


def _along_last(z: Any, n: Length | None, inverse: bool, real: Real) -> Any:
    """The operator holds the parts of a number side by side, on one more axis."""
    if real == "output":
        return DFTOperator(n, -2, True, True)(xp.stack([z.real, z.imag], -1))[..., 0]
    if inverse:
        # The conjugate of the conjugate's transform is the inverse, but for its scale. That has a
        # kernel in every type, which the operator's complex inverse has not.
        return _along_last(z.conj(), n, False, real).conj()
    x = xp.stack([z.real, z.imag], -1) if isinstance(z, Complex) else z[..., None]
    y = DFTOperator(n, -2, False, real == "input")(x)
    return Complex(y[..., 0], y[..., 1])


def _as_factor(scale: Any, x: Symbol) -> Any:
    return scale.astype(x.dtype) if isinstance(scale, Traced) else scale


def _length(n: Length | None) -> Length | None:
    return None if n is None else whole(n, "n")


def _on_one_axis(inverse: bool, real: Real) -> Callable[..., Any]:
    def transform(
        a: Operand, n: Length = None, axis: int = -1, norm: Norm = None, out: None = None
    ) -> Any:
        return _transform(a, [_length(n)], [axis], norm, inverse, real)

    return transform


def _on_axes(inverse: bool, real: Real, usual: Sequence[int] | None) -> Callable[..., Any]:
    def transform(
        a: Operand, s: Any = None, axes: Any = usual, norm: Norm = None, out: None = None
    ) -> Any:
        if axes is None:
            axes = range(-(xp.ndim(a) if s is None else len(s)), 0)
        axes = [*axes]
        if s is not None and len(s) != len(axes):
            raise InputError(f"s has {len(s)} lengths for {len(axes)} axes.")
        lengths = [None] * len(axes) if s is None else [*map(_length, s)]
        # -1 stands for the whole of an axis.
        lengths = [
            length(a.real, axis) if isinstance(n, int) and n == -1 else n
            for n, axis in zip(lengths, axes, strict=True)
        ]
        return _transform(a, lengths, axes, norm, inverse, real)

    return transform


def _enter(inverse: bool, real: Real, name: str) -> None:
    forms = {
        name: _on_one_axis(inverse, real),
        f"{name}2": _on_axes(inverse, real, (-2, -1)),
        f"{name}n": _on_axes(inverse, real, None),
    }
    for each, transform in forms.items():
        implements(getattr(np.fft, each), takes_complex=True)(transform)


_enter(False, "neither", "fft")
_enter(True, "neither", "ifft")
_enter(False, "input", "rfft")
_enter(True, "output", "irfft")

_OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


@implements(np.fft.hfft, takes_complex=True)
def hfft(a: Operand, n: Length = None, axis: int = -1, norm: Norm = None, out: None = None) -> Any:
    return _transform(a.conj(), [_length(n)], [axis], _OPPOSITE[norm], True, "output")


@implements(np.fft.ihfft, takes_complex=True)
def ihfft(a: Operand, n: Length = None, axis: int = -1, norm: Norm = None, out: None = None) -> Any:
    return _transform(a, [_length(n)], [axis], _OPPOSITE[norm], False, "input").conj()
