"""The operators that are one formula."""

import numpy as np
from scipy import special

from tests.operators.record import B, Case, Drawn, Record

ANY, UNIT, POSITIVE, CHANCE = (-3, 3), (-0.95, 0.95), (0.1, 5), (0.05, 0.95)


def entrywise(kind, definition, *ranges, settings=({},), bad=None, **traits):
    inputs = [
        Drawn(shape, *bounds) for bounds, shape in zip(ranges, [(B, 19), (19,)], strict=False)
    ]
    refused = {f"takes {len(ranges)} input": Case(*inputs, (), **settings[0]), **(bad or {})}
    if len(ranges) == 2:
        refused["cannot broadcast (2, 3) with (4,)"] = Case((2, 3), (4,), **settings[0])
    cases = [Case(*inputs, **each) for each in settings]
    return Record(kind, definition, cases, refused, **traits)


def with_constant(kind, binary):
    bad = {"constant must be a number": Case((2,), constant="two")}
    return entrywise(
        kind,
        lambda x, constant: binary(x, constant),
        ANY,
        settings=[{"constant": 2}],
        bad=bad,
        integers=True,
    )


def with_alpha(kind, definition):
    bad = {"alpha must be a number": Case((2,), alpha=None)}
    return entrywise(kind, definition, ANY, settings=[{}, {"alpha": 0.25}], bad=bad)


def divide(a, b):
    return np.trunc(a / b).astype(a.dtype) if a.dtype.kind == "i" else a / b


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * special.ndtr(x)
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


def finite_or_zero(x):
    return np.where(np.isfinite(x), x, 0)


def binary_cross_entropy(p, t):
    return np.where(t == 0, 0, -t * np.log(p)) + np.where(t == 1, 0, -(1 - t) * np.log1p(-p))


COMPARISONS = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
UNARY_OF_NUMBERS = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "LogicalNot": np.logical_not,
    "Negative": np.negative,
    "ReLU": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sign": np.sign,
    "Square": np.square,
}
UNARY_OF_FLOATS = {
    "Acos": (np.arccos, UNIT),
    "Acosh": (np.arccosh, (1.1, 5)),
    "Asin": (np.arcsin, UNIT),
    "Asinh": (np.arcsinh, ANY),
    "Atan": (np.arctan, ANY),
    "Atanh": (np.arctanh, UNIT),
    "Cos": (np.cos, ANY),
    "Cosh": (np.cosh, ANY),
    "Degrees": (np.degrees, ANY),
    "Erf": (special.erf, ANY),
    "ErfInv": (special.erfinv, UNIT),
    "Exp": (np.exp, ANY),
    "Expm1": (np.expm1, ANY),
    "HardSwish": (lambda x: x * np.clip(x + 3, 0, 6) / 6, (-4, 4)),
    "Log": (np.log, POSITIVE),
    "Log10": (np.log10, POSITIVE),
    "Log1p": (np.log1p, POSITIVE),
    "Log2": (np.log2, POSITIVE),
    "LogSigmoid": (special.log_expit, ANY),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), ANY),
    "Radians": (np.radians, ANY),
    "Reciprocal": (np.reciprocal, POSITIVE),
    "Rsqrt": (lambda x: 1 / np.sqrt(x), POSITIVE),
    "SafeReciprocal": (lambda x: finite_or_zero(1 / x), POSITIVE),
    "Selu": (lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), ANY),
    "SiLU": (lambda x: x * special.expit(x), ANY),
    "Sigmoid": (special.expit, ANY),
    "Sin": (np.sin, ANY),
    "Sinh": (np.sinh, ANY),
    "Softplus": (lambda x: np.logaddexp(x, 0), ANY),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ANY),
    "Sqrt": (np.sqrt, POSITIVE),
    "Tan": (np.tan, UNIT),
    "Tanh": (np.tanh, ANY),
}
BINARY = {
    **COMPARISONS,
    "Add": np.add,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalXor": np.logical_xor,
    "Max": np.maximum,
    "Min": np.minimum,
    "Multiply": np.multiply,
    "SquareDifference": lambda a, b: np.square(a - b),
    "Subtract": np.subtract,
}
WITH_CONSTANT = {
    **{f"{kind}Constant": BINARY[kind] for kind in [*COMPARISONS, "Add", "Subtract", "Max", "Min"]},
    "ConstantSubtract": lambda x, constant: constant - x,
    "Scale": np.multiply,
}
OF_CHANCES = {
    "BinaryCrossEntropy": binary_cross_entropy,
    "BooleanAccuracy": lambda p, t: (p >= 0.5) == (t >= 0.5),
    "BooleanFalseNegative": lambda p, t: (t >= 0.5) > (p >= 0.5),
    "BooleanFalsePositive": lambda p, t: (p >= 0.5) > (t >= 0.5),
}
FAST = {"FastErf": special.erf, "FastExp": np.exp, "FastTanh": np.tanh}
ZERO_DIVISOR = {"divided by zero": Case(np.int32([1, 2]), np.int32([1, 0]))}

RECORDS = [
    *(entrywise(kind, f, ANY, integers=True) for kind, f in UNARY_OF_NUMBERS.items()),
    *(entrywise(kind, f, bounds) for kind, (f, bounds) in UNARY_OF_FLOATS.items()),
    *(entrywise(kind, f, ANY, ANY, integers=True) for kind, f in BINARY.items()),
    *(with_constant(kind, f) for kind, f in WITH_CONSTANT.items()),
    *(entrywise(kind, f, CHANCE, CHANCE) for kind, f in OF_CHANCES.items()),
    *(entrywise(kind, f, ANY, is_approximate=True) for kind, f in FAST.items()),
    entrywise("Divide", divide, (-9, 9), POSITIVE, integers=True, bad=ZERO_DIVISOR),
    entrywise("SafeDivide", lambda a, b: finite_or_zero(a / b), ANY, POSITIVE),
    entrywise(
        "Mod",
        lambda a, b, floored=False: np.mod(a, b) if floored else np.fmod(a, b),
        (-9, 9),
        POSITIVE,
        settings=[{}, {"floored": True}],
        integers=True,
        bad=ZERO_DIVISOR,
    ),
    entrywise("Pow", np.power, POSITIVE, (-0.9, 3), integers=True),
    entrywise(
        "SigmoidBinaryCrossEntropy",
        lambda x, t: np.maximum(x, 0) - x * t + np.logaddexp(0, -np.abs(x)),
        ANY,
        CHANCE,
    ),
    entrywise(
        "Clamp",
        lambda x, min=None, max=None: np.clip(x, min, max),
        ANY,
        settings=[{"min": -1, "max": 2}, {"max": 1}],
        integers=True,
        bad={"min must be a number": Case((2,), min="low")},
    ),
    with_alpha("HardSigmoid", lambda x, alpha=1 / 6: np.clip(alpha * x + 0.5, 0, 1)),
    entrywise("PRelu", lambda x, slope: np.where(x < 0, slope * x, x), ANY, ANY),
    with_alpha("ELU", elu),
    with_alpha("LeakyReLU", lambda x, alpha=0.01: np.where(x < 0, alpha * x, x)),
    with_alpha("ThresholdedReLU", lambda x, alpha=1.0: np.where(x <= alpha, 0, x)),
    entrywise(
        "Gelu",
        gelu,
        ANY,
        settings=[{}, {"approximate": "tanh"}],
        bad={"'none' or 'tanh'": Case((2,), approximate="sigmoid")},
    ),
]
