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
from serrano_py.core.settings import Traced
from serrano_py.numpy_api.arguments import whole
from serrano_py.numpy_api.complexes.pairs import Complex, in_precision, result_type, xp
from serrano_py.numpy_api.operands import Length, Operand, axis_of, graph_among, length
from serrano_py.numpy_api.table import implements
from serrano_py.operators.joining import StackOperator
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
    graph = graph_among([a, *lengths])
    z = in_precision(graph, a, np.result_type(result_type(a), np.complex64))
    if real == "input" and isinstance(z, Complex):
        raise InputError("takes a real array: take .real, or use np.fft.fft.")
    if not axes:
        if real != "neither":
            raise InputError("needs at least one axis.")
        return a
    passes = [
        (axis_of(z.real, axis), n, real != "neither" and index == len(axes) - 1)
        for index, (axis, n) in enumerate(zip(axes, lengths, strict=True))
    ]
    # With the parts swapped before and after, a forward transform is the inverse, but for its
    # scale. It has a kernel in every type, which the complex inverse has not.
    swaps = inverse and real == "neither" and isinstance(z, Complex)
    if isinstance(z, Complex) or real == "output":
        x = StackOperator(-1)(*((z.imag, z.real) if swaps else (z.real, z.imag)))
    else:
        x = z[..., None]
    counts = []
    for axis, n, is_halved in passes if real == "output" else passes[::-1]:
        given = length(x, axis)
        x = DFTOperator(n, axis, inverse and not swaps, is_halved)(x)
        is_cut = is_halved and real == "input"
        counts.append((given if n is None else n) if is_cut else length(x, axis))
    # The power of the count that the result is to be divided by, less what the operator has done.
    wanted = 0.5 if norm == "ortho" else float(inverse != (norm == "forward"))
    power = wanted - (inverse and not swaps)
    parts = [x[..., part] for part in range(1 if real == "output" else 2)]
    if power:
        scale = (math.prod(counts) * 1.0) ** -power
        scale = scale.astype(x.dtype) if isinstance(scale, Traced) else scale  # type: ignore[attr-defined]
        parts = [part * scale for part in parts]
    if real != "output":
        return Complex(*(parts[::-1] if swaps else parts))
    return parts[0].astype(FLOAT16) if len(axes) == 1 and result_type(a) == FLOAT16 else parts[0]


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
            a.lengths[axis] if isinstance(n, int) and n == -1 else n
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
