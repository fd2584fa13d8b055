"""The exact zeros of a real signal's spectrum, whose signs decide a phase of pi or of -pi."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import normal
from tests.onnx_io.families.nodes import Case, fixed

LENGTHS = [7, 20, 382]  # the last has a large prime factor, and so another algorithm


def real_bins(spectrum, length):
    """The imaginary parts of the first bin, and of the middle one if there is one."""
    return spectrum[..., [0] if length % 2 else [0, length // 2], 1]


@pytest.mark.parametrize("onesided", [True, False])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_real_bins_of_an_stft_have_an_imaginary_part_of_plus_zero(length, onesided):
    spectrum = F.stft(normal(2, 3 * length, 1), normal(length), 5, onesided=onesided)
    parts = real_bins(spectrum, length)
    assert not parts.any()
    assert not np.signbit(parts).any()


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("length", [1, 2, *LENGTHS])
def test_a_dft_of_a_real_signal_is_the_plain_sum_and_exactly_symmetric(length, inverse):
    x = normal(3, 20, 1)
    case = Case("DFT", 17, x, fixed(length), axis=1, inverse=inverse)
    spectrum = sr.load(case.model).run(case.feeds)["y0"]
    turns = np.outer(np.arange(min(length, 20)), np.arange(length)) / length
    waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    z = spectrum[..., 0] + 1j * spectrum[..., 1]
    np.testing.assert_allclose(z, x[:, :length, 0] @ waves, atol=1e-5)
    np.testing.assert_array_equal(z, z[:, -np.arange(length)].conj())


@pytest.mark.parametrize("onesided", [True, False])
def test_the_phases_of_an_stft_are_pytorchs(onesided):
    torch = pytest.importorskip("torch")
    x, window = normal(2, 400) - 1, np.hanning(21)[:20].astype("float32")
    given = {"window": torch.tensor(window), "center": False, "onesided": onesided}
    expected = torch.stft(torch.tensor(x), 20, 5, **given, return_complex=True).mT.angle()
    spectrum = F.stft(x[..., None], window, 5, onesided=onesided)
    np.testing.assert_allclose(np.arctan2(spectrum[..., 1], spectrum[..., 0]), expected, atol=1e-3)
