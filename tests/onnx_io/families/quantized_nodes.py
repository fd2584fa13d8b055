"""Single nodes of ONNX Runtime's quantized operators, and the models that hold them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

from tests.operators.quantized_models import proto_of, random_ints, scales


class Node(NamedTuple):
    op_type: str
    #: None leaves one out.
    inputs: list
    attributes: dict
    #: The inputs that are fed. The others are initializers.
    fed: tuple = (0,)
    #: `_` leaves one out.
    outputs: str = "y"

    @property
    def feeds(self):
        return {f"x{i}": np.asarray(self.inputs[i]) for i in self.fed if self.inputs[i] is not None}

    def proto(self, is_open=False):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        given = zip(names, self.inputs, strict=True)
        constants = {name: x for name, x in given if name and name not in self.feeds}
        outputs = [name.strip("_") for name in self.outputs.split()]
        node = onnx.helper.make_node(
            self.op_type, names, outputs, domain="com.microsoft", **self.attributes
        )
        model = proto_of([node], self.feeds, constants, " ".join(outputs), is_open=is_open)
        model.opset_import.add(domain="com.microsoft", version=1)
        return model

    def but(self, index, value):
        inputs = [*self.inputs, *[None] * (index + 1 - len(self.inputs))]
        inputs[index] = value
        return self._replace(inputs=inputs)

    def first(self, count):
        return self._replace(inputs=self.inputs[:count])

    def having(self, **attributes):
        return self._replace(attributes=self.attributes | attributes)


def normal(*shape, dtype="float32"):
    return np.random.default_rng([2, *shape]).standard_normal(shape).astype(dtype)


def n_bits(inner=64, columns=7, bits=4, size=16, zero=None, rows=(2, 3), dtype="float32"):
    blocks = -(-inner // size)
    zeros = {
        None: [],
        "packed": [random_ints("uint8", columns, -(-blocks * bits // 8))],
        "float": [(normal(columns, blocks) + 2 ** (bits - 1)).astype(dtype)],
    }
    weight = random_ints("uint8", columns, blocks, size * bits // 8)
    inputs = [normal(*rows, inner, dtype=dtype), weight, scales(columns, blocks).astype(dtype)]
    attributes = {"K": inner, "N": columns, "bits": bits, "block_size": size}
    return Node("MatMulNBits", inputs + zeros[zero], attributes)


def groups(inner, size=16):
    return np.random.default_rng(0).permutation(np.arange(inner, dtype="int32") // size)


def bnb4(inner=64, columns=7, size=16, kind=1):
    count = inner * columns
    inputs = [normal(2, 3, inner), random_ints("uint8", -(-count // 2)), scales(-(-count // size))]
    return Node(
        "MatMulBnb4", inputs, {"K": inner, "N": columns, "block_size": size, "quant_type": kind}
    )


def gather(dtype="uint8", shape=(9, 48), bits=4, axis=0, blocked=-1, zero=False, wide="float32"):
    blocks = list(shape)
    blocks[blocked] = -(-shape[blocked] // 16)

    def table(*outer, last):
        if dtype == "uint8":
            return random_ints(dtype, *outer, -(-last * bits // 8))
        whole = random_ints("uint8" if dtype == "uint4" else "int8", *outer, last) // 16
        return whole.astype("float32").astype(getattr(ml_dtypes, dtype))

    indices = np.array([[0, -1, 3], [shape[axis] - 1, 3, -shape[axis]]])
    inputs = [table(*shape[:-1], last=shape[-1]), indices, scales(*blocks).astype(wide)]
    inputs += [table(*blocks[:-1], last=blocks[-1])] * zero
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axis, "quantize_axis": blocked}
    return Node("GatherBlockQuantized", inputs, attributes, fed=(1,))


def quantized(dtype, *shape, scale=0.0213, zero=11):
    """Quantized values, their scale and their zero point."""
    return [random_ints(dtype, *shape), *result(dtype, scale, zero)]


def result(dtype, scale=0.0371, zero=100):
    return [np.float32(scale), np.array(zero, dtype)]


def weight(dtype, *shape, columns=()):
    """Small enough that the pairs of products which x86 adds in 16 bits cannot saturate."""
    return [
        random_ints(dtype, *shape, most=63),
        scales(*columns),
        random_ints(dtype, *columns, most=20),
    ]


def to_float(left="uint8", right="int8", columns=()):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = (
        quantized(left, 2, 5, 19),
        weight(right, 19, 7, columns=columns),
    )
    return Node("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, normal(7)], {})


def dynamic(dtype="int8", columns=()):
    inputs = [normal(2, 5, 19), *weight(dtype, 19, 7, columns=columns), normal(7)]
    return Node("DynamicQuantizeMatMul", inputs, {})


def gemm(left="uint8", right="int8", columns=(), c=(6,)):
    inputs = [*quantized(left, 6, 6), *weight(right, 6, 6, columns=columns)]
    return Node("QGemm", [*inputs, random_ints("int32", *c, most=999), *result(left, 0.21, 40)], {})


def unary(op_type, dtype, *shape, y=(0.0171, 30), **attributes):
    return Node(op_type, [*quantized(dtype, *shape), *result(dtype, *y)], attributes)


def binary(op_type, dtype, *shape):
    inputs = [*quantized(dtype, 2, 3, 17), *quantized(dtype, *shape, scale=0.0127, zero=77)]
    return Node(op_type, [*inputs, *result(dtype, 0.0571, 20)], {}, fed=(0, 3))


def where(dtype):
    node = binary("QLinearWhere", dtype, 3, 1)
    return node._replace(inputs=[normal(3, 17) > 0, *node.inputs], fed=(0, 1, 4))


def concat(dtype, axis):
    parts = [*quantized(dtype, 3, 3), *quantized(dtype, 3, 3, scale=0.0371, zero=100)]
    return Node("QLinearConcat", [*result(dtype), *parts], {"axis": axis}, fed=(2, 5))


def softmax(dtype, **attributes):
    y = (1 / 256, np.iinfo(dtype).min)
    return unary("QLinearSoftmax", dtype, 2, 3, 5, y=y, **attributes)


def pool(dtype="uint8", **attributes):
    return unary("QLinearAveragePool", dtype, 2, 5, 8, 7, kernel_shape=[3, 2], **attributes)


def conv(channels, **attributes):
    inputs = [*quantized("uint8", 2, 4, 6, 4), *weight("int8", 6, channels, 3, 2, columns=(6,))]
    inputs[5] = np.zeros(6, "int8")
    bias = random_ints("int32", 6, most=999)
    return Node("QLinearConv", [*inputs, *result("uint8", 0.3), bias], attributes)


def attention(dtype="int8", columns=(), mask=None):
    x, x_scale, x_zero = quantized("uint8", 2, 5, 10, scale=0.004, zero=120)
    w, w_scale, w_zero = weight(dtype, 10, 24, columns=columns)
    mask = None if mask is None else np.array(mask, "int32")
    inputs = [x, w, normal(24), x_scale, w_scale, mask, x_zero, w_zero]
    return Node("QAttention", inputs, {"num_heads": 2}, fed=(0, 3, 5, 6))


def embedding(dtype="uint8", without=()):
    shapes = [(11, 8), (6, 8), (2, 8), (8,), (8,)]
    ids, mask = random_ints("uint8", 2, 5).astype("int32"), np.tri(2, 5, 2, "int32")
    inputs = [ids % 11, ids % 2, *(random_ints(dtype, *shape) for shape in shapes), mask]
    inputs += [*scales(5), *random_ints(dtype, 5)]
    inputs = [None if index in without else x for index, x in enumerate(inputs)]
    return Node("QEmbedLayerNormalization", inputs, {}, fed=(0, 1, 7), outputs="y counts")


def lstm(dtype="int8", by_column=False, lengths=None, outputs="y h c", **attributes):
    """Six steps of three sequences, from five features to four, with every optional input."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    each = (count, 16) if by_column else (count,)
    # ONNX Runtime takes only one zero point for all columns, which for int8 must be 0.
    zero = np.full(each, 0 if by_column and dtype == "int8" else 9, dtype)
    weights = [random_ints(dtype, count, rows, 16, most=63) for rows in (5, 4)]
    lengths = None if lengths is None else np.array(lengths, "int32")
    h, c = normal(2, count, 3, 4)
    inputs = [normal(6, 3, 5), *weights, normal(count, 32), lengths, h, c, normal(count, 12)]
    inputs += [scales(*each) / 2, zero, scales(*each)[::-1] / 3, zero]
    return Node("DynamicQuantizeLSTM", inputs, {"hidden_size": 4} | attributes, (0, 4, 5), outputs)


