"""Random graphs, each with feeds of several sizes for which it is known to be valid."""

import numpy as np

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core import inference
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]
DTYPES = ["float32"] * 6 + ["float64"] * 2 + ["float16", "int64", "int32", "int8", "uint8", "bool"]
LARGEST = 20_000

SMOOTH_UNARY = [
    *(F.tanh, F.sigmoid, F.relu, F.gelu, F.erf, F.sin, F.softplus, F.negative, F.square, F.abs),
    *(F.identity, F.leaky_relu),
    lambda x: F.exp(F.tanh(x)),
    lambda x: F.log(x * x + 1),
    lambda x: F.rsqrt(x * x + 1),
    lambda x: F.clamp(x, -0.7, 0.9),
    lambda x: x * 1,
    lambda x: x * 0,
    lambda x: x + 0,
    lambda x: x / 4,
    lambda x: x**3,
]
ROUGH_UNARY = [
    *(F.exp, F.log, F.sqrt, F.reciprocal, F.floor, F.round, F.sign, F.logical_not),
    lambda x: x - x,
    lambda x: 0 - x,
    lambda x: x**0.5,
    lambda x: x != x,
    lambda x: x // 3,
    lambda x: x % 3,
]
SMOOTH_BINARY = [
    *(F.add, F.add, F.subtract, F.multiply, F.multiply, F.max, F.min),
    lambda a, b: a / (b * b + 1),
    lambda a, b: F.where(a > 0.1, a, b),
]
ROUGH_BINARY = [F.less, F.equal, F.logical_and, F.safe_divide, lambda a, b: a / b]


class RandomGraph:
    """A `smooth` one is in float64, and is differentiable almost everywhere."""

    def __init__(self, seed, *, smooth=False):
        self.rng, self.smooth = np.random.default_rng(seed), smooth
        self.graph = sr.Graph()
        self.dtype = "float64" if smooth else self.pick(DTYPES)
        self.special = not smooth and self.chance(0.4)
        lengths = [[2, 3, 5, 9, 17], [1, 1, 4, 33], [0, 0, 1, 2, 8]]
        self.axes = [{name: self.pick(each) for name in "ab"} for each in lengths]
        #: For each set of feeds, the value of every symbol so far.
        self.values = [{} for _ in self.axes]
        self.results = [self._first_input()]
        wanted = self.rng.integers(2, 7 if smooth else 10)
        for _ in range(4 * wanted):
            if len(self.results) <= wanted:
                self._grow()
        inner = [y for y in self.results[:-1] if self.chance(0.2)]
        self.outputs = {f"y{i}": y for i, y in enumerate([self.results[-1], *inner])}

    def feeds(self):
        inputs = self.graph.inputs
        return [{name: values[x] for name, x in inputs.items()} for values in self.values]

    def __str__(self):
        lines = [f"{x} {x.role.value}" for x in self.values[0] if x.operation is None]
        for node in ancestors(self.outputs.values()):
            lines.append(f"{node.outputs} = {node.operator} of {[x.name for x in node.inputs]}")
        return "\n".join([*lines, str(self.outputs), str(self.axes)])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, x):
        return -1 if self.chance(0.5) else int(self.rng.integers(-x.ndim, max(x.ndim, 1)))

    def array(self, shape, dtype):
        if np.dtype(dtype).kind != "f":
            return self.rng.integers(0 if dtype == "bool" else -5, 3, shape).astype(dtype)
        array = np.array(self.rng.standard_normal(shape), dtype)
        if self.special and self.chance(0.6):
            chosen = self.rng.random(shape) < self.pick([0.03, 0.2])
            array[chosen] = self.rng.choice(SPECIAL, int(chosen.sum()))
        return array

    def leaf(self, x, places, dtype=None):
        """An input, a parameter or a constant. Each axis is a number, or [an axis of `x`]."""
        dtype = dtype or (self.dtype if self.smooth or self.chance(0.9) else self.pick(DTYPES))

        def shape_from(lengths):
            return [lengths[each[0]] if isinstance(each, list) else each for each in places]

        declared, name = shape_from(x.shape), f"leaf{len(self.values[0])}"
        if all(isinstance(n, int) for n in declared) and self.chance(0.6):
            array = self.array(declared, dtype)
            is_parameter = array.dtype.kind == "f" and self.chance(0.6)
            symbol = (
                self.graph.parameter(name, array) if is_parameter else self.graph.constant(array)
            )
            arrays = [array] * len(self.values)
        else:
            arrays = [self.array(shape_from(values[x].shape), dtype) for values in self.values]
            symbol = self.graph.input(name, declared, dtype)
        for values, array in zip(self.values, arrays, strict=True):
            values[symbol] = array
        return symbol

    def partner(self, x):
        """Something that is likely to broadcast with `x`."""
        if self.chance(0.4):
            return self.pick(self.results)
        places = [[axis] if self.chance(0.7) else 1 for axis in range(x.ndim)]
        return self.leaf(x, places[self.pick([0, 0, 1, 2]) :])

    def _first_input(self):
        shape = [
            self.pick(["a", "b", "a", "b", 1, 2, 3, 4, 8, 19])
            for _ in range(self.rng.integers(1, 5))
        ]
        x = self.graph.input("x", shape, self.dtype)
        for values, axes in zip(self.values, self.axes, strict=True):
            values[x] = self.array([axes.get(n, n) for n in shape], self.dtype)
        return x

    def _grow(self):
        x = self.results[-1] if self.chance(0.8) else self.pick(self.results)
        try:
            y = self.pick(STEPS)(self, x)
            arrays = [interpret([y], values)[0] for values in self.values]
        except sr.InputError:
            return  # what was added stays, as a dead branch
        if self.smooth and not all((abs(array) < 100).all() for array in arrays):
            return  # a finite difference would drown, or meet a NaN
        if max(array.size for array in arrays) <= LARGEST and y.ndim <= 5:
            self.results.append(y)
            for values, array in zip(self.values, arrays, strict=True):
                values[y] = array


