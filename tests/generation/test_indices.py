"""Index arithmetic against the same arithmetic on every value of the indices."""

import itertools

import numpy as np
import pytest

from serrano_py.core import sizes
from serrano_py.core.sizes import of_atom
from serrano_py.generation import indices
from serrano_py.generation.indices import NEW, PAST

P, N = of_atom(PAST), of_atom(NEW)


def value(x, numbers):
    return sizes.substitute(x, numbers)


def test_what_is_shown_of_a_polynomial_holds_for_all_indices():
    i, head = indices.index(0, N), indices.index(1, 3)
    key = indices.index(2, P + i + 1)
    everywhere = [
        {PAST: p, NEW: n, i.atom: a, head.atom: b, key.atom: c}
        for p, n in itertools.product(range(1, 4), repeat=2)
        for a, b in itertools.product(range(n), range(3))
        for c in range(p + a + 1)
    ]
    rng, shown = np.random.default_rng(0), 0
    for _ in range(150):
        parts = [1, P, N, i, head, key, (3 * i + head) // 2]
        x = sum(int(n) * part for n, part in zip(rng.choice([-1, 0, 1, 3], 7), parts, strict=True))
        divisor = [2, 6, N][rng.integers(3)]
        quotient, is_nonnegative = indices.quotient(x, divisor), indices.is_nonnegative(x)
        shown += is_nonnegative and not sizes.is_nonnegative(x)
        for numbers in everywhere[:: 1 if is_nonnegative else 7]:
            assert value(x, numbers) >= 0 or not is_nonnegative
            assert value(quotient, numbers) == value(x, numbers) // value(divisor, numbers)
    assert shown > 10


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((1, N, 6), (N, 2, 1, 3)),
        ((N, 6), (1, 2 * N, 3)),
        ((2, N, P + N), (2 * N, P + N)),
        ((6, 2), (3, 4)),
    ],
)
def test_a_reshape_moves_elements_as_numpy_does(old, new):
    for old_dims, new_dims in [(old, new), (new, old)]:
        lengths = {PAST: 1, NEW: 3}
        source = np.arange(value(sizes.product(old), lengths))
        source = source.reshape([value(n, lengths) for n in old_dims])
        reshaped = source.reshape([value(n, lengths) for n in new_dims])
        for position, element in np.ndenumerate(reshaped):
            numbers = lengths | dict(indices.binding(indices.indices(new_dims), position))
            found = [value(x, numbers) for x in indices.reshaped(new_dims, old_dims)]
            assert source[tuple(found)] == element
