"""Layers, and the operators that draw at random."""

import numpy as np
from scipy import special, stats

from serrano_py import functions as F
from tests.operators.record import B, Case, Drawn, Record

X, IMAGES = (B, 4, 3), (B, 4, 7, 6)
INTEGERS = np.arange(4)
Q, K, V = (B, 4, 3, 8), (B, 2, 6, 8), (B, 2, 6, 7)
#: The second query sees no key.
MASK = np.array([[1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1]], bool)


def along_axis(kind, function, **traits):
    return Record(
        kind,
        lambda x, axis=-1: function(x, axis),
        [Case(X), Case(X, axis=1)],
        {"no axis 3": Case(X, axis=3), "takes floats, not int64": Case(INTEGERS)},
        **traits,
    )


def layer_norm(x, weight=1, bias=0, axis=-1, epsilon=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    deviation = np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - x.mean(axes, keepdims=True)) / deviation * weight + bias


def batch_norm(x, weight, bias, mean, variance, training, epsilon=1e-5):
    x = np.moveaxis(x, 1, -1)
    if training:
        count, axes = np.prod(x.shape[:-1], dtype=float), tuple(range(x.ndim - 1))
        mean = x.sum(axes) / count
        variance = np.square(x - mean).sum(axes) / count
    return np.moveaxis((x - mean) / np.sqrt(variance + epsilon) * weight + bias, -1, 1)


def softmax_cross_entropy(logits, labels):
    return -np.take_along_axis(special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]


