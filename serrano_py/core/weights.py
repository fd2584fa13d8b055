"""The parameters that a layer asks a graph for when it is called without them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from serrano_py.core.dtypes import Array, DType
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim

Initialiser = Callable[[np.random.Generator, tuple[int, ...]], Array]


class NewWeight(NamedTuple):
    """It is named `<operator_label>.<suffix>`."""

    suffix: str
    shape: tuple[Dim, ...]
    dtype: DType
    initialise: Initialiser
    trainable: bool = True


def glorot_uniform(fan_in: Dim, fan_out: Dim) -> Initialiser:
    """Uniform, with the variance that keeps both activations and gradients at their scale."""

    def initialise(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        (fans,) = fixed((fan_in + fan_out,))
        limit = math.sqrt(6 / max(fans, 1))
        return rng.uniform(-limit, limit, shape)

    return initialise


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.standard_normal(shape)


def filled(value: float) -> Initialiser:
    return lambda rng, shape: np.full(shape, value)


def scale_and_shift(shape: tuple[Dim, ...], dtype: DType) -> list[NewWeight]:
    """A normalization's weight and bias, which at first change nothing."""
    return [
        NewWeight("weight", shape, dtype, filled(1)),
        NewWeight("bias", shape, dtype, filled(0)),
    ]


def fixed(shape: tuple[Dim, ...]) -> tuple[int, ...]:
    lengths = tuple(dim for dim in shape if isinstance(dim, int))
    if len(lengths) < len(shape):
        raise InputError(f"cannot make a weight of the shape {shape}: fix that axis of the input.")
    return lengths