def needs_rank(x, rank):
    if x.ndim < rank:
        raise sr.InputError("too few axes")


def unary(r, x):
    return r.pick(SMOOTH_UNARY + ROUGH_UNARY * (not r.smooth))(x)


def binary(r, x):
    operands = [x, r.partner(x)][:: r.pick([1, -1])]
    return r.pick(SMOOTH_BINARY + ROUGH_BINARY * (not r.smooth))(*operands)


def late_broadcast(r, x):
    """An operand whose unnamed axes turn out to be 1 in some runs only."""
    other = r.graph.input(f"leaf{len(r.values[0])}", [None] * x.ndim, r.dtype)
    for values in r.values:
        values[other] = r.array([r.pick([n, n, 1]) for n in values[x].shape], r.dtype)
    return x * other


def cast(r, x):
    return x.astype("float64" if r.smooth else r.pick(DTYPES))


def transpose(r, x):
    return F.transpose(x, r.rng.permutation(x.ndim).tolist())


def reshape(r, x):
    needs_rank(x, 1)
    lengths, axis = list(x.lengths), int(r.rng.integers(x.ndim))
    merged = lengths[axis] * lengths[axis + 1] if axis + 1 < x.ndim else lengths[axis]
    shapes = [
        [*lengths[:axis], merged, *lengths[axis + 2 :]],
        [*lengths[:axis], 1, *lengths[axis:]],
        [*lengths[:axis], lengths[axis] // 2, 2, *lengths[axis + 1 :]],
        lengths[::-1],
        [-1],
    ]
    return x.reshape(r.pick(shapes))


def broadcast(r, x):
    return F.broadcast(x, [r.pick([1, 2, 3]), *(3 if n == 1 else 1 for n in x.shape)])


def cut(r, x):
    needs_rank(x, 1)
    bounds = [None, None, None, 0, 1, 2, 5, -1, -3]
    item = slice(r.pick(bounds), r.pick(bounds), r.pick([1, 1, 2, 3, -1, -2]))
    item = r.pick([item, item, item, item, -1, slice(1), slice(-1, None)])
    y = x[(*[slice(None)] * (r.axis(x) % x.ndim), item)]
    return y + x if r.chance(0.3) else y


def join(r, x):
    needs_rank(x, 1)
    axis = r.axis(x) % x.ndim
    places = [r.pick([0, 1, 3]) if each == axis else [each] for each in range(x.ndim)]
    return r.pick(
        [
            lambda: F.concat([x, r.leaf(x, places, x.dtype.name), x][r.pick([0, 1]) :], axis),
            lambda: F.stack([x, F.relu(x)], axis),
            lambda: F.tile(x, [r.pick([1, 2]) for _ in x.shape]),
            lambda: r.pick(F.split(x, axis, parts=2)),
        ]
    )()


def gather(r, x):
    needs_rank(x, 1)
    axis = r.axis(x)
    limit = x.shape[axis] if isinstance(x.shape[axis], int) and x.shape[axis] else 1
    return F.gather(x, r.rng.integers(-limit, limit, r.pick([(), (3,), (2, 2), (0,)])), axis)


def scatter(r, x):
    """With indices that repeat."""
    needs_rank(x, 1)
    limit = x.shape[0] if isinstance(x.shape[0], int) and x.shape[0] else 1
    indices = r.rng.integers(-limit, limit, (count := r.pick([0, 1, 4]), 1))
    updates = r.leaf(x, [count, *([axis] for axis in range(1, x.ndim))], x.dtype.name)
    return F.scatter_nd(x, indices, updates, r.pick(["none", "add", "mul", "max", "min", "mean"]))


def accumulate(r, x):
    needs_rank(x, 1)
    return F.cumsum(x, r.axis(x), exclusive=r.chance(0.5), reverse=r.chance(0.5))


def rank(r, x):
    needs_rank(x, 1)
    axis, function = r.axis(x), r.pick([F.argmax, F.argmin])
    if r.chance(0.6):
        return F.top_k(x, r.pick([1, 2, x.lengths[axis]]), axis, largest=r.chance(0.5))[0]
    return F.gather_elements(x, function(x, axis, True, r.chance(0.5)), axis)


def select(r, x):
    """A shape that depends on data."""
    needs_rank(x, 1)
    return x[r.leaf(x, [[0]], "bool")]


def use_length(r, x):
    needs_rank(x, 1)
    length = F.shape(x)[-1]
    return x + r.pick([length, F.range(length), length // 2 - 3]).astype(x.dtype)


def reduce(r, x):
    function = r.pick([F.reduce_sum, F.reduce_mean, F.reduce_max, F.reduce_min, F.reduce_prod])
    axes = [r.axis(x)] if r.chance(0.7) else [a for a in range(x.ndim) if r.chance(0.6)]
    y = function(F.tanh(x) if function is F.reduce_prod else x, axes, keepdims=r.chance(0.6))
    return r.pick([F.subtract, F.multiply])(x, y) if r.chance(0.5) else y


def product(r, x):
    needs_rank(x, 1)
    width, batch = r.pick([1, 3, 8, 17, 40]), [[axis] for axis in range(x.ndim - 2)]
    y = r.pick(
        [
            lambda: x @ r.leaf(x, [[-1], width]),
            lambda: x @ r.leaf(x, [[-1], width]),
            lambda: x @ r.leaf(x, [width, [-1]]).T,
            lambda: x @ r.leaf(x, [*batch, [-1], width]),
            lambda: x @ r.leaf(x, [2, *[1] * len(batch), [-1], width]),
            lambda: x @ r.leaf(x, [[-1]]),
            lambda: r.leaf(x, [width, [-min(x.ndim, 2)]]) @ x,
            lambda: x @ x.mT,
        ]
    )()
    return y * 0.25 + r.leaf(x, [r.pick([1, width])]) if r.chance(0.5) else y


def softmax(r, x):
    axis = r.axis(x)
    if r.chance(0.7):
        return r.pick([F.softmax, F.softmax, F.log_softmax])(x, axis)
    weights = F.exp(x - F.reduce_max(x, axis, keepdims=True))
    return weights / weights.sum(r.pick([axis, r.axis(x)]), keepdims=True)


def layer_norm(r, x):
    needs_rank(x, 1)
    if r.chance(0.5):
        return F.layer_norm(x, r.leaf(x, [[-1]]), r.leaf(x, [[-1]]), r.axis(x), epsilon=0.01)
    centred = x - x.mean(r.axis(x), keepdims=True)
    return centred / F.sqrt((centred**2).mean(r.axis(x), keepdims=True) + 0.01)


def attention(r, q):
    needs_rank(q, 2)
    batch = [[axis] if r.chance(0.8) else 1 for axis in range(q.ndim - 2)]
    length = r.pick([[-2], [-2], 1, 7, 20])
    keys = r.pick([q, r.leaf(q, [*batch, length, [-1]])]) if length == [-2] else None
    keys = r.leaf(q, [*batch, length, [-1]]) if keys is None else keys
    scores = q @ keys.mT / 3 if r.chance(0.5) else (q * 0.3) @ keys.mT
    mask = r.pick([[length], [[-2], length], [[-2], 1]])
    if r.chance(0.4):
        scores = F.where(r.leaf(q, mask, "bool"), scores, -9.0 if r.smooth else -np.inf)
    elif r.chance(0.5):
        scores = scores + r.leaf(q, mask)
    weights = F.softmax(scores, r.pick([-1, -1, -1, -2]))
    if r.chance(0.3):
        weights = F.where(weights != weights, 0, weights)
    y = weights @ r.pick([keys, r.leaf(q, [*batch, length, r.pick([1, 5, 18])])])
    if r.chance(0.15):
        return y + weights.sum(-1, keepdims=True)
    return y.transpose(1, 0, *range(2, y.ndim)) if r.chance(0.4) else y


STEPS = [
    *[unary, binary] * 4,
    *[transpose, reshape, cut, reduce, product] * 2,
    *(late_broadcast, cast, broadcast, join, gather, select, use_length),
    *(softmax, layer_norm, attention, attention, scatter, accumulate, rank),
]

_SIGNLESS_ZEROS = (
    "Reduce",
    "MatMul",
    "Max",
    "Min",
    "ReLU",
    "Clamp",
    "LayerNorm",
    "LogSoftmax",
    "Scatter",
)


def jittered(outputs, feeds, seed, sign):
    """`outputs` with every operand a few units in the last place off, as another kernel's may be.

    How far the results move is how far rounding alone can take them.
    """
    rng, values = np.random.default_rng(seed), dict(feeds)

    def shaken(x):
        array = values.get(x, x.array)
        if array.dtype.kind != "f":
            return array
        noise = sign * rng.choice([*range(-6, -1), *range(2, 7)], array.shape) * np.spacing(array)
        return np.where(np.isfinite(array) & (array != 0), array + noise, array).astype(array.dtype)

    for node in ancestors(outputs, feeds):
        results = inference.forward(node.operator, [shaken(x) for x in node.inputs])
        for y, array in zip(node.outputs, results, strict=True):
            free = y.dtype.kind == "f" and node.operator._operator_kind.startswith(_SIGNLESS_ZEROS)
            values[y] = np.where(array == 0, sign * 0.0, array) if free else array
    return [values.get(y, y.array) for y in outputs]
