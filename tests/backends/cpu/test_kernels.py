"""Every kind of kernel against NumPy, at each vector width that a processor may have."""

import dataclasses
import itertools
import sys

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.codegen.target import describe, host
from tests.compiler.checking import (
    assert_close,
    assert_same,
    layer_norm,
    model_of,
    normal,
    open_model_of,
    run,
    softmax,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# LLVM splits or widens a vector that the host has no register for, so any width runs anywhere.
TARGETS = {
    f"{size} bytes": dataclasses.replace(host(), vector_bytes=size, vector_registers=registers)
    for size, registers in [(16, 32), (32, 16), (64, 32)]
}
if host().triple.startswith("x86_64") and sys.platform != "win32":  # which has no float16 routines
    TARGETS["no FMA or F16C"] = describe(host().triple, "x86-64", "")

LENGTHS = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 65, 130]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5, -3.5, 1e-40, 3e38]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


@pytest.fixture(params=TARGETS)
def every_width(request, monkeypatch):
    monkeypatch.setattr(devices, "host", lambda: TARGETS[request.param])


def all_pairs(values, dtype):
    return [each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2)]


@pytest.mark.usefixtures("every_width")
class TestAtEveryWidth:
    @pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 2e-3), ("f4", 1e-5), ("f8", 1e-12)])
    def test_a_formula_with_every_tail(self, dtype, tolerance):
        def formula(x, row, column):
            return np.tanh(x * row) + np.exp(-abs(column))

        model = model_of(formula, *(sr.TensorSpec(s, dtype) for s in [(3, "n"), ["n"], (3, 1)]))
        for n in LENGTHS:
            arrays = [normal(*shape, dtype=dtype) for shape in [(3, n), [n], (3, 1)]]
            assert_close(run(model, *arrays), formula(*arrays), tolerance)

    def test_strided_operands(self):
        def formula(x):
            return x[::-1, ::2] - x[:, ::-2], x.T, x[1:, 1:].T * 2

        model = model_of(formula, ("m", "n"))
        for shape in [(4, 4), (5, 37), (33, 18), (70, 67)]:
            for pair in zip(run(model, normal(*shape)), formula(normal(*shape)), strict=True):
                assert_same(*pair)

    def test_rows_leave_out_the_lanes_beyond_their_end(self):
        model = model_of(lambda x: (F.softmax(x), F.layer_norm(x * 2)), (3, "n"))
        for n in LENGTHS:
            x = normal(3, n) - 200  # a lane of padding would be the maximum
            wide = x.astype(float)
            assert_close(run(model, x), (softmax(wide), layer_norm(wide * 2)), 2e-4)

    @pytest.mark.parametrize("axis", [0, 1])
    def test_reductions(self, axis):
        def reductions(x):
            return tuple(getattr(x, name)(axis) for name in ("sum", "mean", "prod", "max", "min"))

        model = model_of(reductions, ("m", "n"))
        for shape in [(1, 1), (3, 7), (17, 33), (257, 5), (2, 16385), (600, 259)]:
            x = -1 - abs(normal(*shape)) / 1000
            x[-1, -1] = np.nan if x.size > 1 else 2
            assert_close(run(model, x), reductions(x.astype(float)))

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_products_with_an_epilogue(self, dtype):
        specs = [sr.TensorSpec(shape, dtype) for shape in [("m", "k"), ("k", "n"), ["n"]]]
        model = model_of(lambda a, b, c: F.relu(a @ b + c), *specs)
        shapes = itertools.product([0, 1, 2, 5, 7, 13, 50], [0, 1, 9], [0, 1, 7, 25, 49, 100])
        for m, k, n in [*shapes, (3, 2100, 70), (300, 40, 530)]:
            a, b, c = (normal(*shape, dtype=dtype) for shape in [(m, k), (k, n), [n]])
            assert_close(run(model, a, b, c), np.maximum(a.astype(float) @ b + c, 0), 2e-4)

    def test_products_with_packed_and_transposed_sides(self):
        w = normal(19, 53)

        def products(x):
            return x @ w, x @ x.mT, x.mT @ x, w.T @ x.mT

        model = model_of(products, (2, "m", 19))
        for m in (1, 6, 31):
            assert_close(run(model, normal(2, m, 19)), products(normal(2, m, 19).astype(float)))

    def test_attention(self):
        def attention(q, k, v, mask):
            return softmax(q @ k.mT * 0.5 + mask) @ v

        model = model_of(attention, (2, "m", "d"), (2, "n", "d"), (2, "n", "f"), ("m", "n"))
        sizes = [(1, 1, 1, 1), (5, 7, 3, 2), (25, 33, 16, 40), (100, 65, 9, 17), (400, 3, 4, 4)]
        for m, n, d, f in [*sizes, (0, 4, 4, 4), (4, 0, 4, 4), (4, 4, 0, 4), (4, 4, 4, 0)]:
            arrays = [normal(2, m, d), normal(2, n, d, seed=1), normal(2, n, f), normal(m, n)]
            assert_close(run(model, *arrays), attention(*(x.astype(float) for x in arrays)))

    def test_gathers_and_their_gradients(self):
        model = model_of(lambda x, i: x[i], (5, "n"), np.zeros(6, np.int32))
        indices = np.int32([4, -1, 0, 2, 2, -5])
        for n in LENGTHS:
            x, g, expected = normal(5, n), normal(6, n), np.zeros((5, n))
            np.add.at(expected, indices, g)
            outputs, grads = model.grad({"x0": x, "x1": indices}, {"y0": g}, ["x0"])
            assert_same(outputs["y0"], x[indices])
            assert_close(grads["x0"], expected)

    def test_special_values_and_roundings(self):
        def formula(a, b):
            return a / b, np.floor(a), np.ceil(a), np.rint(a), np.sqrt(a), a <= b, a != b, -a

        arrays = all_pairs(SPECIAL, "float32")
        for pair in zip(run(model_of(formula, *arrays), *arrays), formula(*arrays), strict=True):
            assert_same(*pair)

    def test_the_lanes_beyond_the_end_are_no_zero_divisors(self):
        model = open_model_of(lambda a, b: a // b, np.int32([0]), np.int32([0]))
        for n in LENGTHS:
            a, b = np.arange(n, dtype="i4") - 9, np.full(n, -4, "i4")
            assert_same(run(model, a, b), a // b)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_at_the_limits(dtype):
    def formula(a, b):
        return a // b, a % b, a + b, a * b, abs(a), np.maximum(a, b), a < b, ~a

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = all_pairs([low, low + 1, high, 0, 1, 7, *([-1, -7] if low else [])], dtype)
    a, b = a[b != 0], b[b != 0]
    for pair in zip(run(model_of(formula, a, b), a, b), formula(a, b), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floored_division_of_special_values(dtype):
    a, b = all_pairs([*SPECIAL[:-2], 0.1, 7], dtype)
    quotient, remainder = run(model_of(lambda a, b: (a // b, a % b), a, b), a, b)
    np.testing.assert_array_equal(quotient, a // b, strict=True)
    np.testing.assert_array_equal(remainder, a % b, strict=True)


def test_divide_truncates_integers():
    assert_same(
        F.divide(np.int32([7, -7, 7, -7]), np.int32([2, 2, -2, -2])), np.int32([3, -3, -3, 3])
    )


@pytest.mark.parametrize("place", [0, 16, 100_002])
def test_a_zero_divisor_is_an_error_and_the_model_lives_on(place):
    a, b = np.full(100_003, 6), np.full(100_003, 3)
    model = open_model_of(lambda a, b: a // b, a, b)
    with pytest.raises(sr.InputError, match="divided by zero"):
        run(model, a, np.where(np.arange(b.size) == place, 0, b))
    assert_same(run(model, a, b), a // b)


def test_nothing_is_divided_where_there_are_no_elements():
    a, b = np.zeros((3, 0), int), np.zeros((3, 1), int)
    assert run(open_model_of(lambda a, b: a // b, a, b), a, b).shape == (3, 0)


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_index_is_named(index, axis):
    with pytest.raises(sr.InputError, match=f"Gather.*index {index} .*length 5"):
        F.gather(normal(5, 5), np.array([0, index]), axis)


def test_no_index_fits_an_empty_axis():
    with pytest.raises(sr.InputError, match="length 0"):
        F.gather(normal(0, 3), np.array([0]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_float_saturates_in_an_integer(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -0.9])
    assert_same(F.cast(x, dtype), np.array([0, high, low, high, low, 2, 0], dtype))


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 20, 3)])
def test_a_long_sum_does_not_stall(shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(F.reduce_sum(x, [0]), shape[0] * float(x.flat[0]), rtol=2e-7)


def test_a_long_row_and_float16_accumulate_widely():
    x = np.ones(1 << 20, np.float32) / 10
    assert abs(run(model_of(lambda x: x - x.mean(-1, keepdims=True), x), x)).max() == 0
    ones = np.ones(5000, np.float16)
    assert F.reduce_sum(ones) == F.matmul(ones, ones) == 5000


def test_reductions_of_nothing():
    reductions = F.reduce_sum, F.reduce_prod, F.reduce_max, F.reduce_min, F.reduce_mean
    model = model_of(lambda x: tuple(reduce(x, 0) for reduce in reductions), ("n", 2))
    expected = [[value] * 2 for value in (0, 1, -np.inf, np.inf, np.nan)]
    np.testing.assert_array_equal(run(model, normal(0, 2)), expected)


def test_padding_keeps_no_nan_from_an_earlier_run():
    def network(x):
        return softmax(x @ x.T) @ x @ x.T

    model = model_of(network, ("m", "n"))
    assert np.isnan(run(model, np.full((64, 64), np.nan))).all()
    assert_close(run(model, normal(5, 3)), network(normal(5, 3)))


def test_results_do_not_depend_on_the_number_of_threads():
    def network(x):
        return x.sum(), x.sum(0), softmax(x @ x.T) @ x

    x, results = normal(300, 200), []
    for workers in (1, 3):
        with sr.Scheduler(workers) as scheduler:
            results.append(run(model_of(network, x, scheduler=scheduler), x))
    for pair in zip(*results, strict=True):
        assert_same(*pair)
