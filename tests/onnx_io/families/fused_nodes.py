"""Models of one of ONNX Runtime's fused float operators, with each input and attribute it runs."""

import itertools

import numpy as np
from onnx import TensorProto, helper

from tests.onnx_io.families.nodes import Fixed
from tests.onnx_io.small_models import onnx_model

_seeds = itertools.count()


def real(*shape, seed=None):
    return np.random.default_rng(next(_seeds) if seed is None else seed).standard_normal(
        shape, np.float32
    )


def weight(*shape):
    return Fixed(real(*shape) / 2)


def ints(*values):
    return np.array(values, "int32")


class LengthOf(int):
    """An input that the model takes from the shape of a feed, as from an attention mask's."""


class Fused:
    """One node, whose inputs are positional. An output is a letter, or "-" if it is absent."""

    def __init__(self, op_type, *inputs, outputs="y", domain="com.microsoft", **attributes):
        self.op_type, self.feeds, weights, nodes = op_type, {}, {}, []
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if isinstance(x, LengthOf):
                self.feeds["mask"] = np.ones(x, "int64")
                nodes.append(helper.make_node("Shape", ["mask"], ["shape"]))
                nodes.append(helper.make_node("Cast", ["shape"], [name], to=TensorProto.INT32))
            elif isinstance(x, Fixed):
                weights[name] = x.array
            elif x is not None:
                self.feeds[name] = np.asarray(x)
        results = [letter.strip("-") for letter in outputs]
        nodes.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
        self.model = onnx_model(nodes, self.feeds, weights, 17)
        self.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        del self.model.graph.output[:]
        self.model.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            if name == "q"  # ONNX Runtime cannot infer the type of the scores
            else helper.make_empty_tensor_value_info(name)
            for name in filter(None, results)
        )

    @property
    def feeds_a_size(self):
        name = {"GroupQueryAttention": "x6", "MultiHeadAttention": "x8"}.get(self.op_type)
        return name in self.feeds

    def __str__(self):
        return self.op_type


def attention(mask=None, past=None, bias=None, **attributes):
    """A batch of two, of three tokens, in two heads of four features."""
    width = sum(attributes.get("qkv_hidden_sizes", [24]))
    attributes.setdefault("outputs", "y" if past is None else "yp")
    given = real(2, 3, 6), weight(6, width), weight(width), mask, past, bias
    return Fused("Attention", *given, num_heads=2, **attributes)


def multi_head(*more, keys=5, **attributes):
    given = real(2, 3, 8), real(2, keys, 8), real(2, keys, 8)
    return Fused("MultiHeadAttention", *given, *more, num_heads=2, **attributes)


