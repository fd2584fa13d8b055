"""Sliding windows, with a thread for each element of the result.

Neighbouring threads have neighbouring channels of one pixel, so their loads coalesce. The
window's own numbers are in the source, where the compiler can unroll its loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.backends.cuda.elements import CudaAccumulator
from serrano_py.backends.cuda.kernels import CudaEmitter, c_type, indented
from serrano_py.core.sizes import Dim, smaller
from serrano_py.operators.signals import ConvolveOperator
from serrano_py.operators.windows import Slide, UnfoldOperator, Window
from serrano_py.plan.steps import View


def pool(kind: str, window: Window, x: View, y: View, step: CudaEmitter) -> None:
    total = CudaAccumulator.of(kind, x.dtype)
    each = [f"if (is_inside) {total.take('total', 'x[offset]')}"]
    _under_window("pool", window, x, y, each, step, total=total.start)


def depthwise(window: Window, x: View, weights: View, y: View, step: CudaEmitter) -> None:
    """`weights` are (taps, channels). Padding is multiplied too, as it is in a product."""
    each = [f"total += (is_inside ? x[offset] : {c_type(x.dtype)}(0)) * w[tap++ * channels + c];"]
    _under_window("depthwise", window, x, y, each, step, total=x.dtype.type(0), w=weights, tap=0)


def _under_window(
    name: str, window: Window, x: View, y: View, each: list[str], step: CudaEmitter, **more: Any
) -> None:
    """Do `each` for the taps of each output pixel of y, and store the `total`."""
    slides = window.slides(x.dims[1:-1], y.dims[1:-1])
    lines = [*_tap_at(slides), *each]
    for axis, slide in reversed(list(enumerate(slides))):
        loop = f"for (i64 tap{axis} = 0; tap{axis} < {slide.taps}; ++tap{axis}) {{"
        lines = [loop, *indented(lines), "}"]
    lines = ["const i64 c = peel(rest, channels);", *_coordinates("output", slides), *lines]
    lines.append(f"y[element] = {c_type(y.dtype)}(total);")
    _launch(name, lines, slides, x, y, window.taps, step, **more)


def lower_unfold(
    op: UnfoldOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    (x,), (y,) = inputs, outputs
    unfold(op.window.slides(x.dims[1:-1], y.dims[1:-2]), x, y, step, fill=op.fill)


def unfold(
    slides: Sequence[Slide], x: View, y: View, step: CudaEmitter, groups: Dim = 1, fill: float = 0
) -> None:
    """im2col, into y as (batch, *output lengths, groups, taps, channels of a group)."""
    lines = ["i64 c = peel(rest, group_channels);"]
    lines += [f"const i64 tap{a} = peel(rest, {s.taps});" for a, s in enumerate(slides)][::-1]
    lines += ["c += peel(rest, groups) * group_channels;"] * (groups != 1)
    lines += [*_coordinates("output", slides), *_tap_at(slides)]
    lines.append("y[element] = is_inside ? x[offset] : fill;")
    more = {"groups": groups, "group_channels": x.dims[-1] // groups}
    _launch("unfold", lines, slides, x, y, 1, step, fill=np.array(fill, x.dtype)[()], **more)


def fold(window: Window, x: View, y: View, step: CudaEmitter) -> None:
    """col2im as a gather: each pixel of y sums its taps in all the windows that cover it."""
    slides, total = window.slides(y.dims[1:-1], x.dims[1:-2]), CudaAccumulator.of("sum", x.dtype)
    tap = "0"
    for a, s in enumerate(slides):
        tap = f"({tap}) * {s.taps} + distance{a} / {s.dilation}"
    offset = _offset([f"output{a}" for a in range(len(slides))] + [f"({tap})"])
    lines = [total.take("total", f"x[{offset}]")]
    for a, s in reversed(list(enumerate(slides))):
        earliest = f"maximum(pixel{a} + before{a} - {(s.taps - 1) * s.dilation}, 0LL)"
        lines = [
            f"for (i64 output{a} = ({earliest} + {s.stride - 1}) / {s.stride};; ++output{a}) {{",
            f"    const i64 distance{a} = pixel{a} + before{a} - output{a} * {s.stride};",
            f"    if (distance{a} < 0 || output{a} >= outputs{a}) break;",
            f"    if (distance{a} % {s.dilation}) continue;",
            *indented(lines),
            "}",
        ]
    lines = ["const i64 c = peel(rest, channels);", *_coordinates("pixel", slides), *lines]
    lines.append(f"y[element] = {c_type(y.dtype)}(total);")
    _launch("fold", lines, slides, x, y, window.taps, step, total=total.start)


def lower_convolve(
    op: ConvolveOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    (a, v), (y,) = map(step.dense, inputs), outputs
    total = CudaAccumulator.of("sum", y.dtype)
    lines = [
        "const i64 index = element + start, end = minimum(index + 1, m);",
        "for (i64 tap = maximum(index - n + 1, 0LL); tap < end; ++tap) {",
        f"    {total.take('total', f'{c_type(y.dtype)}(a[index - tap] * v[tap])')}",
        "}",
        f"y[element] = {c_type(y.dtype)}(total);",
    ]
    work = y.size * (200 + 32 * smaller(a.size, v.size))
    cost = step.cost((a.size + v.size + y.size) * y.dtype.itemsize, work)
    step.for_each(
        "convolve", "\n".join(lines), y.size, cost, a=a, v=v, y=y, n=a.size, m=v.size,
        start=op.start, total=total.start,
    )  # fmt: skip


def _coordinates(name: str, slides: Sequence[Slide]) -> list[str]:
    """The coordinates of an "output" or an input "pixel". What remains of `rest` is the image."""
    return [f"const i64 {name}{a} = peel(rest, {name}s{a});" for a in range(len(slides))][::-1]


def _tap_at(slides: Sequence[Slide]) -> list[str]:
    """The offset in x of this output pixel's tap, and whether that is inside the image."""
    lines = [
        f"const i64 pixel{a} = output{a} * {s.stride} + tap{a} * {s.dilation} - before{a};"
        for a, s in enumerate(slides)
    ]
    axes = range(len(slides))
    inside = " && ".join(f"u64(pixel{a}) < u64(pixels{a})" for a in axes)
    offset = _offset([f"pixel{a}" for a in axes])
    return [*lines, f"const bool is_inside = {inside};", f"const i64 offset = {offset};"]


def _offset(coordinates: list[str]) -> str:
    return " + ".join(f"{at} * stride{a}" for a, at in enumerate(["rest", *coordinates, "c"]))


def _launch(
    name: str, lines: list[str], slides: Sequence[Slide], x: View, y: View, taps: int,
    step: CudaEmitter, **more: Any,
) -> None:  # fmt: skip
    for a, slide in enumerate(slides):
        more |= {
            f"pixels{a}": slide.length,
            f"outputs{a}": slide.outputs,
            f"before{a}": slide.before,
        }
    more |= {f"stride{a}": stride for a, stride in enumerate(x.layout.strides)}
    cost = step.cost((x.size + y.size) * x.dtype.itemsize, y.size * (200 + 32 * taps))
    step.for_each(name, "\n".join(lines), y.size, cost, x=x, y=y, channels=x.dims[-1], **more)
