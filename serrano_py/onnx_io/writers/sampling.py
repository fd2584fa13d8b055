"""Random operators. Other runtimes draw from the same distributions, but not the same numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from serrano_py.core.dtypes import BOOL, widened
from serrano_py.core.settings import length_of
from serrano_py.core.specs import unknown
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import random


def _drawn(w: Writer, op: random.Distribution, op_type: str, **parameters: float) -> Any:
    like = w.node("ConstantOfShape", w.vector(op.shape), value=np.zeros(1, widened(op.dtype)))
    attributes: dict[str, Any] = {name: float(value) for name, value in parameters.items()}
    return w.node(op_type, like, **attributes)


@writes(random.RandomUniformOperator)
def _uniform(w: Writer, op: random.RandomUniformOperator) -> Any:
    return w.cast(_drawn(w, op, "RandomUniformLike", low=op.low, high=op.high), op.dtype)


@writes(random.RandomNormalOperator)
def _normal(w: Writer, op: random.RandomNormalOperator) -> Any:
    return w.cast(_drawn(w, op, "RandomNormalLike", mean=op.mean, scale=op.scale), op.dtype)


@writes(random.TruncatedNormalOperator, random.GlorotUniformOperator)
def _from_uniform(w: Writer, op: Any) -> Any:
    spec = unknown(length_of(op.shape), widened(op.dtype))
    uniform = w.as_symbol(_drawn(w, op, "RandomUniformLike"), spec)
    return w.composed(lambda graph, u: [op.from_uniform(u).astype(op.dtype)], [uniform])


@writes(random.DropoutOperator)
def _dropout(w: Writer, op: random.DropoutOperator, x: Symbol, ratio: Symbol | None = None) -> Any:
    if not op.training:
        return w.node("Identity", x), w.node("Expand", np.ones((), BOOL), w.node("Shape", x))
    share = w.scalar(op.ratio if ratio is None else ratio, widened(x.dtype))
    return w.node("Dropout", x, share, np.ones((), BOOL), outputs=2)
