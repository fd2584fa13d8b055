"""Models of one node, in the opsets and with the settings that ONNX's own cases leave out."""

from typing import NamedTuple

import numpy as np
from onnx import helper

from tests.compiler.checking import normal
from tests.onnx_io.small_models import onnx_model


class Fixed(NamedTuple):
    """An input that is an initializer, and not fed."""

    array: np.ndarray


class Case:
    """One node. Each axis of each input that is fed is left open, and None omits an input."""

    def __init__(self, op_type, opset, *inputs, outputs=1, **attributes):
        self.op_type, self.opset, self.attributes = op_type, opset, attributes
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        given = {name: x for name, x in zip(names, inputs, strict=True) if name}
        self.feeds = {n: np.asarray(x) for n, x in given.items() if not isinstance(x, Fixed)}
        weights = {n: x.array for n, x in given.items() if isinstance(x, Fixed)}
        node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], **attributes)
        self.model = onnx_model([node], self.feeds, weights, opset)

    def __str__(self):
        return f"{self.op_type}-{self.opset}"


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, "float32")


def fixed(value, dtype="int64"):
    return Fixed(np.array(value, dtype))


def weight(*shape):
    return Fixed(normal(*shape, seed=1) / 2)


def einsum(equation, *shapes):
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return Case("Einsum", 12, *inputs, equation=equation)


def recurrent(op_type, opset, *more, direction="forward", **attributes):
    """Five steps of a batch of three, with four features and two hidden units."""
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type], 1 + (direction == "bidirectional")
    weights = weight(count, gates * 2, 4), weight(count, gates * 2, 2), weight(count, gates * 4)
    attributes |= {"outputs": 2 + (op_type == "LSTM"), "direction": direction, "hidden_size": 2}
    return Case(op_type, opset, normal(5, 3, 4), *weights, *more, **attributes)


X, IMAGES, GRID = normal(2, 3, 4), normal(2, 4, 6, 8), normal(2, 3, 5, 2) * 1.5
SPECIAL = floats(-np.inf, -3, -0.0, 0.5, 7, np.inf, np.nan)
LENGTHS, STATE = ints(5, 2, 0, dtype="int32"), normal(2, 3, 2)
REGIONS = floats([0.3, 0.2, 7, 5], [-3, -2, 4.5, 9], [2, 2, 2.2, 2.1])
BOXES, SCORES = abs(normal(2, 40, 4)), normal(2, 3, 40)
Q, KV, PAST = normal(2, 4, 3, 8), normal(2, 2, 3, 8), normal(2, 2, 2, 8)
WIDE_REDUCTIONS = ["ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceSumSquare"]

