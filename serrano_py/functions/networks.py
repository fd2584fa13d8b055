"""The building blocks of networks."""

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import linear, normalization
from serrano_py.operators.attention import AttentionOperator
from serrano_py.operators.einsum import EinsumOperator
from serrano_py.operators.linalg.systems import SolveTriangularOperator
from serrano_py.operators.transformers import RotaryEmbeddingOperator


def matmul(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a @ b, as in NumPy."""
    return linear.MatMulOperator()(a, b)


def solve_triangular(
    a: TensorLike[T], b: TensorLike[T], lower: bool = False, unit_diagonal: bool = False
) -> T:
    """x with a @ x = b, where a is upper triangular, or `lower`."""
    return SolveTriangularOperator(lower, unit_diagonal)(a, b)


def einsum(equation: str, *operands: TensorLike[T]) -> T:
    """The product of the operands, summed over the labels that the equation's result lacks."""
    return EinsumOperator(equation)(*operands)


def softmax(x: TensorLike[T], axis: int = -1) -> T:
    """e ** x, scaled to sum to 1 along `axis`."""
    return normalization.SoftmaxOperator(axis)(x)


def log_softmax(x: TensorLike[T], axis: int = -1) -> T:
    """The logarithm of the softmax along `axis`, without its underflow."""
    return normalization.LogSoftmaxOperator(axis)(x)


def attention(
    q: TensorLike[T],
    k: TensorLike[T],
    v: TensorLike[T],
    mask: TensorLike[T] | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
) -> T:
    """softmax(scale * q @ k.mT + mask) @ v. A bool mask keeps the keys where it is true."""
    op = AttentionOperator(is_causal, scale, softcap, q_num_heads, kv_num_heads)
    return op(q, k, v) if mask is None else op(q, k, v, mask)


def rotary_embedding(
    x: TensorLike[T], cos: TensorLike[T], sin: TensorLike[T], interleaved: bool = False
) -> T:
    """x with pairs of its features rotated by the angles of these cosines and sines."""
    return RotaryEmbeddingOperator(interleaved)(x, cos, sin)
