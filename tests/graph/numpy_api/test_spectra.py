"""A fixed number of Jacobi's sweeps is enough, for hard matrices too."""

import numpy as np
import pytest

from tests.compiler.checking import assert_close, model_of, normal, run


def hard_matrices(side):
    """Symmetric ones: with random, graded, repeated and vanishing eigenvalues."""
    basis = np.linalg.qr(normal(side, side, dtype="float64")).Q
    index = np.arange(side)
    spectra = [normal(side), 10.0 ** (-14 * index / side), index % 3 - 1, index == 0, 0 * index]
    return np.stack([*((basis * values) @ basis.T for values in spectra), np.eye(side)])


@pytest.mark.parametrize("side", [1, 2, 5, 24])
def test_the_factors_are_orthogonal_and_give_the_matrix_back(side):
    a = hard_matrices(side)
    b = a @ np.linalg.qr(normal(side, side, dtype="float64", seed=1)).Q
    model = model_of(lambda a, b: (*np.linalg.eigh(a), *np.linalg.svd(b)), a, b)
    values, vectors, u, s, vh = run(model, a, b)
    assert_close((values, s), (np.linalg.eigvalsh(a), np.linalg.svdvals(b)), 1e-13)
    assert_close(((vectors * values[:, None]) @ vectors.mT, (u * s[:, None]) @ vh), (a, b), 1e-13)
    for factor in (vectors, u, vh):
        assert_close(factor @ factor.mT, np.broadcast_to(np.eye(side), a.shape), 1e-13)
