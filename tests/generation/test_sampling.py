"""The frequencies of sampled tokens, against probabilities worked out by hand."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.generation.sampling import Sampler

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))
PLAIN = {"temperature": 1.0, "top_k": None, "top_p": None, "repetition_penalty": 1.0, "seed": 0}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"repetition_penalty": 2.0}, [1, 1.6, 2, 3]),
        ({"repetition_penalty": 2.0, "temperature": 0}, [0, 0, 0, 1]),
    ],
)
def test_frequencies(settings, weights):
    sampler = Sampler(**PLAIN | settings)
    counts = np.bincount([sampler.choose(LOGITS, [1, 1]) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.divide(weights, sum(weights)), atol=0.03)
    assert ((counts == 0) == np.equal(weights, 0)).all()


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 1.5}, {"top_p": 2}, {"seed": -1}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(sr.InputError, match=next(iter(setting))):
        Sampler(**PLAIN | setting)


def test_nan_is_no_token():
    with pytest.raises(sr.NumericsError):
        Sampler(**PLAIN).choose(LOGITS * np.nan, [])


@pytest.mark.parametrize("top_p", [None, 0.9, 0.3, 0.02])
def test_a_large_vocabulary_against_a_sort(top_p):
    """Half of the logits are -inf, and many are equal: of those, the first rank highest."""
    rng = np.random.default_rng(0)
    logits = np.where(rng.random(1300) < 0.5, rng.standard_normal(1300).round(1) * 2, -np.inf)
    shares, order = np.exp(logits) / np.exp(logits).sum(), np.argsort(-logits, kind="stable")
    if top_p:
        shares[order[1:][shares[order].cumsum()[:-1] >= top_p]] = 0
    sampler = Sampler(**PLAIN | {"top_p": top_p})
    counts = np.bincount([sampler.choose(logits, []) for _ in range(3000)], minlength=1300)
    assert not counts[shares == 0].any()
    for ranked in (order, np.arange(1300)):
        expected = shares[ranked].cumsum() / shares.sum()
        np.testing.assert_allclose(counts[ranked].cumsum() / 3000, expected, atol=0.03)
