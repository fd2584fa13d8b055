"""Stacks of a few columns, which formulas and slices see through."""

import numpy as np
import pytest

import serrano_py as sr


def spin(y):
    return np.stack([y[..., 1] * y[..., 2], -y[..., 0], y[..., 0] - y[..., -1]], -1)


def midpoint(y):
    return y + 0.1 * spin(y + 0.05 * spin(y))


@pytest.mark.parametrize(
    "program",
    [
        lambda y: midpoint(midpoint(y)),
        lambda y: spin(y) * np.arange(3) + y[..., :1] - y[0],
        lambda y: np.where(spin(y) > y, 1, spin(y).astype("int32"))[..., 2],
        lambda y: spin(y)[..., ::-1][..., 0] + spin(y)[..., ::-3][..., 0],
        lambda y: spin(y)[:1, :, 1] * spin(y)[..., 1:].sum(-1),
        lambda y: (spin(y) + np.ones((2, 1, 1, 1))) / (2 * spin(y)).max(-1, keepdims=True),
    ],
)
def test_it_is_what_numpy_gives(program):
    rng, compiled = np.random.default_rng(0), sr.jit(program)
    for rows in 100, 77:
        y = rng.standard_normal((2, rows, 3))
        np.testing.assert_allclose(compiled(y), program(y), rtol=1e-12, strict=True)
