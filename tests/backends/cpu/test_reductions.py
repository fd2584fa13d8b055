"""The kernels that work along one axis, against NumPy and plain Python."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.reductions import CumProdOperator
from tests.backends.cpu.test_kernels import every_width  # noqa: F401
from tests.compiler.checking import assert_same, model_of, normal, open_model_of, run
from tests.operators.oracles import forbid_numpy_forms

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8"]
#: (outer, length, inner), on both sides of a vector, a chunk, a block of columns and a poll.
SHAPES = [(1, 1, 1), (3, 7, 1), (2, 65, 3), (900, 17, 1), (1, 300, 259), (2, 16400, 1)]
EMPTY = [(0, 3, 2), (2, 3, 0)]
COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    forbid_numpy_forms(monkeypatch)


def awkward(rng, shape, dtype):
    """Values with many ties, among them the ends of the type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0.001, 0.5, 0.999])
    if dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny]
        usual = rng.standard_normal(shape).round(rng.choice([0, 9])).astype(dtype)
    else:
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
        usual = rng.integers(ends[0], ends[1], shape, dtype) >> dtype.type(rng.choice([0, 5]))
    chosen = rng.permutation(np.array(ends, dtype))[: rng.integers(1, len(ends) + 1)]
    is_end = rng.random(shape) < rng.choice([0, 0.01, 0.3, 1])
    return np.where(is_end, rng.choice(chosen, shape), usual)


def extremes(x, axis):
    if isinstance(x, np.ndarray):
        flipped, end = np.flip(x, axis), x.shape[axis] - 1
        return x.argmax(axis), end - flipped.argmin(axis)
    return F.argmax(x, axis, False), F.argmin(x, axis, False, select_last_index=True)


def running(x, axis):
    if not isinstance(x, np.ndarray):
        return F.cumsum(x, axis), CumProdOperator(axis, exclusive=True, reverse=True)(x)
    wide = x.astype(float) if x.dtype.kind == "f" else x
    after = np.cumulative_prod(np.flip(wide, axis), axis=axis, include_initial=True)
    products = np.flip(np.delete(after, -1, axis), axis).astype(x.dtype)
    is_small = x.dtype.kind != "f" and x.itemsize < 4
    return x.cumsum(axis) if is_small else wide.cumsum(axis).astype(x.dtype), products


def first_in_order(x, count, axis, largest):
    """A stable descending order is the ascending one of the mirror image, mirrored."""
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    order = np.flip(x.shape[axis] - 1 - order, axis) if largest else order
    indices = order.take(range(count), axis)
    return np.take_along_axis(x, indices, axis), indices