BLOCKS = {
    **{
        f"{bits} bits, {zero} zero points, K={inner}": n_bits(inner, bits=bits, zero=zero)
        for bits in (2, 4, 8)
        for zero, inner in ((None, 64), ("packed", 48), ("packed", 37))
    },
    "float zero points": n_bits(37, zero="float"),
    "one short block": n_bits(5, size=32, zero="packed"),
    "a vector": n_bits(rows=()),
    "no rows": n_bits(rows=(0,)),
    "float16": n_bits(dtype="float16", zero="packed").but(5, normal(7, dtype="float16")),
    "float16 zero points": n_bits(dtype="float16", zero="float"),
    "a bias alone": n_bits().but(5, normal(7)),
    "an accuracy level": n_bits().having(accuracy_level=1),
    "vectors of scales and zero points": n_bits(48)
    .but(2, scales(21))
    .but(3, random_ints("uint8", 14)),
    "groups": n_bits(zero="float").but(4, groups(64)),
    "groups with a short one": n_bits(37).but(4, groups(37)),
    "uneven groups": n_bits(zero="float").but(4, groups(64) // 2),
    "groups that are fed": n_bits().but(4, groups(64))._replace(fed=(0, 4)),
    "an omitted weight": n_bits().but(1, random_ints("uint8", 7, 0, 8)).but(5, normal(7)),
    "nf4": bnb4(),
    "fp4": bnb4(kind=0, size=32).having(training_mode=1),
    "blocks across rows": bnb4(24),
    "an odd count of codes": bnb4(9),
    **{
        f"a table of {bits} bits, zero points {zero}": gather(bits=bits, zero=zero)
        for bits in (2, 4, 8)
        for zero in (False, True)
    },
    "a table with a short block": gather(shape=(9, 2, 38), zero=True),
    "a table of int4": gather("int4", (9, 37)),
    "a table of uint4": gather("uint4", (9, 37), zero=True, wide="float16"),
    "a table in blocks of rows": gather("int4", (37, 5), blocked=0, zero=True),
    "columns of a table": gather("int4", (37, 5, 3), axis=1, blocked=0, zero=True),
    "a table of float8": gather("float8_e4m3fn"),
    "a table of float8 with one scale": gather("float8_e5m2")
    .having(block_size=0)
    .but(2, scales(1, 1)),
    "a table of float4 whose rows share scales": gather("float4_e2m1fn").but(2, scales(1, 3)),
    "indices out of range": gather().but(1, np.array([9, 2, -10], "int32")),
    "one index": gather().but(1, np.array(4)),
}

PRODUCTS = {
    "to float": to_float(),
    "to float, unsigned, by column": to_float(right="uint8", columns=(7,)),
    "to float, signed": to_float("int8"),
    "to float, bare": to_float().but(4, None).but(5, None).but(6, None),
    "to float, without a's zero point": to_float().but(4, None),
    "dynamic": dynamic(),
    "dynamic, unsigned, by column": dynamic("uint8", (7,)).but(4, None),
    "dynamic, without a zero point": dynamic(columns=(7,)).but(3, None),
    "dynamic, with a bias of three axes": dynamic().but(4, normal(1, 1, 7)),
    "gemm": gemm(),
    "gemm, transposed": gemm("int8", c=(6, 6)).having(transA=1, transB=1, alpha=0.7),
    "gemm, by column": gemm(right="uint8", columns=(6,), c=(6, 1)).having(transB=1),
    "gemm without c": gemm().but(6, None),
    "gemm to floats": gemm(columns=(6,)).but(7, None).but(8, None).having(alpha=2.5),
}

QLINEAR = {
    **{
        f"{node.op_type} of {dtype}": node
        for dtype in ("uint8", "int8")
        for node in (
            binary("QLinearAdd", dtype, 3, 1),
            binary("QLinearMul", dtype, 17),
            unary("QLinearSigmoid", dtype, 4, 70, y=(0.0041, 3)),
            unary("QLinearLeakyRelu", dtype, 4, 70, alpha=0.3),
            unary("QLinearGlobalAveragePool", dtype, 2, 5, 3, 7),
            softmax(dtype, opset=13, axis=1),
            pool(dtype, strides=[2, 1], pads=[1, 0, 1, 1]),
            where(dtype),
            concat(dtype, -1),
        )
    },
    "add without a zero point": binary("QLinearAdd", "int8").first(7),
    "leaky by default": unary("QLinearLeakyRelu", "int8", 99).but(2, None).but(4, None),
    "softmax by default": softmax("uint8", opset=13).but(2, None),
    "softmax of old": softmax("uint8", opset=11, axis=1),
    "softmax of old by default": softmax("uint8", opset=11),
    "softmax in broken steps": softmax("uint8", opset=13).but(3, np.float32(0.0131)),
    "global pool, channels last": unary(
        "QLinearGlobalAveragePool", "uint8", 2, 5, 3, 7, channels_last=1
    ),
    "pool, channels last": pool(channels_last=1, pads=[1, 1, 1, 0], count_include_pad=1),
    "pool, rounded up": pool(strides=[2, 2], ceil_mode=1),
    "pool, rounded up, counting pads": pool(strides=[2, 2], ceil_mode=1, count_include_pad=1),
    "pool, rounded up beyond its pads": pool(
        strides=[3, 2], pads=[1, 0, 0, 1], ceil_mode=1, count_include_pad=1, channels_last=1
    ),
    "pool, rounded up, with pads": pool("int8", strides=[3, 2], pads=[0, 1, 1, 1], ceil_mode=1),
    "pool, valid and rounded up": pool(strides=[2, 2], auto_pad="VALID", ceil_mode=1),
    "pool, same": pool(auto_pad="SAME_LOWER"),
    "max pool": Node(
        "NhwcMaxPool",
        [random_ints("int8", 2, 7, 6, 3)],
        {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]},
    ),
    "convolution": conv(2, group=2, dilations=[1, 2]),
    "convolution, channels last": conv(4, channels_last=1, pads=[1, 1, 0, 1], strides=[1, 2]),
    "quantize": Node("QuantizeLinear", [normal(3, 5), *result("uint16")], {}),
    "quantize by column": Node(
        "QuantizeLinear", [normal(3, 5), scales(5), random_ints("int8", 5)], {}
    ),
    "dequantize": Node("DequantizeLinear", quantized("int16", 3, 5), {}),
    "dequantize by row": Node(
        "DequantizeLinear", [random_ints("int32", 3, 5), scales(3)], {"axis": 0}
    ),
}

