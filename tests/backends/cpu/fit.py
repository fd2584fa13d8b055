"""Fit the polynomials of the float32 kernels, and print the module that holds them.

    python tests/backends/cpu/fit.py > serrano_py/backends/cpu/coefficients.py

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


FITS["FAST_EXP"] = ("e ** r = p(r)", (np.exp, lambda r: np.exp(-r), -HALF_LN2, HALF_LN2, 4))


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


RATIOS = {"FAST_TANH": (np.tanh, 7, 3, 3), "FAST_ERF": (erf, 3.45, 5, 3)}


def show(name, meaning, coefficients):
    print(f"\n#: {meaning}\n{name} = (")
    for coefficient in coefficients.astype(np.float32):
        print(f"    {float(f'{coefficient:.9g}')!r},")
    print(")")


def main():
    print(
        '"""Polynomials for float32, lowest power first. Written by `tests/backends/cpu/fit.py`."""'
    )
    for name, (meaning, arguments) in FITS.items():
        show(name, meaning, minimax(*arguments))
    for name, arguments in RATIOS.items():
        p, q = odd_ratio(*arguments)
        show(
            f"{name}_P", f"{name[5:].lower()}(x) = x p(x ** 2) / q(x ** 2), up to {arguments[1]}", p
        )
        show(f"{name}_Q", "its q", q)


if __name__ == "__main__":
    main()
