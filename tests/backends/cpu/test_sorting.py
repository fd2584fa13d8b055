"""Sorting and searching, against NumPy's stable sort, down to the bits of each zero and NaN."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.backends.cpu import routines
from serrano_py.backends.cpu.sorting import merge_sort, sort
from serrano_py.codegen.target import host
from tests.backends.cpu.test_reductions import DTYPES, awkward, first_in_order
from tests.compiler.checking import assert_same, model_of, normal, open_model_of, run
from tests.operators.oracles import forbid_numpy_forms

#: On both sides of a vector, a block, the limits of the kernel for columns, and a run.
ROWS = [(0, 3), (3, 0), (1, 1), (35, 2), (19, 16), (3, 17), (2, 128), (3, 300), (2, 32769)]
COLUMNS = [(0, 3, 2), (2, 3, 0), (2, 0, 2), (3, 5, 2), (2, 70, 3), (2, 300, 19), (1, 40000, 2)]


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    forbid_numpy_forms(monkeypatch)


@pytest.fixture
def launched(monkeypatch):
    """The names of the routines that get launches from now on."""
    names, launch = set(), routines.Emitter.launch

    def note(step, call, **sizes):
        names.add(call.routine.__name__)
        launch(step, call, **sizes)

    monkeypatch.setattr(routines.Emitter, "launch", note)
    return names


def check(dtype, shapes, largest=False, seed=0):
    rng = np.random.default_rng(seed)
    spec = sr.TensorSpec([None] * len(shapes[0]), dtype)
    model = model_of(lambda x: F.top_k(x, x.shape[1], 1, largest), spec)
    for shape in shapes:
        x = awkward(rng, shape, dtype)
        for got, want in zip(run(model, x), first_in_order(x, shape[1], 1, largest), strict=True):
            assert (got.shape, got.dtype, got.tobytes()) == (want.shape, want.dtype, want.tobytes())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("largest", [False, True])
def test_every_type_in_either_direction(dtype, largest):
    check(dtype, ROWS * 2, largest)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "f2", "f4", "f8"])
def test_lines_that_are_not_rows(dtype):
    check(dtype, COLUMNS * 2)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_width(vector_bytes, registers, dtype, monkeypatch):
    target = dataclasses.replace(host(), vector_bytes=vector_bytes, vector_registers=registers)
    monkeypatch.setattr(devices, "host", lambda: target)
    check(dtype, [(2, length) for length in range(70)] + ROWS, seed=1)


@pytest.mark.parametrize("dtype", ["i4", "i8", "f4"])
@pytest.mark.parametrize("workers", [1, 3])
def test_many_runs_in_any_order(dtype, workers):
    rising = np.arange(170_001) - 9000
    mixed = np.random.default_rng(0).permutation(rising)
    x = np.stack([rising, -rising, rising * 0, rising % 3, mixed, mixed // 50_000]).astype(dtype)
    assert merge_sort.count_runs(rising.size) == 6
    with sr.Scheduler(workers) as scheduler:
        values, order = run(
            model_of(lambda x: (np.sort(x), x.argsort()), x, scheduler=scheduler), x
        )
    assert_same(values, np.sort(x, stable=True))
    assert_same(order, x.argsort(stable=True))


def test_indices_that_do_not_fit_beside_their_keys(monkeypatch):
    monkeypatch.setattr(sort, "PACKED_INDICES", 0)
    check("f4", ROWS)


def test_bfloat16():
    x = awkward(np.random.default_rng(3), 500, "f4").astype(ml_dtypes.bfloat16)
    order = x.astype("f4").argsort(stable=True)
    values, indices = run(model_of(lambda x: (np.sort(x), x.argsort()), x), x)
    assert_same(indices, order)
    assert_same(values.astype("f4"), x[order].astype("f4"))


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [
        ((999, 5), 1, {"sort_columns"}),
        ((999, 50), 0, {"sort_columns"}),
        ((5, 999), 1, {"sort_runs"}),
        ((99_999,), 0, {"sort_runs", "find_cuts", "merge_pieces"}),
    ],
)
def test_the_shape_chooses_the_kernels(shape, axis, kernels, launched):
    model_of(lambda x: np.sort(x, axis), sr.TensorSpec(shape, "int32"))
    assert launched == kernels


def test_a_sort_finds_no_indices(monkeypatch):
    asked, lower = [], sort.Encoding.of
    monkeypatch.setattr(sort.Encoding, "of", lambda *args: asked.append(lower(*args)) or asked[-1])
    model_of(lambda x: (np.median(x), np.partition(x, 3)), ("n",))
    assert {encoding.gives_indices for encoding in asked} == {False}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_is_numpys(dtype, side, launched):
    rng, empty = np.random.default_rng(0), np.empty(0, dtype)
    model = open_model_of(lambda a, v: np.searchsorted(a, v, side), empty, empty)
    assert "search" in launched
    assert "sort_runs" not in launched
    for length, count in [(0, 3), (5, 0), (1, 1), (2, 9), (7, 64), (8, 65), (1000, 9999)] * 2:
        both = awkward(rng, length + count, dtype)
        a, v = np.sort(both[:length], stable=True), rng.permutation(both)[:count]
        assert_same(run(model, a, v), np.searchsorted(a, v, side))


def test_a_loop_sorts_and_searches_without_python():
    def step(total, x):
        return total + np.sort(x) * np.searchsorted(np.sort(x), total), x.argsort()

    xs, total = normal(9, 40), np.zeros(40)
    model = model_of(lambda xs: F.scan(step, xs[0].astype(float) * 0, xs), xs)
    for x in xs:
        total, _ = step(total, x)
    got, orders = run(model, xs)
    np.testing.assert_allclose(got, total)
    assert_same(orders, xs.argsort())


@pytest.mark.parametrize("bins", [[np.nan], [np.nan, 1], [np.nan, 1, -1]])
def test_bins_that_begin_with_nan(bins):
    x, bins = np.array([-2, 0, 2, np.nan]), np.array(bins)
    assert_same(run(open_model_of(np.digitize, x, bins), x, bins), np.digitize(x, bins))
