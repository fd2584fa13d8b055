"""The common ufuncs of `scipy.special`, as formulas. SciPy itself is never imported.

Poles, infinities and NaN give SciPy's results, except that `betaln` of a NaN is always NaN, and
that a result at the edge of float64's range may be finite or nonzero where SciPy's is not.
"""

import math
import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from serrano_py.core.dtypes import FLOAT64
from serrano_py.operators import activations, transcendental
from serrano_py.scalar import gamma, gaussian
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import guided
from serrano_py.scalar.expression import Scalar, polynomial, where
from serrano_py.scalar.special_coefficients import QUANTILE_TAIL

Formula: TypeAlias = Callable[..., Scalar]


def is_known(ufunc: np.ufunc) -> bool:
    """Whether it is SciPy's, and in `FORMULAS`. Whoever holds one of those has imported SciPy."""
    name = ufunc.__name__
    return name in FORMULAS and getattr(sys.modules.get("scipy.special"), name, None) is ufunc


def _in_float64(formula: Formula) -> Formula:
    """For a formula whose terms cancel, so that float32 would keep too few digits."""
    return lambda *elements: formula(*(x.astype(FLOAT64) for x in elements))


def _logit(x: Scalar) -> Scalar:
    # Near 1/2 the odds are near 1, and what they exceed 1 by has more digits than they do.
    y = where(x < 0.25, p.log(x / (1 - x)), p.log1p((2 * x - 1) / (1 - x)))
    return guided(y, [x], lambda y, x: [1 / (x * (1 - x))])


def _ratio(x: Scalar, y: Scalar) -> Scalar:
    """The slope of x ln y by y, which is 0 all along x = 0."""
    return x / where((x == 0) & (y == 0), 1, y)


def _times_log(log: Formula, shift: int) -> Formula:
    """x * log(y), which is 0 where x is. `log(y)` is the logarithm of `y + shift`."""

    def formula(x: Scalar, y: Scalar) -> Scalar:
        product = where((x == 0) & (y == y), 0, x * log(y))
        return guided(product, [x, y], lambda _, x, y: [log(y), _ratio(x, y + shift)])

    return formula


def _entr(x: Scalar) -> Scalar:
    y = where(x < 0, -math.inf, where(x == 0, 0, -x * p.log(x)))
    return guided(y, [x], lambda y, x: [-1 - p.log(x)])


def _log_of_ratio(x: Scalar, y: Scalar) -> Scalar:
    """ln(x / y), also where the quotient is near 1 or out of range."""
    ratio = x / y
    is_in_range = (ratio > float(np.finfo(x.dtype).smallest_normal)) & (ratio < math.inf)
    log = where(ratio < 0.5, p.log(ratio), p.log1p((x - y) / y))
    log = where(is_in_range, log, p.log(x) - p.log(y))
    return guided(log, [x, y], lambda _, x, y: [1 / x, -1 / y])


def _rel_entr(x: Scalar, y: Scalar) -> Scalar:
    edge = where((x == 0) & (y >= 0), x.dtype.type(0), math.inf)
    is_at_edge = ((x <= 0) | (y <= 0)) & (x == x) & (y == y)
    value = where(is_at_edge, edge, x * _log_of_ratio(x, y))
    return guided(value, [x, y], lambda _, x, y: [1 + _log_of_ratio(x, y), -_ratio(x, y)])


def _exprel(x: Scalar) -> Scalar:
    """(e ** x - 1) / x. Near 0 it is Taylor's series, whose derivatives do not cancel."""
    is_near = abs(x) < 1
    near = polynomial(where(is_near, x, 0), [1 / math.factorial(n) for n in range(1, 21)])
    far = where(is_near, 1, x)
    half = p.expm1(far / 2)  # e ** x overflows before the quotient does
    return where(is_near, near, where(x == math.inf, x, half / far * (half + 2)))


def _ndtri(q: Scalar) -> Scalar:
    """sqrt(2) erfinv(2 q - 1). The lower tail goes far beyond erfinv's, and has its own fit."""
    smaller = p.minimum(q, 1 - q)
    is_far = smaller < 2**-24
    w = -p.log(4 * where(is_far, smaller, q * (1 - q)))
    far = where(smaller == 0, math.inf, p.sqrt(w) * polynomial(p.log(w) - 4.625, QUANTILE_TAIL))
    near = (2 * q - 1) * math.sqrt(2) * transcendental.erf_inv_ratio(w)
    y = where(is_far, where(q < 0.5, -far, far), near)
    return guided(y, [q], lambda y, q: [math.sqrt(2 * math.pi) * p.exp(0.5 * y * y)])


#: By the ufunc's own name, which for `digamma` is `psi`.
FORMULAS: dict[str, Formula] = {
    "betaln": _in_float64(gamma.betaln),
    "entr": _entr,
    "erf": p.erf,
    "erfc": gaussian.erfc,
    "erfinv": transcendental.ErfInvOperator(),
    "expit": activations.SigmoidOperator(),
    "exprel": _exprel,
    "gamma": _in_float64(gamma.gamma),
    "gammaln": _in_float64(gamma.gammaln),
    "log_expit": activations.LogSigmoidOperator(),
    "log_ndtr": gaussian.log_ndtr,
    "logit": _logit,
    "ndtr": gaussian.ndtr,
    "ndtri": _ndtri,
    "psi": _in_float64(gamma.digamma),
    "rel_entr": _rel_entr,
    "xlog1py": _times_log(p.log1p, 1),
    "xlogy": _times_log(p.log, 0),
}
