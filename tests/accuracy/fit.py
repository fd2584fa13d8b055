"""Fit the polynomials of the float32 kernels, and print the module that holds them.

    python tests/accuracy/fit.py > serrano_py/backends/cpu/coefficients.py

Each is a weighted minimax fit, found by Lawson's reweighting of least squares. The weight turns
the polynomial's error into the relative error of the function that it is part of.
"""

import math

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
HALF_LN2 = 0.3468  # with a margin for the rounding of the quotient that picks the power of two


def minimax(function, weight, low, high, degree):
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 4002)[1:-1])
    basis = np.vander(x, degree + 1, increasing=True) * weight(x)[:, None]
    wanted, emphasis = function(x) * weight(x), np.ones_like(x)
    for _ in range(300):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        emphasis *= np.abs(basis @ coefficients - wanted) + 1e-30
        emphasis /= emphasis.sum()
    return coefficients


def exp_tail(r):
    return (np.expm1(r) - r) / r**2


FITS = {
    "EXP": (
        "e ** r = 1 + r + r ** 2 p(r)",
        (exp_tail, lambda r: r**2 / np.exp(r), -HALF_LN2, HALF_LN2, 4),
    ),
    "EXPM1": (
        "e ** r - 1 = r + r ** 2 p(r)",
        (exp_tail, lambda r: r**2 / np.abs(np.expm1(r)), -HALF_LN2, HALF_LN2, 4),
    ),
    "LOG": (
        "ln(1 + f) = f + f ** 2 p(f)",
        (
            lambda f: (np.log1p(f) - f) / f**2,
            lambda f: f**2 / np.abs(np.log1p(f)),
            -0.293,
            0.4143,
            7,
        ),
    ),
    "ERF_NEAR": (
        "erf(x) = x + x p(x ** 2), for x up to 1",
        (lambda s: erf(s**0.5) / s**0.5 - 1, lambda s: s**0.5 / erf(s**0.5), 0, 1, 5),
    ),
    "ERF_FAR": (
        "erf(x) = 1 - e ** p(x - 1), for x from 1 to 4",
        (lambda t: np.log(erfc(t + 1)), lambda t: erfc(t + 1) + 1e-6, 0, 3, 6),
    ),
}


def main():
    print('"""Polynomials for float32, lowest power first. Written by `tests/accuracy/fit.py`."""')
    for name, (meaning, arguments) in FITS.items():
        print(f"\n#: {meaning}\n{name} = (")
        for coefficient in minimax(*arguments).astype(np.float32):
            print(f"    {float(f'{coefficient:.9g}')!r},")
        print(")")


if __name__ == "__main__":
    main()
