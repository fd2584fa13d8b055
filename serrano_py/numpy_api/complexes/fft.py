"""`np.fft`. Each transform is a `DFTOperator` for each axis, and one scaling at the end.

That operator holds the parts of a number side by side on a last axis, so they are interleaved once
before the first axis and split after the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import FLOAT16
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import whole
from serrano_py.numpy_api.complexes.pairs import Complex, in_precision, result_type, swapped, xp
from serrano_py.numpy_api.operands import (
    Length,
    Operand,
    along,
    axes_of,
    graph_among,
    holds_symbols,
    larger,
    length,
    require,
    steps,
    where,
)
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
    if real == "output" and n is None:
        n = 2 * (length(z.real, last) - 1)
    elif real == "output":  # ONNX Runtime's result is wrong for any other number of bins
        z = _cut_or_padded(z, last, larger(n, 0) // 2 + 1)
    count = math.prod(length(z.real, axis) if n is None else n for axis, n in [*others, (last, n)])
    power = 0.5 if norm == "ortho" else float(inverse != (norm == "forward"))
    divisor = (count * 1.0) ** power
    if real == "output":
        z = _unscaled(z, others, inverse=True) if others else z
        y = DFTOperator(n, last, True, True)(xp.stack([z.real, z.imag], -1))[..., 0]
        y = _scaled(y, n / divisor)  # the operator has divided by n
        return y.astype(FLOAT16) if len(axes) == 1 and result_type(a) == FLOAT16 else y
    z = _unscaled(z, [(last, n), *others], inverse, halves_first=real == "input")
    return z.map(lambda part: _scaled(part, 1 / divisor)) if power else z


def _unscaled(
    z: Any, passes: Sequence[tuple[int, Length | None]], inverse: bool, halves_first: bool = False
) -> Complex:
    """The transform along each of these axes, at its length."""
    if inverse:
        # With the parts swapped before and after, a forward transform is the inverse. It has a
        # kernel in every type and for long signals, which the operator's complex inverse has not.
        return swapped(_unscaled(swapped(z), passes, False))
    x = xp.stack([z.real, z.imag], -1) if isinstance(z, Complex) else z[..., None]
    for index, (axis, n) in enumerate(passes):
        x = DFTOperator(n, axis, False, halves_first and not index)(x)
    return Complex(x[..., 0], x[..., 1])


def _cut_or_padded(z: Any, axis: int, wanted: Length) -> Any:
    if (length(z.real, axis) == wanted) is True:
        return z
    z = along(z, axis, slice(wanted))
    missing = wanted - length(z.real, axis)
    return xp.pad(z, [(0, missing if each == axis else 0) for each in range(z.ndim)])


def _scaled(x: Symbol, scale: Any) -> Any:
    return x * (scale.astype(x.dtype) if holds_symbols(scale) else scale)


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


@implements(np.fft.fftfreq)
def fftfreq(n: Length, d: Operand = 1.0, *, like: Symbol) -> Any:
    bins = steps(like, n := _count(like, n))
    return where(2 * bins < n, bins, bins - n) * (1.0 / (n * d))


@implements(np.fft.rfftfreq)
def rfftfreq(n: Length, d: Operand = 1.0, *, like: Symbol) -> Any:
    return steps(like, (n := _count(like, n)) // 2 + 1) * (1.0 / (n * d))


def _count(like: Symbol, n: Length) -> Symbol:
    count = like.graph.lift(whole(n, "n"))
    return require(count, count > 0, "n must be at least 1.")