LAYERS = {
    "attention": attention(),
    "attention by column": attention("uint8", (24,), mask=[5, 3]).having(scale=0.2),
    "attention without zero points": attention(mask=[4, 5, 1, 0]).but(6, None).but(7, None),
    "attention with a raw mask": attention(mask=np.tri(2, 5, 2)).having(mask_filter_value=-2.0),
    "attention with a past": attention()
    .but(8, normal(2, 2, 2, 3, 4))
    .having(unidirectional=1)
    ._replace(outputs="y present"),
    "embedding": embedding(),
    "embedding, signed, without a mask": embedding("int8", without=[7]).having(epsilon=0.5),
    "embedding without segments": embedding(without=[1, 4, 10, 15]),
}

RECURRENT = {
    "lstm": lstm(),
    "lstm, bare": lstm("uint8").but(3, None).but(5, None).but(6, None).but(7, None),
    "lstm backwards, by column": lstm("uint8", True, direction="reverse", clip=0.8),
    "lstm both ways, ragged": lstm("int8", True, [2, 5, 0], direction="bidirectional"),
    # Here a length of 0 makes ONNX Runtime's result depend on memory that it has not written.
    "lstm without every step": lstm("uint8", lengths=[6, 1, 3], outputs="_ h c"),
    "lstm of other functions": lstm(
        activations=["HardSigmoid", "Softsign", "Tanh"], activation_alpha=[0.3], input_forget=1
    ),
}

