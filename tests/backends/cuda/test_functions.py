"""Traced functions on a device, against the plain ones on NumPy arrays."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.random_updates import Program
from tests.operators.oracles import forbid_numpy_forms
from tests.staging.plain import assert_same, normal

GPU = sr.ComputationMode.GPU


def relax(u, rate):
    u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    u[1:, 0] = u[:-1, 0]
    return u.sum(0)


def test_a_function_of_host_arrays_runs_on_the_device(gpu, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    compiled = sr.jit(relax, mode=GPU)
    for rows, rate in [(9, 0.25), (12, 0.5), (7, 0.125)]:
        ours, theirs = normal(rows, 4), normal(rows, 4)
        assert_same(compiled(ours, rate), relax(theirs, rate))
        assert_same(ours, theirs)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1::2, ::-1]], ids=["dense", "strided"])
def test_a_write_reaches_an_argument_on_the_device(gpu, index):
    compiled = sr.jit(relax)
    for rows in (9, 12, 12):
        ours = gpu.put(theirs := normal(rows, 4))
        assert_same(compiled(ours[index], 0.25).get(), relax(theirs[index], 0.25))
        assert_same(ours.get(), theirs)


def test_a_written_argument_may_not_overlap_another(gpu):
    def add(x, y):
        x += y

    x = gpu.put(normal(8))
    with pytest.raises(sr.InputError, match="overlaps another"):
        sr.jit(add)(x[1:], x[:-1])


def test_transforms_and_scalar_results_stay_on_the_device(gpu):
    def energy(x):
        return (np.sin(x) ** 2).sum()

    x = normal(3, 5)
    value, slope = sr.value_and_grad(energy)(gpu.put(x))
    assert_same(value.get(), np.asarray(energy(x)))
    assert_same(slope.get(), np.sin(2 * x))
    assert_same(sr.vmap(energy)(gpu.put(x)).get(), (np.sin(x) ** 2).sum(1))


def test_a_complex_argument_has_to_be_on_the_host(gpu):
    def turn(z):
        z *= 1j
        return z + abs(z)

    ours, theirs = normal(3, 5) + 1j, normal(3, 5) + 1j
    assert_same(sr.jit(turn, mode=GPU)(ours), turn(theirs))
    assert_same(ours, theirs)
    with pytest.raises(sr.InputError, match="on a GPU cannot be complex"):
        sr.jit(turn)(gpu.put(ours))


def test_a_complex_result_of_real_arrays_on_the_device(gpu):
    x = normal(3, 8)
    assert_same(sr.jit(lambda x: np.fft.rfft(x))(gpu.put(x)).get(), np.fft.rfft(x))
    assert_same(sr.jit(lambda x: np.exp(1j * x).sum())(gpu.put(x)).get()[()], np.exp(1j * x).sum())


def test_a_python_number_comes_back_as_one(gpu):
    compiled = sr.jit(lambda x, n: (x * n, n + 1, x.shape[0]))
    for n in (2, 3, 5):
        assert_same(compiled(gpu.put(normal(n)), n)[1:], (n + 1, n))


def test_a_seed_draws_the_same_numbers_on_each_device(gpu):
    def draw(seed):
        return F.random_integers((50,), -5, 2**40, seed=seed)

    assert_same(sr.jit(draw, mode=GPU)(np.array(3)), sr.jit(draw)(np.array(3)))


@pytest.mark.parametrize("seed", range(3))
def test_random_updates(gpu, seed):
    program, arrays = Program(seed, True), [*(normal(6, 6, seed=k) for k in range(3)), np.array(1)]
    results = sr.jit(program)(*map(gpu.put, arrays))
    assert_same([y.get() for y in results], [*map(np.asarray, program(*arrays))])
