"""Activation functions."""

from typing import Any, Literal

from serrano_py.operators import activations


def relu(x: Any) -> Any:
    """max(x, 0). NaN survives, and the gradient at 0 is 0."""
    return activations.ReLUOperator()(x)


def leaky_relu(x: Any, alpha: float = 0.01) -> Any:
    """x where it is positive, and alpha * x elsewhere."""
    return activations.LeakyReLUOperator(alpha)(x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    """x where it is positive, and alpha * (e ** x - 1) elsewhere."""
    return activations.ELUOperator(alpha)(x)


def selu(x: Any, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    """gamma times the ELU, with the constants that make a network self-normalising."""
    return activations.SeluOperator(alpha, gamma)(x)


def thresholded_relu(x: Any, alpha: float = 1.0) -> Any:
    """x where it exceeds alpha, and 0 elsewhere. NaN survives."""
    return activations.ThresholdedReLUOperator(alpha)(x)


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Any:
    """x times the normal distribution function of x, exact or by its "tanh" approximation."""
    return activations.GeluOperator(approximate)(x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + e ** -x)."""
    return activations.SigmoidOperator()(x)


def softplus(x: Any) -> Any:
    """ln(1 + e ** x), accurate in both tails."""
    return activations.SoftplusOperator()(x)


def log_sigmoid(x: Any) -> Any:
    """ln(sigmoid(x)), accurate in both tails."""
    return activations.LogSigmoidOperator()(x)


def softsign(x: Any) -> Any:
    """x / (1 + |x|)."""
    return activations.SoftsignOperator()(x)
