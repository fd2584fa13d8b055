"""Check the error bounds of the functions of vectors.

    python -m tests.backends.cpu.sweep [--float64] [--baseline] [--every N] [NAME ...]

A float32 function is run on every float32, against SciPy's or NumPy's in float64, which takes a
minute or a few. pow gets every base, each with one random exponent. A float64 function is run on a
random sample, against mpmath.
"""

import argparse
import sys

import numpy as np
from mpmath import mp
from scipy import special

from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.codegen.target import describe, host

CHUNK = 1 << 16
FLOAT64_SAMPLES = 300_000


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
    "sinh": (np.sinh, ulps, 4),
    "cosh": (np.cosh, ulps, 4),
    "tanh": (np.tanh, ulps, 4),
    "asinh": (np.arcsinh, ulps, 4),
    "acosh": (np.arccosh, ulps, 4),
    "atanh": (np.arctanh, ulps, 4),
    "erf": (special.erf, ulps, 4),
    "sigmoid": (special.expit, ulps, 4),
    "sin": (np.sin, ulps, 2),
    "cos": (np.cos, ulps, 2),
    "tan": (np.tan, ulps, 4),
    "asin": (np.arcsin, ulps, 4),
    "acos": (np.arccos, ulps, 2),
    "atan": (np.arctan, ulps, 2),
    "pow": (np.power, ulps, 0.6),
    "fast_exp": (np.exp, relative_from_minus_87_to_88, 3e-6),
    "fast_tanh": (np.tanh, absolute_and_bounded, 3e-6),
    "fast_erf": (special.erf, absolute_and_bounded, 3e-6),
}
#: The bounds in float64.
IN_FLOAT64 = {
    **{name: bound for name, (_, measure, bound) in BOUNDS.items() if measure is ulps},
    **dict.fromkeys(["sin", "cos", "pow"], 1),
}
del IN_FLOAT64["sigmoid"]
#: f(-x) / f(x). The exact function is most of a sweep's time, and this spares it half the inputs.
PARITY = {
    **dict.fromkeys(["sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "erf"], -1),
    **dict.fromkeys(["cos", "cosh"], 1),
}
#: Outside these limits the result is NaN, which NumPy is slow to find.
DOMAINS = {
    **dict.fromkeys(["asin", "acos", "atanh"], (-1, 1)),
    "log": (0, np.inf),
    "log1p": (-1, np.inf),
    "acosh": (1, np.inf),
}


def baseline():
    """The oldest processor of the host's family. On x86 it has no fused multiply-add."""
    triple = host().triple
    return describe(triple, "x86-64" if triple.startswith("x86") else "generic", "")


def differ(a, b):
    """Where two arrays do not have the same bits, unless both have a NaN."""
    return (a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")) & ((a == a) | (b == b))


@np.errstate(all="ignore")
def arguments_for(name, x):
    """pow's exponents take each base anywhere from 0 to infinity. A negative base's are whole."""
    if name != "pow":
        return (x,)
    limits = np.finfo(x.dtype)
    low, high = limits.minexp - limits.nmant - 4, limits.maxexp + 3
    y = np.random.default_rng(x[:1].view(np.uint32)).random(x.shape, x.dtype) * (high - low) + low
    y /= np.log2(np.abs(x))
    return x, np.where(x < 0, np.rint(y), y)


@np.errstate(all="ignore")
def worst_error(name, x, got=None):
    """The largest error on float32s, among the results that are not the exact one rounded.

    A wrong NaN, infinity or sign of zero counts as infinite. `got` is by default the CPU's result.
    """
    exact, measure, _ = BOUNDS[name]
    arguments = arguments_for(name, x)
    got = getattr(F, name)(*arguments) if got is None else got
    low, high = DOMAINS.get(name, (-np.inf, np.inf))
    if (x > high).all() or (x < low).all():
        return 0 if np.isnan(got).all() else np.inf
    want = exact(*(each.astype(np.float64) for each in arguments))
    rounded = want.astype(np.float32)
    inexact = np.flatnonzero(differ(got, rounded))
    x, got, want, rounded = (each[inexact] for each in (x, got, want, rounded))
    errors = measure(x, got, want)
    if measure is ulps:
        errors[np.isinf(rounded) | (want == 0)] = np.inf
    return np.inf if np.isnan(errors).any() or np.isnan(want).any() else errors.max(initial=0)


@np.errstate(invalid="ignore")
def sweep(name, every):
    """The largest error on every so many float32s."""
    worst, function = 0, getattr(F, name)
    steps = np.arange(CHUNK, dtype=np.uint32) * np.uint32(every)
    for start in range(0, 2**31 if name in PARITY else 2**32, CHUNK * every):
        x, got = (steps + np.uint32(start)).view(np.float32), None
        if name in PARITY:
            got = function(x)
            if differ(function(-x), got if PARITY[name] == 1 else -got).any():
                return np.inf
        worst = max(worst, worst_error(name, x, got))
    return worst


def float64_sample(count):
    """Any bits; sizes near 1, and very near; multiples of pi / 2; the range of exp; the ends."""
    rng, share = np.random.default_rng(0), count // 7
    ends = [0, 5e-324, 1e-310, 1, 709.78, 709.79, 710.47, 710.48, 745.1, 745.2, 1.79e308, np.inf]
    sizes = np.concatenate(
        [
            rng.integers(0, 0x7FF << 52, share).view(np.float64),
            2 ** rng.uniform(-64, 64, share),
            1 + rng.uniform(-1, 1, share) * 2 ** rng.uniform(-52, 0, share),
            np.rint(2 ** rng.uniform(0, 28, share)) * (np.pi / 2),
            *(rng.uniform(0, most, share) for most in (1.5, 7, 750)),
        ]
    )
    signed = sizes * rng.choice([-1, 1], sizes.size)
    return np.concatenate([signed, ends, -np.array(ends), [np.nan]])


@np.errstate(all="ignore")
@mp.workprec(100)
def worst_float64_error(name, x, got=None):
    """In ULP. Zeros, infinities and NaNs must be NumPy's or SciPy's."""
    arguments = arguments_for(name, x)
    got, rough = getattr(F, name)(*arguments) if got is None else got, BOUNDS[name][0](*arguments)
    ordinary = np.isfinite(arguments).all(0) & np.isfinite(rough) & (rough != 0)
    if differ(got, rough)[~ordinary].any() or not np.isfinite(got[ordinary]).all():
        return np.inf
    exact = map(
        getattr(mp, name.replace("pow", "power")), *(a[ordinary].tolist() for a in arguments)
    )
    pairs = zip(got[ordinary].tolist(), exact, strict=True)
    return float(max(abs(ours - want) / np.spacing(abs(float(want))) for ours, want in pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--baseline", action="store_true", help=baseline.__doc__)
    parser.add_argument("--every", type=int, default=1, help="take one input in so many")
    options, failed = parser.parse_args(), False
    if options.baseline:
        target = baseline()
        devices.host = lambda: target
    for name in options.names or (IN_FLOAT64 if options.float64 else BOUNDS):
        if options.float64:
            worst = worst_float64_error(name, float64_sample(FLOAT64_SAMPLES // options.every))
        else:
            worst = sweep(name, options.every)
        bound = IN_FLOAT64[name] if options.float64 else BOUNDS[name][2]
        failed |= worst > bound
        print(f"{name}: worst error {worst:.3g}, bound {bound:g}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(int(main()))
