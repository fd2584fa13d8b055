"""Check the error bounds of the float32 functions on every float32.

    python -m tests.backends.cpu.sweep [NAME ...]

The exact value is SciPy's or NumPy's in float64. A full sweep takes about a minute a function.
"""

import sys

import numpy as np
from scipy import special

from serrano_py import functions as F

CHUNK = 1 << 17


def ulps(x, got, want):
    return np.abs(got - want) / np.spacing(np.abs(want.astype(np.float32)))


def relative_from_minus_87_to_88(x, got, want):
    ends = np.where(x >= 89, got != np.inf, (x == -np.inf) & (got != 0))
    inside = np.where((x >= -87) & (x <= 88), np.abs(got / want - 1), 0)
    return np.where(ends | ~(got >= 0), np.inf, inside)


def absolute_and_bounded(x, got, want):
    return np.where(np.abs(got) <= 1, np.abs(got - want), np.inf)


#: For each function: the exact one, how its error is measured, and the bound.
BOUNDS = {
    "exp": (np.exp, ulps, 2),
    "expm1": (np.expm1, ulps, 4),
    "log": (np.log, ulps, 4),
    "log1p": (np.log1p, ulps, 4),
    "tanh": (np.tanh, ulps, 4),
    "erf": (special.erf, ulps, 4),
    "sigmoid": (special.expit, ulps, 4),
    "fast_exp": (np.exp, relative_from_minus_87_to_88, 3e-6),
    "fast_tanh": (np.tanh, absolute_and_bounded, 3e-6),
    "fast_erf": (special.erf, absolute_and_bounded, 3e-6),
}


def worst_error(name, x, got=None):
    """The largest error on `x`, among the results that are not the exact one rounded.

    A wrong NaN, infinity or sign of zero counts as infinite. `got` is by default the CPU's result.
    """
    exact, measure, _ = BOUNDS[name]
    got = getattr(F, name)(x) if got is None else got
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64))
        rounded = want.astype(np.float32)
        inexact = np.flatnonzero(got.view(np.uint32) != rounded.view(np.uint32))
        x, got, want, rounded = (each[inexact] for each in (x, got, want, rounded))
        errors = measure(x, got, want)
    if measure is ulps:
        errors[np.isinf(rounded) | (want == 0)] = np.inf
    undefined = np.isnan(want)
    errors[undefined] = np.where(np.isnan(got[undefined]), 0, np.inf)
    return np.inf if np.isnan(errors).any() else errors.max(initial=0)


def main(names):
    failed, first = False, np.arange(CHUNK, dtype=np.uint32)
    for name in names or BOUNDS:
        chunks = (first + np.uint32(start) for start in range(0, 2**32, CHUNK))
        worst = max(worst_error(name, bits.view(np.float32)) for bits in chunks)
        failed |= worst > BOUNDS[name][2]
        print(f"{name}: worst error {worst:.3g}, bound {BOUNDS[name][2]:g}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1:])))