REFUSED = {
    "do_rotary=1": attention().having(do_rotary=1),
    "bits=3": n_bits().having(bits=3),
    "power of two": n_bits().having(block_size=24),
    "weight_prepacked=1": n_bits().having(weight_prepacked=1),
    "N must be positive": n_bits().having(N=0),
    "rows of 64 elements": n_bits().but(0, normal(2, 63)),
    r"the weight must be \(7, 4, 8\)": n_bits().but(1, random_ints("uint8", 7, 4, 4)),
    r"the scales must be \(7, 4\)": n_bits().but(2, scales(7, 3)),
    r"the zero points must be \(7, 2\)": n_bits(48).but(3, random_ints("uint8", 11)),
    r"g_idx must be \(64,\)": n_bits().but(4, groups(60)),
    r"the bias must have the shape \(7\)": n_bits().but(5, normal(1)),
    "ceil_mode=2": pool(ceil_mode=2),
    "strides this far": pool(auto_pad="SAME_UPPER", strides=[1, 4]),
    "quant_type=2": bnb4(kind=2),
    r"absmax must be \(28,\)": bnb4().but(2, scales(27)),
    r"the scales must be \(9, 3\)": gather().but(2, scales(1, 3)),
    "whose values are packed": gather(axis=1),
    "needs a block_size": gather().having(block_size=0),
    "takes no zero points": gather("float8_e4m3fn", zero=True),
    "together, or neither": gemm().but(8, None),
    "one scale and zero point": binary("QLinearAdd", "uint8").but(1, scales(17)),
    "must be uint8 like the values": binary("QLinearAdd", "uint8").but(2, np.int8(0)),
}
