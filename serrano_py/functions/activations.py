"""Activation functions."""

from typing import Literal

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import activations


def relu(x: TensorLike[T]) -> T:
    """max(x, 0). NaN survives, and the gradient at 0 is 0."""
    return activations.ReLUOperator()(x)


def leaky_relu(x: TensorLike[T], alpha: float = 0.01) -> T:
    """x where it is positive, and alpha * x elsewhere."""
    return activations.LeakyReLUOperator(alpha)(x)


def elu(x: TensorLike[T], alpha: float = 1.0) -> T:
    """x where it is positive, and alpha * (e ** x - 1) elsewhere."""
    return activations.ELUOperator(alpha)(x)


def selu(
    x: TensorLike[T], alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> T:
    """gamma times the ELU, with the constants that make a network self-normalising."""
    return activations.SeluOperator(alpha, gamma)(x)


def thresholded_relu(x: TensorLike[T], alpha: float = 1.0) -> T:
    """x where it exceeds alpha, and 0 elsewhere. NaN survives."""
    return activations.ThresholdedReLUOperator(alpha)(x)


def gelu(x: TensorLike[T], approximate: Literal["none", "tanh"] = "none") -> T:
    """x times the normal distribution function of x, exact or by its "tanh" approximation."""
    return activations.GeluOperator(approximate)(x)


def sigmoid(x: TensorLike[T]) -> T:
    """1 / (1 + e ** -x)."""
    return activations.SigmoidOperator()(x)


def softplus(x: TensorLike[T]) -> T:
    """ln(1 + e ** x), accurate in both tails."""
    return activations.SoftplusOperator()(x)


def log_sigmoid(x: TensorLike[T]) -> T:
    """ln(sigmoid(x)), accurate in both tails."""
    return activations.LogSigmoidOperator()(x)


def softsign(x: TensorLike[T]) -> T:
    """x / (1 + |x|)."""
    return activations.SoftsignOperator()(x)


def silu(x: TensorLike[T]) -> T:
    """x * sigmoid(x), also called swish."""
    return activations.SiLUOperator()(x)


def mish(x: TensorLike[T]) -> T:
    """x * tanh(softplus(x))."""
    return activations.MishOperator()(x)


def hard_sigmoid(x: TensorLike[T], alpha: float = 1 / 6, beta: float = 0.5) -> T:
    """alpha * x + beta, limited to [0, 1]."""
    return activations.HardSigmoidOperator(alpha, beta)(x)


def hard_swish(x: TensorLike[T]) -> T:
    """x times its hard sigmoid."""
    return activations.HardSwishOperator()(x)


def prelu(x: TensorLike[T], slope: TensorLike[T]) -> T:
    """x, times the slope where x is negative."""
    return activations.PReluOperator()(x, slope)
