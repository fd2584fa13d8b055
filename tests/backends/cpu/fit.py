"""Fit the polynomials of the kernels, and print the module that holds them.

    python tests/backends/cpu/fit.py > serrano_py/backends/cpu/mathematics/coefficients.py

Each is a weighted minimax fit, found by Lawson's reweighting of least squares. The weight turns
the polynomial's error into the relative error of the function that it is part of.
"""

import math

import numpy as np
from mpmath import mp

mp.prec = 256
HALF_LN2 = 0.3468  # with a margin for the rounding of the quotient that picks the power of two
QUARTER_PI = 0.792  # with a margin for the tail, which has no say in the choice of the quadrant
RATIO = 0.1716  # the largest f / (f + 2) that a logarithm meets


def minimax(function, weight, low, high, degree):
    """Each round fits what the last one left, so the result is as exact as float64 can hold."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 4002)[1:-1])
    points = np.array([mp.mpf(each) for each in x])
    exact, weights = np.vectorize(function)(points), np.vectorize(weight)(points).astype(float)
    basis = np.vander(x, degree + 1, increasing=True) * weights[:, None]
    scale, found = np.abs(basis).max(0), np.full(degree + 1, mp.zero)
    for _ in range(2):
        left = (exact - np.polyval(found[::-1], points)).astype(float)
        found = found + lawson(basis / scale, left * weights) / scale
    return found.astype(float)


def lawson(basis, wanted):
    emphasis = np.ones_like(wanted)
    for _ in range(300):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=1e-15)[0]
        emphasis *= np.abs(basis @ coefficients - wanted) + 1e-30
        emphasis /= emphasis.sum()
    return coefficients


def exp_tail(whole, degree):
    """p with e ** r = 1 + r + r ** 2 p(r), for the least error relative to `whole`."""
    return minimax(
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(whole(r)),
        -HALF_LN2,
        HALF_LN2,
        degree,
    )


def of_square(tail, weight, limit, degree):
    """p with tail(x) = p(x ** 2), for x up to the limit."""
    return minimax(lambda s: tail(s**0.5), lambda s: weight(s**0.5), 0, limit**2, degree)


def odd_tail(function, limit, degree):
    """p with function(x) = x + x ** 3 p(x ** 2)."""
    return of_square(
        lambda x: (function(x) - x) / x**3, lambda x: x**3 / function(x), limit, degree
    )


def erf_near(degree):
    return of_square(lambda x: mp.erf(x) / x - 1, lambda x: x / mp.erf(x), 1, degree)


def erf_far(end, least_weight, degree):
    return minimax(
        lambda t: mp.log(mp.erfc(t + 1)),
        lambda t: mp.erfc(t + 1) + least_weight,
        0,
        end - 1,
        degree,
    )


def pieces(number, *widths):
    """Floats with so many bits each, whose sum is nearly the number."""
    found = []
    for width in widths:
        with mp.workprec(width):
            found.append(+number)
        number -= found[-1]
    return np.array(found, float)


def odd_ratio(function, limit, above, below):
    """p and q with function(x) = x p(x ** 2) / q(x ** 2), and q(0) = 1.

    The fit is linear once it is multiplied by q, and dividing by the last q takes that back out.
    It aims a little low, so that roundings never take it past 1.
    """
    x = limit * np.sin(np.linspace(0, np.pi / 2, 4001)[1:])
    y, powers = function(x) * (1 - 5e-7), np.vander(x * x, max(above, below) + 1, increasing=True)
    basis = np.hstack([powers[:, : above + 1] * x[:, None], -powers[:, 1 : below + 1] * y[:, None]])
    scale, emphasis, denominator = np.abs(basis).max(0), np.ones_like(x), np.ones_like(x)
    for _ in range(400):
        root = np.sqrt(emphasis) / denominator
        found = np.linalg.lstsq(basis / scale * root[:, None], y * root, rcond=None)[0] / scale
        p, q = found[: above + 1], np.append(1, found[above + 1 :])
        denominator = powers[:, : below + 1] @ q
        emphasis *= np.abs(x * (powers[:, : above + 1] @ p) / denominator - y) ** 0.5 + 1e-30
        emphasis /= emphasis.sum()
    return p, q


def tables():
    """Each table's name, meaning and numbers: one array, or one for float32 and one for float64."""
    single, ln2 = np.float32, mp.log(2)
    yield (
        "LN2",
        "ln 2 in two pieces. The first one's product with any exponent is exact",
        (single(pieces(ln2, 9, 24)), pieces(ln2, 40, 53)),
    )
    yield "EXP", "e ** r = 1 + r + r ** 2 p(r)", (single(exp_tail(mp.exp, 4)), exp_tail(mp.exp, 9))
    yield (
        "EXPM1",
        "e ** r - 1 = r + r ** 2 p(r)",
        (single(exp_tail(mp.expm1, 4)), exp_tail(mp.expm1, 10)),
    )
    yield "ERF_NEAR", "erf(x) = x + x p(x ** 2), up to 1", (single(erf_near(5)), erf_near(11))
    yield (
        "ERF_FAR",
        "erf(x) = 1 - e ** p(x - 1), from 1 on",
        (single(erf_far(4, 1e-6, 6)), erf_far(6, 1e-15, 15)),
    )
    log = minimax(
        lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / abs(mp.log1p(f)), -0.293, 0.4143, 7
    )
    yield "LOG", "ln(1 + f) = f + f ** 2 p(f), in float32", single(log)
    yield (
        "LOG_BY_RATIO",
        "ln(1 + f) = f - s f + s ** 3 p(s ** 2), with s = f / (f + 2), in float64",
        2 * odd_tail(mp.atanh, RATIO, 6),
    )
    yield (
        "POWER_LOG2",
        "log2(1 + f) = s p(s ** 2), with that s",
        of_square(lambda s: 2 * mp.atanh(s) / s / ln2, lambda s: s / mp.atanh(s), RATIO, 4),
    )
    yield (
        "POWER_EXP2",
        "2 ** r = 1 + r p(r)",
        minimax(lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, 5),
    )
    yield (
        "POWER_LOG",
        "ln(1 + f) = 2 s + 2 s ** 3 / 3 + s ** 5 p(s ** 2), with that s, in float64",
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5, lambda s: s**4, RATIO, 6),
    )
    yield "TWO_OVER_PI", "2 / pi in pieces of 29 bits", pieces(2 / mp.pi, *[29] * 7)
    yield "HALF_PI", "pi / 2 in pieces of 26 bits, and the rest", pieces(mp.pi / 2, *[26] * 4, 53)
    cos = of_square(lambda r: (mp.cos(r) - 1) / r**2, lambda r: r**2 / mp.cos(r), QUARTER_PI, 3)
    yield "COS", "cos(r) = 1 + r ** 2 p(r ** 2), up to pi / 4, in float32", single(cos)
    yield (
        "COS_TAIL",
        "cos(r) = 1 - r ** 2 / 2 + r ** 4 p(r ** 2), up to pi / 4, in float64",
        of_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4, lambda r: r**4, QUARTER_PI, 5),
    )
    yield (
        "TAN",
        "tan(x) = x + x ** 3 p(x ** 2), up to pi / 4, in float32",
        single(odd_tail(mp.tan, QUARTER_PI, 5)),
    )
    for name, limits, narrow, wide in [
        ("sin", "pi / 4", (QUARTER_PI, 2), (QUARTER_PI, 5)),
        ("asin", "1 / 2", (0.5, 4), (0.5, 11)),
        ("atan", "1 in float32 and 1 / 2 in float64", (1, 7), (0.5, 11)),
    ]:
        function = getattr(mp, name)
        meaning = f"{name}(x) = x + x ** 3 p(x ** 2), up to {limits}"
        yield (
            name.upper(),
            meaning,
            (single(odd_tail(function, *narrow)), odd_tail(function, *wide)),
        )
    fast_exp = minimax(mp.exp, lambda r: mp.exp(-r), -HALF_LN2, HALF_LN2, 4)
    yield "FAST_EXP", "e ** r = p(r)", single(fast_exp)
    for name, limit, *degrees in [("tanh", 7, 3, 3), ("erf", 3.45, 5, 3)]:
        p, q = odd_ratio(np.vectorize(getattr(math, name)), limit, *degrees)
        meaning = f"{name}(x) = x p(x ** 2) / q(x ** 2), up to {limit}"
        yield f"FAST_{name.upper()}_P", meaning, single(p)
        yield f"FAST_{name.upper()}_Q", "its q", single(q)


def literal(numbers, indent=""):
    if isinstance(numbers, tuple):
        entries = (f"    {each.dtype.name.upper()}: {literal(each, '    ')},\n" for each in numbers)
        return "{\n" + "".join(entries) + "}"
    digits = 9 if numbers.dtype == np.float32 else 17
    lines = (f"{indent}    {float(f'{number:.{digits}g}')!r},\n" for number in numbers)
    return f"(\n{''.join(lines)}{indent})"


def main():
    print('"""Polynomials, lowest power first. Written by `tests/backends/cpu/fit.py`."""')
    print("\nfrom serrano_py.core.dtypes import FLOAT32, FLOAT64")
    for name, meaning, numbers in tables():
        print(f"\n#: {meaning}\n{name} = {literal(numbers)}")


if __name__ == "__main__":
    main()
