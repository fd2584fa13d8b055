"""`np.convolve` and `np.correlate`, across the lengths at which their kernel changes its way."""

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import model_of, normal, open_model_of, run
from tests.operators.oracles import assert_gradients, forbid_numpy_forms

MODES = ["full", "same", "valid"]
LENGTHS = [(1, 1), (700, 3), (4, 700), (600, 64), (300, 299), (2500, 1100), (40_000, 39_990)]


def both(mode):
    return lambda a, v: (np.convolve(a, v, mode), np.correlate(a, v, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint8", "bool"])
def test_whole_numbers_give_exactly_numpys_sums(mode, dtype, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    rng, model = np.random.default_rng(0), open_model_of(both(mode), *np.ones((2, 1), dtype))
    for lengths in LENGTHS if mode == "valid" else LENGTHS[:-1]:
        a, v = (rng.integers(-2, 3, length).astype(dtype) for length in lengths)
        for got, wanted in zip(run(model, a, v), both(mode)(a, v), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("lengths", [(500, 5), (500, 200)])
def test_an_infinite_tap_reaches_only_the_results_that_it_is_a_term_of(lengths):
    a, v = np.ones(lengths[0]), np.ones(lengths[1])
    v[3] = np.inf
    np.testing.assert_array_equal(run(model_of(np.convolve, a, v), a, v), np.convolve(a, v))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lengths", [(9, 4), (3, 8)])
def test_gradients_to_second_order(mode, lengths):
    a, v = (normal(length, dtype="float64") / 2 for length in lengths)
    assert_gradients(lambda a, v: np.correlate(a, v, mode), a, v, open_axes=[0])


@pytest.mark.parametrize("mode", MODES)
def test_onnxruntime_runs_the_saved_form(mode, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model_of(both(mode), ("m",), ("n",)).save(path := tmp_path / "model.onnx")
    session, loaded = onnxruntime.InferenceSession(path), sr.load(path)
    for a, v in [(normal(9), normal(4)), (normal(3), normal(8))]:
        v[0] = np.inf
        for results in (session.run(None, {"x0": a, "x1": v}), run(loaded, a, v)):
            np.testing.assert_allclose(results, both(mode)(a, v), atol=1e-5)
