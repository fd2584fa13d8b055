"""Layers. On a symbol, without their weights, they make parameters in its graph."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from serrano_py.core.annotations import T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.operators import layers, normalization, transformers
from serrano_py.operators.arithmetic import AddOperator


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


def layer_norm(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    bias: TensorLike[T] | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    *,
    affine: bool = False,
    operator_label: str | None = None,
) -> T:
    """x with mean 0 and variance 1 over the axes from `axis` on, times a weight, plus a bias."""
    op = normalization.LayerNormOperator(axis, epsilon, affine, operator_label=operator_label)
    if weight is None and bias is not None and not affine:
        return AddOperator()(cast(TensorLike[T], op(x)), bias)
    return op(x, *_leading(weight, bias))


def rms_norm(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    *,
    affine: bool = False,
    operator_label: str | None = None,
) -> T:
    """x over its root mean square on the axes from `axis` on, times a weight."""
    op = normalization.RMSNormOperator(axis, epsilon, affine, operator_label=operator_label)
    return op(x, *_leading(weight))


def instance_norm(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    bias: TensorLike[T] | None = None,
    *,
    epsilon: float = 1e-5,
    affine: bool = False,
    channels_last: bool = False,
    operator_label: str | None = None,
) -> T:
    """Each channel with mean 0 and variance 1 in each example, times a weight, plus a bias."""
    op = normalization.InstanceNormOperator(
        epsilon, affine, channels_last, operator_label=operator_label
    )
    return op(x, *_leading(weight, bias))


def group_norm(
    x: TensorLike[T],
    weight: TensorLike[T] | None = None,
    bias: TensorLike[T] | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    affine: bool = False,
    channels_last: bool = False,
    operator_label: str | None = None,
) -> T:
    """Like `instance_norm`, but over each of `num_groups` runs of neighbouring channels."""
    op = normalization.GroupNormOperator(
        num_groups, epsilon, affine, channels_last, operator_label=operator_label
    )
    return op(x, *_leading(weight, bias))


def embedding(
    indices: TensorLike[T],
    weight: TensorLike[T] | None = None,
    *,
    num_embeddings: int | None = None,
    embedding_dim: int | None = None,
    dtype: DTypeLike = "float32",
    operator_label: str | None = None,
) -> T:
    """The weight's row at each index. Give either the weight, or the lengths of one to make."""
    shape = (None, None) if weight is None else shape_of(weight)
    if len(shape) != 2:
        raise InputError(f"Embedding: the weight must be (rows, features), not {shape}.")
    rows = shape[0] if num_embeddings is None else num_embeddings
    width = shape[1] if embedding_dim is None else embedding_dim
    if rows is None or width is None:
        raise InputError("Embedding: give a weight, or num_embeddings and embedding_dim.")
    op = transformers.EmbeddingOperator(rows, width, dtype, operator_label=operator_label)
    return op(indices, *_leading(weight))


def multi_head_attention(
    q: TensorLike[T],
    k: TensorLike[T],
    v: TensorLike[T],
    mask: TensorLike[T] | None = None,
    weights: Sequence[TensorLike[T]] = (),
    *,
    num_heads: int,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    bias: bool = True,
    operator_label: str | None = None,
) -> T:
    """Attention between projections of q, k and v, projected again.

    `weights` are a weight and a bias for the query, the key, the value and the output, in turn.
    """
    if len(weights) not in (0, count := 8 if bias else 4):
        raise InputError(f"MultiHeadAttention: takes {count} weights, not {len(weights)}.")
    op = transformers.MultiHeadAttentionOperator(
        num_heads, is_causal, kv_num_heads, bias, operator_label=operator_label
    )
    return op(q, k, v, *_leading(mask), *weights)


def shape_of(weight: Any) -> tuple[Any, ...]:
    return tuple(weight.shape if hasattr(weight, "shape") else np.shape(weight))


def _leading(*optional: Any) -> list[Any]:
    given = [value for value in optional if value is not None]
    if any(value is None for value in optional[: len(given)]):
        raise InputError("A layer's inputs come in order: one cannot be left out before another.")
    return given