def attention(q, k, v, mask=None, is_causal=False, scale=None, softcap=0.0):
    if q.ndim > 3:
        k, v = (x.repeat(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = np.einsum("...if,...jf->...ij", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    if mask is not None:
        weights = weights * (mask if mask.dtype == bool else np.exp(mask))
    weights = np.tril(weights) if is_causal else weights
    return np.nan_to_num(weights / weights.sum(-1, keepdims=True)) @ v


def packed_attention(q, k, v, *mask, q_num_heads=None, kv_num_heads=None, **settings):
    if q_num_heads is None:
        return attention(q, k, v, *mask, **settings)
    pairs = [(q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)]
    heads = [np.stack(np.split(x, count, -1), 1) for x, count in pairs]
    return np.concatenate(attention(*heads, *mask, **settings).swapaxes(0, 1), -1)


def multi_head_attention(*inputs, num_heads, kv_num_heads=None, bias=True, **settings):
    (q, k, v, *mask), given = inputs[: -8 if bias else -4], inputs[-8 if bias else -4 :]
    weights, biases = (given[::2], given[1::2]) if bias else (given, [0] * 4)
    q, k, v = (x @ w + b for x, w, b in zip((q, k, v), weights, biases, strict=False))
    heads = {"q_num_heads": num_heads, "kv_num_heads": kv_num_heads or num_heads}
    return packed_attention(q, k, v, *mask, **heads, **settings) @ weights[3] + biases[3]


def rotary_embedding(x, cos, sin, interleaved=False):
    pairs, y = np.arange(cos.shape[-1]), x.copy()
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    rotated = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    y[..., first], y[..., second] = rotated.real, rotated.imag
    return y


def small(*shapes):
    return [Drawn(shape, -0.5, 0.5) for shape in shapes]


def rms_norm(x, weight=1, axis=-1, epsilon=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon) * weight


def group_norm(x, weight=1, bias=0, num_groups=None, epsilon=1e-5, channels_last=False):
    x = np.moveaxis(x, -1, 1) if channels_last else x
    groups = np.split(x, num_groups or x.shape[1], 1)
    y = np.concatenate([layer_norm(group, axis=1, epsilon=epsilon) for group in groups], 1)
    y = np.moveaxis(y, 1, -1) * weight + bias
    return y if channels_last else np.moveaxis(y, -1, 1)


def random(kind, distribution, **settings):
    return Record(
        kind,
        lambda shape, **_: np.empty(shape, np.float32),
        [Case(shape=(60, 90), seed=1, **settings)],
        {"draws floats": Case(shape=(2,), dtype="int32"), "negative length": Case(shape=(-1,))},
        distribution=distribution,
    )


CHANNELS = [(4,), (4,), (4,), Drawn((4,), 0.5, 2)]

RECORDS = [
    along_axis("Softmax", special.softmax),
    along_axis("LogSoftmax", special.log_softmax),
    along_axis("FastSoftmax", special.softmax, is_approximate=True),
    Record(
        "LayerNorm",
        layer_norm,
        [Case(X, (3,), (3,)), Case(X, axis=1, epsilon=0.1)],
        {"takes floats": Case(INTEGERS), "cannot broadcast": Case(X, (4,))},
    ),
    Record(
        "BatchNorm",
        batch_norm,
        [Case(IMAGES, *CHANNELS, training=False), Case((6, 4), *CHANNELS, training=True)],
        {"(3,)": Case(IMAGES, (3,), *CHANNELS[1:])},
    ),
    Record(
        "FullyConnected",
        lambda x, weight, shift=0, **_: x @ weight + shift,
        [Case(X, (3, 6), (6,), num_units=6), Case((B, 3), (3, 2), num_units=2, bias=False)],
        {"at least 1": Case(X, num_units=0), "(4, 6)": Case(X, (4, 6), (6,), num_units=6)},
        call=lambda *inputs, **_: F.fully_connected(*inputs),
    ),
    Record(
        "Dropout",
        lambda x, **_: (x, np.ones(x.shape, bool)),
        [Case(X, ratio=0.25, training=False)],
        {"below 1": Case(X, ratio=1)},
    ),
    Record(
        "SoftmaxCrossEntropy",
        softmax_cross_entropy,
        [Case((B, 4), np.array([0, 3, 1, 1, 2])), Case((2, 2, 3), np.int32([[0, 1], [2, 0]]))],
        {
            "the label 3 is not from 0 to 2": Case((4, 3), INTEGERS),
            "the label -1 is not from 0 to 2": Case((4, 3), INTEGERS - 1),
            "labels must be integers": Case((4, 3), (4,)),
            "one label for each row": Case((3, 4), INTEGERS),
        },
    ),
    Record(
        "Attention",
        packed_attention,
        [
            Case(Q, K, V, MASK),
            Case((3, 8), (B, 8), (B, 2), is_causal=True, scale=0.2),
            Case((B, 3, 8), (B, 6, 4), (B, 6, 6), (4, 1, 6), q_num_heads=4, kv_num_heads=2),
            Case((2, B, 4), (2, 6, 4), (2, 6, 3), (B, 6), softcap=1.5, is_causal=True),
        ],
        {
            "differ in their features": Case(Q, V, V),
            "not a multiple": Case((B, 3, 3, 8), K, V),
            "k and v differ": Case(Q, K, Q),
            "a mask is bool": Case(Q, K, V, MASK.astype(int)),
            "cannot mask": Case((3, 8), (6, 8), (6, 8), (2, 3, 6)),
            "together": Case(Q, K, V, q_num_heads=2),
            "2 heads * features": Case(X, X, X, q_num_heads=2, kv_num_heads=2),
        },
    ),
    Record(
        "MultiHeadAttention",
        multi_head_attention,
        [
            Case(*[(B, 3, 4)] * 3, *small(*[(4, 4), (4,)] * 4), num_heads=2, is_causal=True),
            Case(
                *[(B, 3, 8), (B, 6, 3), (B, 6, 2), MASK],
                *small((8, 8), (3, 4), (2, 4), (8, 8)),
                num_heads=4,
                kv_num_heads=2,
                bias=False,
            ),
        ],
        {
            "3 features do not divide into 2 heads": Case(X, X, X, num_heads=2),
            "3 heads do not divide": Case(num_heads=3, kv_num_heads=2),
            "not 1 inputs": Case(X, num_heads=1),
            "q must have the shape": Case((4, 3), X, X, num_heads=1),
            "give them as inputs": Case(X, X, X, num_heads=1),
            "key.weight must have": Case(X, X, X, (3, 3), *[(4, 3)] * 3, num_heads=1, bias=False),
        },
        call=lambda *inputs, bias=True, **settings: F.multi_head_attention(
            *inputs[: -8 if bias else -4],
            weights=inputs[-8 if bias else -4 :],
            bias=bias,
            **settings,
        ),
    ),
    Record(
        "Embedding",
        lambda indices, weight, **_: weight[indices],
        [Case(np.array([[0, 3], [3, -1], [1, 3]]), (4, 6), num_embeddings=4, embedding_dim=6)],
        {
            "must have the shape (4, 6)": Case(INTEGERS, (6, 4), num_embeddings=4, embedding_dim=6),
            "must be integers": Case((2,), (4, 6), num_embeddings=4, embedding_dim=6),
            "out of range": Case(INTEGERS, (3, 6), num_embeddings=3, embedding_dim=6),
            "takes floats": Case(num_embeddings=3, embedding_dim=6, dtype="int32"),
        },
        call=lambda *inputs, **_: F.embedding(*inputs),
    ),
    Record(
        "RotaryEmbedding",
        rotary_embedding,
        [Case(Q, (3, 4), (3, 4)), Case(Q, (B, 1, 3, 2), (B, 1, 3, 2), interleaved=True)],
        {"each takes two features": Case(Q, (3, 8), (3, 8)), "the sines": Case(Q, (3, 4), (4,))},
    ),
    Record(
        "RMSNorm",
        rms_norm,
        [Case(X, (3,)), Case(X, axis=1, epsilon=0.1)],
        {"takes floats": Case(INTEGERS), "takes 1 to 2 inputs": Case(X, (3,), (3,))},
    ),
    Record(
        "InstanceNorm",
        group_norm,
        [Case(IMAGES, (4,), (4,)), Case(X, (3,), epsilon=0.1, channels_last=True)],
        {"a further axis": Case((B, 4)), "the weight must have the shape (4)": Case(X, (3,))},
    ),
    Record(
        "GroupNorm",
        group_norm,
        [
            Case(IMAGES, (4,), (4,), num_groups=2),
            Case(IMAGES, (6,), num_groups=3, channels_last=True),
            Case((B, 8), num_groups=2, epsilon=0.1),
        ],
        {"do not divide into 3": Case(X, num_groups=3), "at least 1": Case(X, num_groups=0)},
    ),
    Record(
        "Einsum",
        lambda *operands, equation: np.einsum(equation, *operands),
        [
            Case(X, (B, 3, 2), equation="bij,bjk->bik"),
            Case(X, (3, 4), (4,), equation="...ij, jk, k"),
            Case((3, B, 3), equation="ibi->b"),
        ],
        {
            "the axes 'j' of (2, 3) and (2, 3) differ": Case((2, 3), (2, 3), equation="ij,jk"),
            "not an equation": Case(X, equation="i-j"),
            "takes 2 inputs": Case(X, equation="i,j"),
        },
        integers=True,
        call=lambda *operands, equation: F.einsum(equation, *operands),
    ),
    random("RandomUniform", stats.uniform(-1, 4), low=-1.0, high=3.0),
    random("RandomNormal", stats.norm(1, 2), mean=1.0, scale=2.0),
    random("TruncatedNormal", stats.truncnorm(-2, 2, 1, 3), mean=1.0, stddev=3.0),
    Record(
        "RandomIntegers",
        lambda shape, **_: np.empty(shape, np.int64),
        [Case(shape=(60, 90), low=-500, high=700, seed=1)],
        {"must be below": Case(shape=(2,), low=1, high=1)},
        distribution=stats.randint(-500, 700),
    ),
    random("GlorotUniform", stats.uniform(-0.2, 0.4)),  # 0.2 is sqrt(6 / (60 + 90))
]
