"""Scatters that threads share, against NumPy's `ufunc.at`, which takes updates in their order."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu import scatter
from tests.backends.cpu.test_sorting import launched, only_kernels  # noqa: F401
from tests.compiler.checking import (
    assert_same,
    kinds_of_steps,
    model_of,
    normal,
    open_model_of,
    run,
)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("inner", [1, 7, 70, 300])
@pytest.mark.parametrize("reduction", ["add", "none"])
def test_bands_of_rows_take_their_updates_in_order(workers, inner, reduction):
    data, updates = normal(101, inner), normal(3001, inner)
    indices = np.random.default_rng(0).integers(-101, 101, (3001, 1))
    expected = data.copy()
    if reduction == "add":
        np.add.at(expected, indices[:, 0], updates)
    else:
        expected[indices[:, 0]] = updates
    arrays = data, indices, updates
    with sr.Scheduler(workers) as scheduler:
        model = model_of(lambda *xs: F.scatter_nd(*xs, reduction), *arrays, scheduler=scheduler)
        assert_same(run(model, *arrays), expected)


def test_each_thread_gets_a_band_of_a_large_scatter():
    assert scatter._count_bands(units=1, count=3001, width=70, workers=3) == 3


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_integers_are_added_in_several_tables(dtype, launched):  # noqa: F811
    rng = np.random.default_rng(0)
    data, updates = (rng.integers(0, 100, size).astype(dtype) for size in (37, 200_003))
    indices = rng.integers(-37, 37, updates.size).astype("int16")
    model = open_model_of(lambda *xs: F.scatter_elements(*xs, 0, "add"), data, indices, updates)
    assert "add_tables" in launched
    for count in (0, 5, updates.size):
        expected = data.copy()
        np.add.at(expected, indices[:count], updates[:count])
        assert_same(run(model, data, indices[:count], updates[:count]), expected)


@pytest.mark.parametrize(("dtype", "bad"), [("i1", -6), ("u1", 5), ("i8", -(2**63)), ("u8", 2**63)])
@pytest.mark.parametrize("place", [0, 3, 1030])
def test_a_bad_index_is_found_wherever_it_is(dtype, bad, place):
    indices = np.zeros(1031, dtype)
    indices[place] = bad
    with pytest.raises(sr.InputError, match=f"index {min(bad, 2**63 - 1)} is out of range"):
        F.scatter_elements(normal(5), indices, normal(1031), 0, "add")


def test_bytes_are_counted_as_they_come(launched):  # noqa: F811
    x = np.random.default_rng(0).integers(0, 256, 200_000, np.uint8)
    model = model_of(lambda x: np.bincount(x, minlength=256), x)
    assert_same(run(model, x), np.bincount(x))
    assert launched == {"tiles", "count_in_table", "add_tables"}
    assert len(kinds_of_steps(model, x)) == 1
