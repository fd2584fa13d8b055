"""Fit the polynomials of the special functions, and print the module that holds them.

    python tests/scalar/fit_special.py > serrano_py/scalar/special_coefficients.py

Each interpolates a smooth function that hardly varies, at Chebyshev points and in 40 digits.
"""

import mpmath as mp

mp.mp.dps = 40
ROOT = mp.findroot(mp.digamma, 1.46)


def erfcx_rest(t):
    u = (t + 1) / 2
    x = 4 * u / (1 - u)
    return ((x + 0.5) * mp.erfc(x) * mp.exp(x * x) - 0.5) / u


def quantile_ratio(t):
    w = mp.exp(t + 4.625)
    q = mp.exp(-w) / 4
    return mp.findroot(lambda x: mp.log(mp.ncdf(-x) / q), mp.sqrt(2 * w)) / mp.sqrt(w)


#: What it is, the function, half the width of its interval around 0, and the number of terms.
FITS = {
    "ERFCX_FLOAT32": (
        "((x + 1/2) erfcx(x) - 1/2) / u in 2 u - 1, where u = x / (x + 4)", erfcx_rest, 1, 12
    ),
    "ERFCX_FLOAT64": ("The same, to more digits", erfcx_rest, 1, 24),
    "QUANTILE_TAIL": (
        "-ndtri(q) / sqrt(w) in ln w - 4.625, where w = -ln(4 q)", quantile_ratio, 2, 20
    ),
    "LOG_GAMMA": ("ln gamma(2 + z) / z, for |z| <= 1/2", lambda z: mp.loggamma(2 + z) / z, 0.5, 18),
    "DIGAMMA_NEAR_ROOT": (
        "digamma(root + z) / z, for |z| <= 1/8", lambda z: mp.digamma(ROOT + z) / z, 0.125, 12
    ),
}  # fmt: skip


def interpolate(function, half, terms):
    points = [half * mp.cospi(mp.mpf(2 * k + 1) / (2 * terms)) for k in range(terms)]
    powers = mp.matrix([[x**n for n in range(terms)] for x in points])
    return mp.lu_solve(powers, [function(x) for x in points])


def main():
    print('"""Polynomials, lowest power first. Written by `tests/scalar/fit_special.py`."""\n')
    print("#: The positive root of digamma, as a sum of two floats.")
    print(f"DIGAMMA_ROOT = {float(ROOT), float(ROOT - float(ROOT))}")
    for name, (meaning, function, half, terms) in FITS.items():
        print(f"\n#: {meaning}.\n{name} = (")
        for coefficient in interpolate(function, half, terms):
            print(f"    {float(coefficient)!r},")
        print(")")


if __name__ == "__main__":
    main()