def assert_all_same(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


def check_lines(dtype, shapes, by_row):
    def function(x):
        ranked = *F.top_k(x, x.shape[1], 1, largest=False), *F.top_k(x, (x.shape[1] + 9) // 10, 1)
        return *extremes(x, 1), *running(x, 1), *ranked

    rng = np.random.default_rng(0)
    model = model_of(function, sr.TensorSpec(("a", "n", 1 if by_row else "b"), dtype))
    for outer, length, inner in shapes:
        x = awkward(rng, (outer, length, 1 if by_row else inner), dtype)
        ranked = first_in_order(x, length, 1, False), first_in_order(x, (length + 9) // 10, 1, True)
        assert_all_same(run(model, x), [*extremes(x, 1), *running(x, 1), *ranked[0], *ranked[1]])


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("by_row", [True, False])
def test_every_width(by_row):
    check_lines("float32", SHAPES + EMPTY, by_row)


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from(DTYPES))
def test_any_type_along_any_axis(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([1, 2, 19]), rng.choice([1, 33]), rng.integers(1, 600)])
    axis, largest = int(rng.integers(-3, 3)), bool(rng.integers(2))
    count = int(rng.choice([0, 1, rng.integers(shape[axis] + 1), shape[axis]]))
    x = awkward(rng, shape, dtype)
    model = model_of(
        lambda x: (*extremes(x, axis), *running(x, axis), *F.top_k(x, count, axis, largest)), x
    )
    expected = *extremes(x, axis), *running(x, axis), *first_in_order(x, count, axis, largest)
    assert_all_same(run(model, x), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_line_of_nothing_but_the_ends_of_its_type(dtype):
    kind = np.dtype(dtype).kind
    limits = np.iinfo(dtype) if kind in "iu" else None
    ends = [limits.min, limits.max] if limits else [0, 1] if kind == "b" else [-np.inf, np.nan]
    x = np.array([[ends[0]] * 37, [ends[1]] * 37, [*ends[::-1] * 18, 0]], dtype)
    model = model_of(lambda x: (*extremes(x, 1), *F.top_k(x, 3)), x)
    assert_all_same(run(model, x), [*extremes(x, 1), *first_in_order(x, 3, 1, True)])


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_line_that_is_in_order_or_in_reverse(repeats):
    x = np.arange(-2500, 2500, dtype=np.float32) // repeats
    for count, largest in itertools.product([1, 40, x.size], [True, False]):
        assert_all_same(F.top_k(x, count, 0, largest), first_in_order(x, count, 0, largest))


def test_running_totals_of_nothing():
    for shape in [(2, 0), (0, 2)]:
        assert F.cumsum(normal(*shape), 1, exclusive=True, reverse=True).shape == shape


def test_a_long_running_sum_is_rounded_once():
    x = np.full(1 << 21, 0.1, np.float32)
    assert_same(F.cumsum(x), (np.arange(1, x.size + 1) * float(x[0])).astype(np.float32))


def scattered(data, indices, updates, reduction):
    result = data.copy()
    for place, update in zip(map(tuple, indices), updates, strict=True):
        result[place] = update if reduction == "none" else COMBINE[reduction](result[place], update)
    return result


@settings(max_examples=20)
@given(
    st.integers(0, 2**32),
    st.sampled_from([each for each in DTYPES if each != "f2"]),
    st.sampled_from(["none", *COMBINE]),
)
def test_updates_take_effect_in_order(seed, dtype, reduction):
    rng = np.random.default_rng(seed)
    shape, depth = (3, 4, int(rng.choice([1, 5, 70]))), rng.integers(4)
    indices = rng.integers(-np.array(shape), shape, (rng.choice([0, 1, 30]), 3))[:, :depth]
    data, updates = (awkward(rng, s, dtype) for s in (shape, (len(indices), *shape[depth:])))
    got = F.scatter_nd(data, indices, updates, reduction)
    np.testing.assert_array_equal(got, scattered(data, indices, updates, reduction), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_the_mean_of_integers_is_exact_and_rounds_down(dtype):
    rng = np.random.default_rng(0)
    data, updates, indices = awkward(rng, 9, dtype), awkward(rng, 50, dtype), np.arange(50) % 8
    terms = [[x, *updates[indices == place].tolist()] for place, x in enumerate(data.tolist())]
    got = F.scatter_nd(data, indices[:, None], updates, "mean")
    assert got.tolist() == [sum(each) // len(each) for each in terms]


@pytest.mark.parametrize(("depth", "inner"), [(1, 0), (1, 1), (1, 70), (2, 0), (2, 3)])
def test_a_bad_index_of_a_scatter_is_named(depth, inner):
    indices = np.array([[0, 0], [-6, 0]])[:, :depth]
    with pytest.raises(sr.InputError, match=r"ScatterND.*index -6 .*length 5"):
        F.scatter_nd(normal(5, 2, inner), indices, normal(2, *(5, 2, inner)[depth:]))


@pytest.mark.parametrize(("dtype", "bad"), [("int8", -1), ("int64", 300), ("uint64", 2**64 - 1)])
def test_a_class_is_checked_to_the_last(dtype, bad):
    x = (np.arange(5000) % 100).astype(dtype)
    model = open_model_of(CheckedClassOperator(300, "label"), x)
    assert_same(run(model, x), x.astype(int))
    x[-1] = bad
    with pytest.raises(sr.InputError, match=f"label {min(bad, 2**63 - 1)} is not from 0 to 299"):
        run(model, x)


def test_what_is_composed_of_them_needs_no_numpy():
    def function(x, labels):
        loss = F.softmax_cross_entropy(x, labels).sum() + F.top_k(x, 2)[0].sum()
        places = F.range(F.shape(x)[0])
        return sr.gradients(loss, [x])[0], np.searchsorted(np.sort(x[0]), x[1]), places

    x, labels = normal(4, 9), np.array([0, 8, 3, 3])
    _, found, places = run(model_of(function, ("n", 9), sr.TensorSpec(["n"], int)), x, labels)
    assert_all_same([found, places], [np.searchsorted(np.sort(x[0]), x[1]), np.arange(4)])


def test_results_do_not_depend_on_the_number_of_threads():
    def function(x, indices):
        added = F.scatter_elements(x, indices, x, 1, "add")
        return *extremes(x, 0), *running(x, 1), *F.top_k(x, 9), added

    x, results = normal(600, 300).round(1), []
    indices = np.random.default_rng(0).integers(0, 5, x.shape)
    for workers in (1, 3):
        with sr.Scheduler(workers) as scheduler:
            results.append(run(model_of(function, x, indices, scheduler=scheduler), x, indices))
    assert_all_same(*results)
