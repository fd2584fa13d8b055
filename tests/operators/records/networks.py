"""Layers, and the operators that draw at random."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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


def windows(x, size, stride, dilation=1):
    """(..., rows, columns, *size) from (..., height, width)."""
    spans = [(n - 1) * dilation + 1 for n in size]
    return sliding_window_view(x, spans, (-2, -1))[..., ::stride, ::stride, ::dilation, ::dilation]


def conv2d(x, w, bias=0, *, num_filters, kernel_size, stride=1, padding=0, dilation=1, groups=1):
    margin = [(n - 1) // 2 for n in kernel_size] if padding == "same" else (padding, padding)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(n, n) for n in margin])
    patches = np.split(windows(padded, kernel_size, stride, dilation), groups, -5)
    parts = map(np.einsum, ["...chwij,fcij->...fhw"] * groups, patches, np.split(w, groups))
    return np.concatenate(list(parts), -3) + np.reshape(bias, (-1, 1, 1))


def pool(kind, reduce):
    def definition(x, kernel_size, stride=None, channels_last=False):
        x = np.moveaxis(x, -1, -3) if channels_last else x
        y = reduce(windows(x, kernel_size, stride or kernel_size[0]), (-2, -1))
        return np.moveaxis(y, -3, -1) if channels_last else y

    cases = [
        Case(IMAGES, kernel_size=(2, 2)),
        Case((7, 6, 3), kernel_size=(3, 2), stride=1, channels_last=True),
    ]
    return Record(kind, definition, cases, {"padding": Case(IMAGES, kernel_size=2, padding="full")})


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
        "Conv2D",
        conv2d,
        [
            Case(IMAGES, (6, 2, 3, 2), (6,), num_filters=6, kernel_size=(3, 2), stride=2, groups=2),
            Case((2, 6, 6), (3, 2, 3, 3), num_filters=3, kernel_size=(3, 3), padding="same"),
            Case((2, 6, 6), (3, 2, 2, 2), num_filters=3, kernel_size=(2, 2), dilation=2, padding=1),
        ],
        {"must be (6, 4, 3, 3)": Case(IMAGES, (6, 3, 3, 3), num_filters=6, kernel_size=3)},
        call=lambda *inputs, num_filters, kernel_size, **settings: F.conv2d(*inputs, **settings),
    ),
    pool("MaxPool2D", np.max),
    pool("AvgPool2D", np.mean),
    pool("SumPool2D", np.sum),
    random("RandomUniform", stats.uniform(-1, 4), low=-1.0, high=3.0),
    random("RandomNormal", stats.norm(1, 2), mean=1.0, scale=2.0),
    random("TruncatedNormal", stats.truncnorm(-2, 2, 1, 3), mean=1.0, stddev=3.0),
    random("GlorotUniform", stats.uniform(-0.2, 0.4)),  # 0.2 is sqrt(6 / (60 + 90))
]
