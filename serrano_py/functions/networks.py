"""The building blocks of networks."""

from typing import Any

from serrano_py.operators import linear, normalization
from serrano_py.operators.attention import AttentionOperator


def matmul(a: Any, b: Any) -> Any:
    """a @ b, as in NumPy."""
    return linear.MatMulOperator()(a, b)


def softmax(x: Any, axis: int = -1) -> Any:
    """e ** x, scaled to sum to 1 along `axis`."""
    return normalization.SoftmaxOperator(axis)(x)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of the softmax along `axis`, without its underflow."""
    return normalization.LogSoftmaxOperator(axis)(x)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    """x with mean 0 and variance 1 over the axes from `axis` on, times a weight, plus a bias."""
    op = normalization.LayerNormOperator(axis, epsilon)
    if weight is None:
        return op(x) if bias is None else op(x) + bias
    return op(x, weight) if bias is None else op(x, weight, bias)


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
) -> Any:
    """softmax(scale * q @ k.mT + mask) @ v. A bool mask keeps the keys where it is true."""
    op = AttentionOperator(is_causal, scale, softcap, q_num_heads, kv_num_heads)
    return op(q, k, v) if mask is None else op(q, k, v, mask)
