"""The operators that make, move, pick and reduce elements."""

import functools
import itertools

import numpy as np
import scipy.linalg

from serrano_py import functions as F
from tests.operators.record import B, Case, Drawn, Record

X = (B, 4, 3)
NO_AXIS = "no axis 3 in a tensor of rank 3"
ONE_INPUT = {"takes 1 input, not 2": Case((2,), (2,))}
NEGATIVE = "has a negative length"
INDICES = np.array([[0, -1], [2, 0]])


def reduction(kind, reduce, **options):
    def definition(x, axes=None, keepdims=False):
        return np.asarray(reduce(x, axes, keepdims)).astype(x.dtype)

    cases = [Case(X, axes=(0, -1)), Case(X, axes=(1,), keepdims=True), Case((2, 3))]
    bad = {NO_AXIS: Case(X, axes=3), "one axis twice": Case(X, axes=(1, -2))}
    return Record(kind, definition, cases, bad, integers=True, **options)


def extreme(kind, function, start):
    def reduce(x, axes, keepdims):
        return function(x.astype(np.float64), axes, keepdims=keepdims, initial=start)

    return reduction(kind, reduce)


def mean(x, axes, keepdims):
    return x.sum(axes, keepdims=keepdims) / np.ones_like(x).sum(axes, keepdims=keepdims)


def arg_extreme(kind, function):
    def definition(x, axis=0, keepdims=True, select_last_index=False):
        is_extreme = x == function(x, axis, keepdims=True)
        places = np.indices(x.shape)[axis]
        if select_last_index:
            return np.where(is_extreme, places, -1).max(axis, keepdims=keepdims)
        return np.where(is_extreme, places, x.size).min(axis, keepdims=keepdims)

    cases = [Case((4, B)), Case(X, axis=-1, keepdims=False, select_last_index=True)]
    bad = {NO_AXIS: Case(X, axis=3), "is empty": Case((0, 2))}
    return Record(kind, definition, cases, bad, integers=True)


def top_k(x, k, axis=-1, largest=True):
    indices = np.argsort(-x if largest else x, axis, stable=True).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def cumsum(x, axis=0, exclusive=False, reverse=False):
    ones = np.ones((x.shape[axis],) * 2, x.dtype)
    weights = np.tril(ones, -exclusive) if reverse else np.triu(ones, int(exclusive))
    return np.moveaxis(np.moveaxis(x, axis, -1) @ weights, -1, axis)


def one_hot(indices, values=None, *, depth, axis=-1):
    values = np.float32([0, 1]) if values is None else values
    result = np.full((*indices.shape, depth), values[0])
    for place, index in np.ndenumerate(indices):
        if -depth <= index < depth:
            result[place][index] = values[1]
    return np.moveaxis(result, -1, axis)


def stitch(*inputs):
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    count = max(each.max(initial=-1) for each in indices) + 1
    result = np.zeros((count, *data[0].shape[indices[0].ndim :]), data[0].dtype)
    for places, rows in zip(indices, data, strict=True):
        for place, index in np.ndenumerate(places):
            result[index] = rows[place]
    return result


