"""The formats that B can be packed in, for matrix products and direct convolutions alike."""

from __future__ import annotations

from collections.abc import Callable

from serrano_py.backends.cpu.gemm.formats import bfloat16, decoded, floats, int4, int8
from serrano_py.backends.cpu.gemm.operands import PackedB
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.plan.steps import View

#: A format launches whatever A and B need before their product. It gives A in the type that its
#: micro-kernel reads, and B packed; or None, if B is not for this format.
Format = Callable[[Product, Emitter], tuple[View, PackedB] | None]
FORMATS: tuple[Format, ...] = (
    int8.prepare,
    bfloat16.prepare,
    int4.prepare,
    decoded.prepare,
    floats.prepare,
)


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB]:
    """The operands in the first format that takes B."""
    return next(filter(None, (each(product, step) for each in FORMATS)))
