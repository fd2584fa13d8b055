"""Conversions that the processor has no single instruction for."""

import numpy as np

from tests.compiler.checking import model_of, run


def test_float64_is_rounded_to_float16_once():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves + np.append(halves[1:], 2**16)) / 2
    beside = [np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    x = np.concatenate([halves, ties, *beside, [5e-324, 1e-40, 1e300, np.inf, np.nan]])
    x = np.append(x, -x)
    with np.errstate(over="ignore"):
        want = x.astype(np.float16)
    got = run(model_of(lambda x: x.astype("float16"), x), x)
    np.testing.assert_array_equal(got.view(np.uint16), want.view(np.uint16))