#: These have a gradient for each floating input that is fed, and run on kernels throughout.
COMPOSED = [
    Case("Clip", 7, X, min=-0.5),
    Case("Clip", 11, X, None, fixed(0.3, "float32")),
    Case("Clip", 13, X, np.float32(-0.4), np.float32(0.6)),
    Case("Clip", 13, X, np.float32(0.6), np.float32(-0.4)),
    Case("PRelu", 7, X, normal(3, 1)),
    Case("HardSigmoid", 7, X * 3, alpha=0.3, beta=0.4),
    Case("HardSwish", 14, X * 3),
    Case("Mish", 18, X * 3),
    Case("Celu", 12, X, alpha=2.0),
    Case("Shrink", 9, X, bias=0.2),
    Case("Mean", 8, X, normal(4), normal(3, 1)),
    *(Case(name, 7, X, axes=[0, 2], keepdims=0) for name in WIDE_REDUCTIONS),
    *(Case(name, 18, X, fixed([-1])) for name in WIDE_REDUCTIONS),
    Case("ReduceLogSum", 11, abs(X)),
    Case("Trilu", 14, X, np.int64(-1), upper=0),
    Case("InstanceNormalization", 7, IMAGES, normal(4), normal(4, seed=1), epsilon=0.1),
    Case("GroupNormalization", 21, IMAGES, normal(4), normal(4, seed=1), num_groups=2),
    Case("RMSNormalization", 23, X, normal(4)),
    Case("SimplifiedLayerNormalization", 14, X, normal(4), epsilon=0.1),
    Case("LayerNormalization", 12, X, normal(3, 4), normal(3, 4, seed=1), axis=1),
    Case("ThresholdedRelu", 9, X, alpha=0.5),
    Case("MeanVarianceNormalization", 9, IMAGES),
    Case("LpNormalization", 7, X, p=1, axis=1),
    Case("LpNormalization", 7, X),
    Case("LRN", 7, IMAGES, size=3, alpha=0.5),
    Case("DepthToSpace", 7, IMAGES, blocksize=2),
    Case("DepthToSpace", 11, normal(1, 8, 2, 3), blocksize=2, mode="CRD"),
    Case("SpaceToDepth", 7, IMAGES, blocksize=2),
    Case("AffineGrid", 20, normal(2, 2, 3), fixed([2, 1, 3, 4])),
    Case("AffineGrid", 20, normal(2, 3, 4), fixed([2, 1, 2, 3, 4]), align_corners=1),
    Case("Col2Im", 18, normal(2, 8, 12), fixed([5, 5]), fixed([2, 2]), dilations=[2, 1]),
    *(
        Case("GridSample", 16, IMAGES, GRID, mode=mode, padding_mode=padding, align_corners=aligned)
        for mode, padding, aligned in [
            ("bilinear", "zeros", 0),
            ("bilinear", "reflection", 1),
            ("bilinear", "border", 1),
            ("nearest", "reflection", 0),
            ("bicubic", "zeros", 1),
        ]
    ),
    Case(
        "DeformConv", 19, IMAGES, weight(6, 2, 2, 3), normal(2, 24, 3, 6), normal(6),
        normal(2, 12, 3, 6), group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0],
    ),
    einsum("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
    einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    einsum("abc,cbd->d", (2, 3, 4), (4, 3, 5)),
    einsum("iji,k->kj", (3, 2, 3), (4,)),
    einsum("ij,jk->ik", (2, 1), (3, 4)),
    einsum("ba", (2, 3)),
    einsum("i,i", (3,), (3,)),
    Case("Attention", 23, Q, KV, KV[::-1], is_causal=1, softcap=2.0),
    Case("Attention", 23, Q, KV, KV[::-1], softcap=-0.5),
    Case("Attention", 23, Q, KV, KV[::-1], normal(3, 5), PAST, PAST[::-1], outputs=3, scale=0.2),
    Case("RotaryEmbedding", 23, Q, weight(9, 4), weight(9, 4), ints([0, 1, 2], [8, 3, 3])),
    Case(
        "RotaryEmbedding", 23, normal(2, 3, 16), normal(2, 3, 2), normal(2, 3, 2, seed=1),
        num_heads=2, interleaved=1, rotary_embedding_dim=4,
    ),
]  # fmt: skip

#: These have such gradients too.
DIFFERENTIABLE = [
    Case("TopK", 7, X, outputs=2, k=2, axis=1),
    Case("TopK", 10, X, ints(3), outputs=2),
    Case("CumSum", 11, X, np.int32(-2), exclusive=1, reverse=1),
    Case("Scatter", 9, X, ints([[2, 0]], [[1, 1]]), normal(2, 1, 2), axis=1),
    Case("ScatterElements", 16, X, ints([[-1, 3, 0]]), normal(1, 1, 3), axis=2, reduction="add"),
    Case("ScatterND", 11, X, ints([1, -1], [0, 0]), normal(2, 4)),
    Case("MaxUnpool", 11, normal(1, 1, 3), ints([[1, 4, 1]]), kernel_shape=[2], strides=[2]),
    Case("Compress", 9, X, np.array([False, True]), axis=1),
    Case("ReverseSequence", 10, X, ints(3, 1), batch_axis=0, time_axis=1),
]

