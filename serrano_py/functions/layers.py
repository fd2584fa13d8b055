"""Layers. On a symbol, without their weights, they make parameters in its graph."""

from typing import Any

import numpy as np

from serrano_py.core.annotations import T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.operators import layers


def fully_connected(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    bias: TensorLike[T] | None = None,
    *,
    num_units: int | None = None,
    operator_label: str | None = None,
) -> T:
    """x @ weight + bias. Give either the weight, which is (inputs, units), or `num_units`."""
    if num_units is None and (weight is None or not shape_of(weight)):
        raise InputError("FullyConnected: give a weight of (inputs, units), or num_units.")
    units = shape_of(weight)[-1] if num_units is None else num_units
    return layers.FullyConnectedOperator(units, operator_label=operator_label)(
        x, *_leading(weight, bias)
    )


def batch_norm(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    bias: TensorLike[T] | None = None,
    mean: TensorLike[T] | None = None,
    variance: TensorLike[T] | None = None,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    training: bool | None = None,
    channels_last: bool = False,
    *,
    operator_label: str | None = None,
) -> T:
    """x normalized in each channel, by the batch's statistics in training and else those given."""
    op = layers.BatchNormOperator(
        momentum, epsilon, training, channels_last, operator_label=operator_label
    )
    return op(x, *_leading(weight, bias, mean, variance))


def shape_of(weight: Any) -> tuple[Any, ...]:
    return tuple(weight.shape if hasattr(weight, "shape") else np.shape(weight))


def _leading(*optional: Any) -> list[Any]:
    given = [value for value in optional if value is not None]
    if any(value is None for value in optional[: len(given)]):
        raise InputError("A layer's inputs come in order: one cannot be left out before another.")
    return given
