"""The native FFT against NumPy's, for every form of a transform and every kind of radix."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators.signals import DFTOperator
from tests.compiler.checking import assert_same, model_of, normal, run
from tests.operators.oracles import forbid_numpy_forms

LENGTHS = [1, 2, 3, 6, 16, 77, 400, 512]


def numbers(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided", "reference"),
    [
        (1, False, True, np.fft.rfft),
        (2, True, True, np.fft.irfft),
        (1, False, False, np.fft.fft),
        (2, False, False, np.fft.fft),
        (1, True, False, np.fft.ifft),
        (2, True, False, np.fft.ifft),
    ],
)
def test_a_dft_crops_or_pads_any_axis(length, parts, inverse, onesided, reference, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x = normal(11, 45, 2, parts, dtype="float64")
    for axis in (1, -2):
        y = DFTOperator(length, axis, inverse, onesided)(x)
        np.testing.assert_allclose(numbers(y), reference(numbers(x), length, axis % 4), atol=1e-12)


@pytest.mark.parametrize("length", [1 << 14, 9000, 3**9])
@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (1, "float64")])
def test_a_long_complex_signal_takes_four_steps(length, axis, dtype, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x = np.moveaxis(normal(length + 5, 3, 2, dtype=dtype), 0, axis).copy()
    wanted = np.fft.fft(numbers(x.astype(float)), length, axis)
    y = DFTOperator(length, axis, False, False)(x)
    np.testing.assert_allclose(numbers(y), wanted, np.finfo(dtype).eps, 1e-12)


def test_an_open_length_has_a_kernel_where_it_is_a_power_of_two():
    model = model_of(DFTOperator(None, 0, False, False), sr.TensorSpec([None, 2], "float64"))
    for length in (12, 16, 20, 64):
        x = normal(length, 2, dtype="float64")
        with pytest.MonkeyPatch.context() as monkeypatch:
            if length in (16, 64):
                forbid_numpy_forms(monkeypatch)
            np.testing.assert_allclose(numbers(run(model, x)), np.fft.fft(numbers(x)), atol=1e-12)


@pytest.mark.parametrize(("length", "step"), [(9, 20), (58, 1), (256, 64)])
@pytest.mark.parametrize(("parts", "dtype"), [(1, "float32"), (2, "float32"), (1, "float16")])
def test_an_stft_is_the_rounded_transform_of_each_frame(length, step, parts, dtype, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x, window = normal(3, 3000, parts, dtype=dtype), normal(length, dtype=dtype)
    frames = np.lib.stride_tricks.sliding_window_view(numbers(x.astype(float)), length, 1)
    wanted = np.fft.fft(frames[:, ::step] * window)
    y = F.stft(x, window, step, onesided=False)
    assert y.dtype == dtype
    np.testing.assert_allclose(numbers(y.astype(float)), wanted, np.finfo(dtype).eps, 1e-12)


def test_a_frame_depends_on_no_other():
    x, window = normal(2, 640, 1), normal(32)
    x[0, 70], x[1, 5] = np.nan, np.inf
    together = F.stft(x, window, 32)
    alone = np.stack([F.stft(frame, window, 32) for frame in x.reshape(40, 1, 32, 1)])
    assert_same(together.reshape(alone.shape), alone)
    assert np.argwhere(~np.isfinite(together).all((2, 3))).tolist() == [[0, 2], [1, 0]]


def test_silence_has_a_phase_of_zero_and_no_signal_has_no_spectrum():
    assert_same(F.stft(np.zeros((1, 24, 1)), -np.ones(24), 1), np.zeros((1, 1, 13, 2)))
    assert F.stft(np.zeros((0, 24, 1)), np.ones(8), 8).shape == (0, 3, 5, 2)


@pytest.mark.parametrize("length", [37, 40_000, None])
def test_numpy_takes_the_other_lengths_in_tiles(length):
    x = normal(3, 5, 9000, 1, dtype="float64")
    model = model_of(DFTOperator(length, 2, False, True), sr.TensorSpec([None] * 3 + [1], x.dtype))
    np.testing.assert_allclose(numbers(run(model, x)), np.fft.rfft(x[..., 0], length), atol=1e-9)