def sliced(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    bounds = zip(starts, ends, steps or itertools.repeat(1), strict=False)
    for axis, each in zip(axes or range(len(starts)), bounds, strict=True):
        index[axis] = slice(*each)
    return x[tuple(index)]


def split(x, axis=0, sizes=None, parts=None):
    sizes = sizes or [-(-x.shape[axis] // parts)] * parts
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def arange(start, limit=None, delta=1):
    values = np.arange(start) if limit is None else np.arange(start, limit, delta)
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def pad(x, pads, mode="constant", constant_value=0):
    widths = np.reshape(pads, (2, -1)).T
    return np.pad(x, widths, mode, **{"constant_values": constant_value} if constant_value else {})


def filled(kind, function):
    return Record(
        kind,
        lambda shape, dtype="float32": function(shape, dtype),
        [Case(shape=(2, 3)), Case(shape=(), dtype="int32"), Case(shape=(0, 2), dtype="bool")],
        {
            NEGATIVE: Case(shape=(-1,)),
            "is not a dtype": Case(shape=(2,), dtype="real"),
            "not None": Case(shape=None),
            "names an axis": Case(shape=("batch",)),
        },
    )


def of_any_numbers(kind, definition, cases, bad, **traits):
    return Record(kind, definition, cases, bad, integers=True, **traits)


def gather_elements(data, indices, axis=0):
    return np.take_along_axis(data, indices, axis)


def scatter_nd(data, indices, updates, reduction="none"):
    combine = {"none": lambda terms, axis: terms[-1], "add": np.sum, "mul": np.prod}
    terms, result = {}, data.copy()
    for at in np.ndindex(indices.shape[:-1]):
        place = tuple(indices[at] % data.shape[: indices.shape[-1]])
        terms.setdefault(place, [data[place]]).append(updates[at])
    for place, each in terms.items():
        result[place] = (combine.get(reduction) or getattr(np, reduction))(each, axis=0)
    return result


def scatter_elements(data, indices, updates, axis=0, **reduction):
    coordinates = np.indices(indices.shape)
    coordinates[axis] = indices
    return scatter_nd(data, np.moveaxis(coordinates, 0, -1), updates, **reduction)


def solve_triangular(a, b, **settings):
    solve = functools.partial(scipy.linalg.solve_triangular, check_finite=False, **settings)
    signature = "(n,n),(n)->(n)" if b.ndim == 1 else "(n,n),(n,k)->(n,k)"
    return np.vectorize(solve, [float], signature=signature)(a, b) if b.size else b


#: Of a (4, 3) tensor, three of these name the same element.
INDEX_TUPLES = np.array([[0, 2], [3, 1], [0, -1], [0, 2]])

RECORDS = [
    Record(
        "GatherElements",
        gather_elements,
        [Case((3, 2), INDICES), Case((2, 4), INDICES, axis=-1)],
        {"cannot index": Case(X, INDICES), "out of range": Case((2, 2), INDICES)},
        integers=True,
    ),
    Record(
        "GatherND",
        lambda data, indices, batch_dims=0: data[
            (*np.indices(data.shape[:batch_dims]), *indices.T)
        ],
        [Case((4, 3, B), INDEX_TUPLES), Case((4, 4, 3), INDEX_TUPLES, batch_dims=1)],
        {"cannot index": Case((4,), INDEX_TUPLES), "must be integers": Case(X, (2, 2))},
        integers=True,
    ),
    Record(
        "ScatterND",
        scatter_nd,
        [
            Case((4, 3, B), INDEX_TUPLES, (4, B), reduction=reduction)
            for reduction in ("none", "add", "mul", "max", "min", "mean")
        ],
        {
            "reduction is one of": Case(reduction="sum"),
            "the updates must have the shape": Case((4, 3), INDEX_TUPLES, (3,)),
            "out of range": Case((3, 3), INDEX_TUPLES, (4,)),
        },
    ),
    Record(
        "ScatterElements",
        scatter_elements,
        [
            Case((4, 3), INDEX_TUPLES, (4, 2)),
            Case((4, 4), INDEX_TUPLES * [1, 0], (4, 2), axis=1, reduction="max"),
        ],
        {"the updates must have the shape": Case((4, 3), INDEX_TUPLES, (4, 3))},
        integers=True,
    ),
    reduction("ReduceSum", lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims)),
    reduction("ReduceMean", mean),
    reduction("ReduceProd", lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims)),
    extreme("ReduceMax", np.max, -np.inf),
    extreme("ReduceMin", np.min, np.inf),
    arg_extreme("ArgMax", np.max),
    arg_extreme("ArgMin", np.min),
    filled("Zeros", np.zeros),
    filled("Ones", np.ones),
    of_any_numbers("ZerosLike", np.zeros_like, [Case(X), Case(X, dtype="int32")], ONE_INPUT),
    of_any_numbers("OnesLike", np.ones_like, [Case(X), Case((), dtype="bool")], ONE_INPUT),
    of_any_numbers("Identity", lambda x: x, [Case(X)], ONE_INPUT),
    of_any_numbers("StopGradient", lambda x: x, [Case(X)], ONE_INPUT, stops_gradient=True),
    of_any_numbers("Rank", np.ndim, [Case(X), Case(())], ONE_INPUT),
    of_any_numbers("Size", np.size, [Case(X), Case(())], ONE_INPUT),
    of_any_numbers(
        "Shape",
        lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
        [Case(X), Case(X, start=1, end=-1)],
        {"start must be an integer": Case(X, start=0.5)},
    ),
    of_any_numbers(
        "Print",
        lambda x, *data, message="": x,
        [Case(X), Case((2,), (3,), message="seen")],
        {"message must be a string": Case(X, message=3)},
        call=lambda x, *data, **settings: F.print(x, data, **settings),
    ),
    of_any_numbers(
        "CheckNumerics", lambda x, message="": x, [Case(X), Case((), message="loss")], ONE_INPUT
    ),
    of_any_numbers(
        "Cast",
        lambda x, to: x.astype(to),
        [Case(X, to="int32"), Case(X, to="bool")],
        {"is not a dtype": Case(X, to="real"), "not supported": Case(X, to="complex64")},
    ),
    of_any_numbers(
        "Where",
        np.where,
        [Case(np.array([True, False, True]), X, (4, 1))],
        {"cannot broadcast": Case(np.array([True, False]), X, X)},
    ),
    of_any_numbers(
        "TopK",
        top_k,
        [Case(X, k=2), Case(X, k=4, axis=1, largest=False), Case(X, k=0)],
        {"from 0 to the length 3, not 4": Case(X, k=4), NO_AXIS: Case(X, k=1, axis=3)},
    ),
    of_any_numbers(
        "CumSum",
        cumsum,
        [Case(X), Case(X, axis=-1, exclusive=True), Case(X, exclusive=True, reverse=True)],
        {NO_AXIS: Case(X, axis=3)},
    ),
    of_any_numbers(
        "OneHot",
        one_hot,
        [Case(np.array([0, 2, -1, 3, -4]), depth=3), Case(INDICES, (2,), depth=4, axis=1)],
        {
            "depth cannot be negative": Case(INDICES, depth=-1),
            "[off, on]": Case(INDICES, (3,), depth=2),
            NO_AXIS: Case(INDICES, depth=2, axis=3),
        },
        call=lambda indices, values=None, **settings: F.one_hot(indices, values=values, **settings),
    ),
    of_any_numbers(
        "DynamicPartition",
        lambda x, partitions, num_partitions: [x[partitions == p] for p in range(num_partitions)],
        [
            Case(X, np.int32([2, 0, 2, 2, 0]), num_partitions=3),
            Case((2, 2), INDICES % 2, num_partitions=2),
        ],
        {
            "the partition -1 is not from 0 to 2": Case((2, 2), INDICES, num_partitions=3),
            "must begin with": Case((3, 2), INDICES, num_partitions=3),
            "positive int": Case((2, 2), INDICES, num_partitions=0),
        },
    ),
    of_any_numbers(
        "DynamicStitch",
        stitch,
        [Case(np.int32([6, 1, 1, 0, 2]), np.array([[2, 3], [0, 3]]), (B, 3), (2, 2, 3))],
        {
            "cannot be negative": Case(INDICES, (2, 2)),
            "as many data": Case(INDICES),
            "must be integers": Case((2,), (2,)),
        },
        call=lambda a, b, x, y: F.dynamic_stitch([a, b], [x, y]),
    ),
    of_any_numbers(
        "Gather",
        lambda x, indices, axis=0: x.take(indices, axis),
        [Case(X, INDICES, axis=1), Case((3, B), np.array(-1, np.int32))],
        {"the index 2 is out of range": Case((2,), INDICES), "must be integers": Case(X, (2,))},
    ),
    of_any_numbers("NonZero", lambda x: np.array(x.nonzero()), [Case(X), Case(INDICES)], ONE_INPUT),
    of_any_numbers(
        "Transpose",
        lambda x, perm=None: x.transpose(perm),
        [Case(X), Case(X, perm=(2, 0, 1))],
        {"does not fit": Case(X, perm=(1, 0)), "one axis twice": Case(X, perm=(0, 1, 1))},
    ),
    of_any_numbers(
        "Reshape",
        lambda x, shape: x.reshape([n or x.shape[axis] for axis, n in enumerate(shape)]),
        [Case(X, shape=(-1, 6)), Case(X, shape=(0, 2, 6))],
        {
            "cannot reshape (5, 4, 3) to (7, -1)": Case(X, shape=(7, -1)),
            "names an axis": Case(X, shape=("batch", -1)),
            "not None": Case(X, shape=None),
        },
    ),
    of_any_numbers(
        "Squeeze",
        lambda x, axes=None: x.squeeze(axes),
        [Case((B, 1, 3, 1), axes=(-1,)), Case((1, 3, 1))],
        {"each must be 1": Case(X, axes=1)},
    ),
    of_any_numbers(
        "Unsqueeze",
        lambda x, axes: np.expand_dims(x, axes),
        [Case(X, axes=(0, -1))],
        {"no axis 4": Case(X, axes=4)},
    ),
    of_any_numbers(
        "Broadcast",
        lambda x, shape: x * np.ones(shape, x.dtype),
        [Case((B, 1), shape=(2, 1, 3))],
        {"cannot broadcast": Case(X, shape=(2,)), NEGATIVE: Case(X, shape=(-3,))},
    ),
    of_any_numbers(
        "Slice",
        sliced,
        [
            Case(X, starts=[1, -3], ends=[99, -1]),
            Case(X, starts=[-1], ends=[-99], axes=[1], steps=[-2]),
        ],
        {"step cannot be 0": Case(X, starts=[0], ends=[1], steps=[0])},
    ),
    of_any_numbers(
        "Split",
        split,
        [Case(X, axis=1, sizes=[1, 3]), Case(X, axis=-1, parts=2)],
        {"cannot split a length of 5": Case(X, sizes=[1, 2]), "either sizes": Case(X)},
    ),
    of_any_numbers(
        "Tile",
        lambda x, repeats: np.tile(x, repeats),
        [Case(X, repeats=(2, 1, 3))],
        {"needs 3 repeats": Case(X, repeats=(2,))},
    ),
    of_any_numbers(
        "Concat",
        lambda *inputs, axis=0: np.concatenate(inputs, axis),
        [Case(X, (2, 4, 3)), Case(X, (B, 4, 1), X, axis=-1)],
        {"cannot join (5, 4, 3) with (5, 4)": Case(X, (B, 4)), "cast one": Case((2, 2), INDICES)},
        call=lambda *inputs, **settings: F.concat(inputs, **settings),
    ),
    of_any_numbers(
        "Stack",
        lambda *inputs, axis=0: np.stack(inputs, axis),
        [Case(X, X), Case(X, X, X, axis=-1)],
        {"cannot join": Case((2,), (3,))},
        call=lambda *inputs, **settings: F.stack(inputs, **settings),
    ),
    of_any_numbers(
        "Pad",
        pad,
        [
            Case(X, pads=(1, 0, 2, 0, 1, 1), constant_value=7),
            *(Case((3, 4), pads=(1, 2, 2, 0), mode=mode) for mode in ("reflect", "edge", "wrap")),
        ],
        {"mode": Case((2,), pads=(1, 1), mode="mirror"), "pads": Case(X, pads=(1, 1))},
    ),
    Record(
        "Fill",
        lambda shape, value, dtype="float32": np.full(shape, value, dtype),
        [Case(shape=(2, 3), value=1.5), Case(shape=(4,), value=-2, dtype="int32")],
        {"does not fit": Case(shape=(2,), value=300, dtype="int8"), NEGATIVE: Case(shape=(-1,))},
    ),
    Record(
        "ConstantOfShape",
        lambda shape, value=0.0: np.full(shape, value, np.float32),
        [Case(np.array([2, 3])), Case(np.array([0, 1]), value=1.5)],
        {"a vector of integers": Case((2,)), NEGATIVE: Case(np.array([-1]))},
    ),
    Record(
        "Range",
        arange,
        [Case(start=4), Case(start=9, limit=-2, delta=-3), Case(start=0.5, limit=2, delta=0.25)],
        {"delta cannot be 0": Case(start=0, limit=3, delta=0)},
    ),
    Record(
        "Eye",
        lambda num_rows, num_columns=None, k=0, dtype="f": np.eye(num_rows, num_columns, k, dtype),
        [Case(num_rows=3), Case(num_rows=4, num_columns=3, k=-1, dtype="int32"), Case(num_rows=0)],
        {NEGATIVE: Case(num_rows=-1)},
    ),
    Record(
        "SolveTriangular",
        solve_triangular,
        [
            Case(Drawn((B, 3, 3), 2, 3), (B, 3, 2)),
            Case(Drawn((4, 4), 2, 3), (4,), lower=True),
            Case(Drawn((3, 3), -1, 1), (B, 3, 1), unit_diagonal=True),
        ],
        {"square": Case((2, 3), (2,)), "needs 2 rows": Case((2, 2), (3, 1))},
    ),
    Record(
        "MatMul",
        np.matmul,
        [Case((B, 1, 3, 4), (2, 4, 6)), Case((B, 4), (4,)), Case((B,), (B, 3))],
        {"the inner sizes 3 and 4 differ": Case((2, 3), (4, 2)), "a scalar": Case((), (2,))},
        integers=True,
    ),
]