OTHERS = [
    Case("Clip", 12, ints(-128, 0, 127, dtype="int8"), fixed(-3, "int8")),
    Case("Clip", 13, SPECIAL, fixed(0, "float32"), fixed(6, "float32")),
    Case("IsNaN", 9, SPECIAL),
    Case("IsInf", 10, SPECIAL, detect_negative=0),
    Case("BitShift", 11, ints(1, 255, 7, dtype="uint8"), ints(3, dtype="uint8"), direction="LEFT"),
    Case("ArgMax", 7, X, axis=1, keepdims=0),
    Case("ArgMin", 12, X.round(), axis=-1, select_last_index=1),
    Case("Hardmax", 11, X),
    Case("OneHot", 11, floats(-1, 2.7, 9), np.float32(4), floats(-1, 5), axis=0),
    Case("EyeLike", 9, normal(3, 4), k=1, dtype=7),
    Case("ReduceL2", 13, ints([3, 4], [1, 1], dtype="int32"), axes=[1]),
    Case("ReduceLogSumExp", 13, floats([1000, 1000], [-1000, -1001]), axes=[1]),
    Case("ReduceSumSquare", 18, X, fixed([]), noop_with_empty_axes=1),
    Case("ScatterND", 18, X, ints([1], [1]), normal(2, 3, 4, seed=1), reduction="max"),
    Case("Det", 11, normal(2, 3, 3)),
    Case("Unique", 11, X.round(), outputs=4, sorted=0),
    Case("Unique", 11, ints([2, 1, 2], [0, 5, 0]), outputs=4, axis=-1),
    Case("DFT", 17, normal(2, 6, 3, 1), np.int64(8), onesided=1),
    Case("DFT", 20, normal(2, 6, 5, 2), inverse=1),
    Case("STFT", 17, normal(2, 30, 1), np.int64(4), normal(8)),
    Case("STFT", 17, normal(2, 30, 1), fixed(3), None, fixed(8), onesided=0),
    Case("MelWeightMatrix", 17, *ints(10, 256, 16000), *floats(20, 7600)),
    Case("RoiAlign", 10, IMAGES, REGIONS, ints(1, 0, 1), output_height=2, output_width=3),
    Case("RoiAlign", 16, IMAGES, REGIONS, ints(1, 0, 1), sampling_ratio=2, spatial_scale=0.7),
    Case("RoiAlign", 16, IMAGES, REGIONS[:0], ints(), output_height=2),
    Case("MaxRoiPool", 7, IMAGES, np.insert(REGIONS, 0, [1, 0, 1], 1), pooled_shape=[2, 3]),
    Case("NonMaxSuppression", 10, BOXES, SCORES, ints(7), floats(0.1), floats(0.2)),
    Case("NonMaxSuppression", 11, BOXES, SCORES, ints(2**62), center_point_box=1),
    Case("STFT", 17, normal(2, 30), fixed(5), weight(10)),
    Case(
        "TfIdfVectorizer", 9, ints([1, 2, 1, 3, 2], [3, 3, 1, 2, 2]), mode="TFIDF",
        min_gram_length=1, max_gram_length=2, max_skip_count=1, pool_int64s=[1, 3, 1, 2, 2, 3],
        ngram_counts=[0, 2], ngram_indexes=[0, 1, 2, 3], weights=[0.5, 2.0, 3.0, 4.0],
    ),
    recurrent("RNN", 7, LENGTHS, direction="reverse", activations=["Relu"]),
    recurrent("RNN", 14, None, STATE, direction="bidirectional", clip=0.5),
    recurrent("GRU", 7, LENGTHS, STATE, direction="bidirectional", linear_before_reset=1),
    recurrent(
        "GRU", 14, activations=["HardSigmoid", "ScaledTanh"],
        activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.7],
    ),
    recurrent("LSTM", 7, LENGTHS, STATE, -STATE, weight(2, 6), direction="bidirectional"),
    recurrent("LSTM", 14, input_forget=1, clip=0.4),
]  # fmt: skip

CASES = [*COMPOSED, *DIFFERENTIABLE, *OTHERS]