def grouped(lengths, new, held, *, total=None, packed=False, rotary_dim=0, **more):
    """Rows of these `lengths` after `new` tokens, from a cache of `held`: 4 heads of 16 share 2."""
    batch, total = len(lengths), LengthOf(max(lengths)) if total is None else total
    given = [real(batch, new, 64), real(batch, new, 32), real(batch, new, 32)]
    given = [np.concatenate(given, -1), None, None] if packed else given
    given += [_past(batch, held, more.get("kv_cache_bit_width")) for _ in "kv"]
    given += [ints(*lengths) - 1, total]
    given += [weight(12, rotary_dim // 2) if rotary_dim else None for _ in "cs"]
    given += [more.pop(name, None) for name in _LAST_GROUPED_INPUTS]
    more = {
        "outputs": "ykv",
        "do_rotary": int(rotary_dim > 0),
        "num_heads": 4,
        "kv_num_heads": 2,
    } | more
    return Fused("GroupQueryAttention", *given, **more)


_LAST_GROUPED_INPUTS = [
    "position_ids",
    "bias",
    "sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "counts",
]


def _past(batch, held, bits):
    if held is None or not bits:
        return None if held is None else real(batch, 2, held, 16)
    return (
        (real(batch, 2, held, 2 * bits) * 40).astype(int).astype("int8" if bits == 8 else "uint8")
    )


def quantized(*sizes, bits, kind, **more):
    shape = [1] if kind == "PER_TENSOR" else [1, 2, 1, 16]
    scales = {f"{x}_scale": Fixed((1 + abs(real(*shape))) / 2**bits * 2) for x in "kv"}
    kinds = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return grouped(*sizes, **scales, **kinds, **more)


def embedding(segments=True, mask=None, position_ids=None, **attributes):
    kinds, table = (ints([0, 1, 1], [1, 0, 0]), weight(2, 8)) if segments else (None, None)
    given = ints([4, 0, 2], [1, 1, 3]), kinds, weight(5, 8), weight(6, 8), table
    return Fused(
        "EmbedLayerNormalization", *given, weight(8), weight(8), mask, position_ids, **attributes
    )


def rotary(x, position_ids, half, **attributes):
    tables = weight(9, half), weight(9, half)
    return Fused("RotaryEmbedding", x, np.array(position_ids), *tables, **attributes)


def gemm(activation, *numbers):
    given = dict(zip(["activation_alpha", "activation_beta"], numbers, strict=False))
    if activation == "Selu":
        given["activation_gamma"] = given.pop("activation_beta")
    inputs = real(3, 4), weight(5, 4), real(5)
    return Fused(
        "FusedGemm", *inputs, transB=1, alpha=0.7, beta=2.0, activation=activation, **given
    )


def conv(activation, *numbers, more=(), **attributes):
    attributes |= {"activation_params": numbers} if numbers else {}
    inputs = real(2, 4, 5, 5), weight(6, 4 // attributes.get("group", 1), 3, 3), *more
    return Fused("FusedConv", *inputs, activation=activation, **attributes)


X, LOWEST = real(2, 3, 8), float(np.finfo("float32").min)
PADDED, LEFT_PADDED = ints([1, 1, 1], [1, 1, 0]), ints([0, 0, 1, 1, 1], [0, 0, 0, 1, 1])
ROOMY = real(2, 2, 2, 8, 4)
SKIP, RMS_SKIP = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"

CASES = [
    Fused("Gelu", X),
    Fused("BiasGelu", X, real(8)),
    Fused("FastGelu", X),
    Fused("FastGelu", X, real(8)),
    Fused("QuickGelu", X),
    Fused("QuickGelu", X, alpha=-0.6),
    Fused("FusedMatMul", X, real(5, 8), transB=1, alpha=0.3),
    Fused("FusedMatMul", real(8), real(5, 8), transA=1, transB=1),
    Fused("FusedMatMul", real(3, 2, 5, 4), real(4, 2, 5, 6), transBatchA=1, transBatchB=1),
    Fused("FusedMatMul", real(4, 2, 3), real(2, 4, 6), transBatchA=1, transA=1),
    *(gemm(name) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
    *(gemm(name, 0.4) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
    *(gemm(name, 0.4, 0.7) for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh", "Selu")),
    conv("Relu", more=[real(6), real(2, 6, 5, 5)], pads=[1, 1, 1, 1]),
    conv("Tanh", more=[None, real(2, 6, 3, 3)], group=2),
    conv("Clip", -0.5, 1.0, strides=[2, 1], auto_pad="SAME_UPPER"),
    conv("LeakyRelu", 0.2, dilations=[2, 1], kernel_shape=[3, 3]),
    conv("HardSigmoid", 0.2, 0.4),
    Fused("SimplifiedLayerNormalization", X, real(8), domain="", outputs="yi", epsilon=0.1),
    Fused(SKIP, X, real(2, 3, 8), real(8)),
    Fused(SKIP, X, real(3, 8), real(8), None, real(8), outputs="y--s", epsilon=0.1),
    Fused(SKIP, X, real(1, 3, 8), real(8), real(8), real(8), outputs="ymis"),
    Fused(RMS_SKIP, X, real(2, 3, 8), real(8), outputs="ymis", epsilon=0.1),
    Fused(RMS_SKIP, real(3, 8), real(3, 8), real(8), real(8), outputs="y--s"),
    embedding(outputs="ym"),
    embedding(False, PADDED, outputs="yms", epsilon=0.1, mask_index_type=1),
    embedding(True, ints([0, 1, 1], [1, 0, 2]), ints([5, 0, 2]), outputs="ym"),
    embedding(position_ids=ints([5, 0, 2], [1, 1, 4]), outputs="y-s"),
    attention(scale=0.9),
    attention(ints(3, 1)),
    attention(ints(0, 2), mask_filter_value=LOWEST),
    attention(ints(3, 2, 1, 0)),
    attention(ints(9, 2, -1, 1)),
    attention(PADDED, mask_filter_value=-1.5),
    attention(ints(*np.tril(np.ones((2, 3, 3)))), qkv_hidden_sizes=[8, 8, 12]),
    attention(unidirectional=1, outputs="yp"),
    attention(LEFT_PADDED, real(2, 2, 2, 2, 4), unidirectional=1, mask_filter_value=-3.0),
    attention(LEFT_PADDED, real(2, 2, 2, 2, 4), unidirectional=1, mask_filter_value=LOWEST),
    attention(None, real(2, 2, 2, 0, 4), unidirectional=1),
    attention(PADDED, None, real(1, 2, 3, 3), unidirectional=1),
    attention(ints([0], [1]), mask_filter_value=LOWEST),
    attention(None, None, real(2, 1, 3, 3)),
    multi_head(),
    multi_head(real(24), ints(5, 2), scale=0.2),
    multi_head(None, ints(4, 2, 0, 3, 6, 0, 5, 10)),
    multi_head(None, LEFT_PADDED, real(2, 2, 3, 5), mask_filter_value=-2.0),
    multi_head(None, ints(*np.tril(np.ones((2, 3, 5)))), outputs="ykv"),
    multi_head(unidirectional=1),
    multi_head(
        real(24), LEFT_PADDED, None, real(2, 2, 2, 4), real(2, 2, 2, 4),
        keys=3, unidirectional=1, outputs="ykvq", mask_filter_value=-4.0,
    ),
    multi_head(None, None, None, *ROOMY, ints(2), keys=3, unidirectional=1, outputs="ykv"),
    multi_head(None, LEFT_PADDED, None, *ROOMY, Fixed(ints(2)), keys=3, outputs="ykv"),
    Fused(
        "MultiHeadAttention", *real(3, 4, 1, 8), None, None, None, *real(2, 4, 2, 5, 4), ints(3),
        (real(2, 2, 5) > 0).astype("int32"), num_heads=2, outputs="ykv",
    ),
    Fused("MultiHeadAttention", X, real(2, 5, 8), real(2, 5, 12), real(28), num_heads=2),
    Fused("MultiHeadAttention", X, real(2, 2, 5, 4), real(2, 2, 5, 4), real(24), num_heads=2),
    rotary(X, [[0, 1, 2], [8, 3, 3]], 2),
    rotary(X, [4], 2, interleaved=1),
    rotary(real(2, 3, 16), [[0, 1, 2], [8, 3, 3]], 2, num_heads=2, rotary_embedding_dim=4),
    rotary(real(2, 2, 3, 8), [1], 4),
    rotary(real(2, 2, 3, 8), [1], 1, num_heads=2, rotary_embedding_dim=2, interleaved=1),
    # One sequence: a first prompt, a token, and a further prompt.
    grouped([3], 3, 0, rotary_dim=16),
    grouped([6], 1, 5, rotary_dim=16, packed=True, scale=0.1),
    grouped([7], 3, 4, rotary_dim=16, rotary_interleaved=1, softcap=1.5),
    grouped([3], 3, None, packed=True),
    grouped([6], 2, 4, softcap=-1.5, scale=-0.3, qk_output=1, outputs="ykvq"),
    # Right padding, in a first prompt and after it.
    grouped([4, 2], 4, 0, rotary_dim=16),
    grouped([5, 3], 1, 4, rotary_dim=16, packed=True),
    grouped([2], 4, 0, total=LengthOf(4)),
    # A cache with room to spare.
    grouped([3, 3], 3, 9, rotary_dim=16),
    grouped([5], 1, 9, rotary_dim=16),
    grouped([5, 2], 1, 9, total=Fixed(ints(5)), bias=real(2, 1, 1, 5)),
    grouped([5, 2], 1, 4, total=np.int32(5), rotary_dim=16),
    grouped([5], 5, 0, local_window_size=2),
    grouped([6, 3], 1, 5, local_window_size=3),
    grouped([4, 2], 4, 0, causal=0),
    grouped([6], 2, 4, smooth_softmax=1),
    grouped([4, 4], 4, 0, sink=real(4), softcap=2.0, bias=real(1, 4, 4, 4)),
    grouped([6, 4], 1, 5, rotary_dim=16, position_ids=np.array([[9], [1]])),
    grouped([3, 3], 3, 0, rotary_dim=16, position_ids=np.array([[2, 7, 1], [5, 0, 3]])),
    grouped([6], 2, 4, qk_output=1, outputs="ykvq", bias=real(1, 4, 2, 6), softcap=2.0),
    grouped([6], 2, 4, qk_output=2, outputs="ykvq", smooth_softmax=1),
    grouped([9], 1, 4, sliding_window_cache=1, local_window_size=4, rotary_dim=16),
    grouped([11], 3, 5, sliding_window_cache=1, local_window_size=3, bias=real(1, 4, 3, 11)),
    grouped([7, 7], 7, 4, sliding_window_cache=1, local_window_size=4),
    grouped([11, 4], 1, 4, sliding_window_cache=1, local_window_size=4, bias=real(1, 1, 1, 11)),
    quantized([6], 2, 4, bits=8, kind="PER_TENSOR", rotary_dim=16),
    quantized([5, 2], 1, 7, bits=8, kind="PER_CHANNEL"),
    quantized([6], 1, 5, bits=4, kind="PER_CHANNEL", packed=True),
    Fused(
        "GroupQueryAttention", real(1, 2, 64), *real(2, 1, 0, 32), *real(2, 1, 2, 5, 16),
        ints(4), LengthOf(5), weight(9, 8), weight(9, 8),
        outputs="ykv", num_heads=4, kv_num_heads=2, do_rotary=1,
    ),
    grouped([7, 5], 3, 9, counts=ints(3, 3), rotary_dim=16),
    Fused(
        "GroupQueryAttention", real(1, 2, 128), None, None, real(1, 1, 3, 32), real(1, 1, 3, 32),
        ints(4), LengthOf(5), weight(9, 8), weight(9, 8),
        outputs="ykv", num_heads=2, kv_num_heads=1, do_rotary=1,
    ),
]  # fmt: skip
