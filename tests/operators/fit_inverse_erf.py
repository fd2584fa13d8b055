"""Fit the polynomials of ErfInv, and print the module that holds them.

    python tests/operators/fit_inverse_erf.py > serrano_py/operators/erf_inv_coefficients.py

With w = -ln(1 - x ** 2), erfinv(x) / x is smooth from the centre to the last float below 1, and
in t = ln(1 + w / 4) one polynomial covers all of that. Least squares of the relative error at
Chebyshev points is close to the minimax fit, and averages the roundings of the reference away.
"""

import math

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcinv, erfinv

#: The largest t, the degree, and the digits to print.
FITS = {"FLOAT32": (1.625, 13, 9), "FLOAT64": (2.3125, 41, 17)}


def ratio(t):
    w = 4 * np.expm1(t)
    x = np.sqrt(-np.expm1(-w))
    return np.where(x < 0.7, erfinv(x), erfcinv(np.exp(-w) / (1 + x))) / x


def fit(half, degree):
    t = half * (1 + np.cos(np.linspace(0, math.pi, 8002)[1:-1]))
    u, wanted = t.astype(np.longdouble) / half - 1, ratio(t)
    series = np.zeros(degree + 1, np.longdouble)
    for _ in range(3):  # the later rounds remove the rounding errors of the solver
        residual = (wanted - chebyshev.chebval(u, series)).astype(float)
        series += chebyshev.chebfit(u.astype(float), residual, degree, w=1 / wanted)
    return chebyshev.cheb2poly(series) / np.longdouble(half) ** np.arange(degree + 1)


def main():
    print('"""erfinv(x) / x as a polynomial. Written by `tests/operators/fit_inverse_erf.py`.\n')
    print("Each pair is a centre c, and the coefficients, lowest power first, in t - c.\n" + '"""')
    for name, (end, degree, digits) in FITS.items():
        print(f"\n{name} = (\n    {end / 2},\n    (")
        for coefficient in fit(end / 2, degree):
            print(f"        {float(f'{coefficient:.{digits}g}')!r},")
        print("    ),\n)")


if __name__ == "__main__":
    main()
