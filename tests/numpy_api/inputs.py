"""Seeded matrices of four columns, of the kinds that random normal numbers never are.

Algorithms branch at zeros, ties and exact symmetries, and compositions spread a NaN or overflow
where NumPy does not. A matrix of normal numbers reaches none of that.
"""

import numpy as np

_rng = np.random.default_rng(0)


def _whole(rows):
    """Small whole numbers. Their sums and products are exact in any order, and many are tied."""
    return _rng.integers(-3, 4, (rows, 4)).astype(float)


def _scattered(values, count):
    """A matrix of six rows, with `values` in turn at `count` random places."""
    x = _whole(6)
    x.flat[_rng.choice(x.size, count, replace=False)] = np.resize(values, count)
    return x


def _limits(dtype):
    """The ends of an integer type and their neighbours, among small numbers."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([[high, 1, low, 2], [low, high - 1, 0, high], [3, low + 1, high, 1]], dtype)


#: Finite and of ordinary size, so that differences can stand for derivatives.
STRUCTURED = {
    "normal": _rng.standard_normal((5, 4)),
    "identity": np.eye(4),
    "triangular": np.triu(_rng.integers(1, 5, (4, 4))).astype(float),
    "rotation": np.array([[0.6, -0.8, 0, 0], [0.8, 0.6, 0, 0], [0, 0, 0, -1], [0, 0, 1, 0]]),
    "singular": _whole(4)[:, :2] @ _whole(2),
    "constant": np.full((3, 4), 2.0),
    "sorted": np.arange(-6, 14).reshape(5, 4) / 4,
    "ties": _whole(4)[[0, 1, 0, 2, 3]],
    "zeros": np.zeros((4, 4)),
    "one row": _rng.standard_normal((1, 4)),
}

NAN, INF = np.nan, np.inf
SPECIAL = {
    "signed zeros": _scattered([-0.0, 0.0, -0.0], 18),
    "one NaN": np.where(np.arange(24).reshape(6, 4) == 8, NAN, _whole(6)),
    "scattered NaN": _scattered([NAN], 6),
    "lines of NaN": np.array([[1, NAN, 2, 0], [NAN, NAN, 1, -1], [NAN] * 4, [3, NAN, 0, 2]]),
    "only NaN": np.full((3, 4), NAN),
    "one infinity": np.where(np.arange(24).reshape(6, 4) == 8, INF, _whole(6)),
    "infinities": np.array([[-0.0, INF, -INF, 1], [INF, INF, 0, -0.0], [2, -INF, -INF, 1]]),
    "NaN and infinities": _scattered([INF, NAN, -INF], 7),
    "no rows": np.zeros((0, 4)),
}

#: Scaled by powers of two, so that only overflow and underflow tell them from small numbers.
EXTREME = {
    "squares overflow": _whole(5) * 2.0**600,
    "squares underflow": _whole(5) * 2.0**-600,
    "subnormal": _whole(5) * 2.0**-1040,
}

_SMALL = np.array([[1, 2, 3, 1], [3, 0, 2, 2], [0, 1, 1, 4]])
TYPED = {
    **{dtype: _SMALL.astype(dtype) for dtype in ["float64", "float16", "int8", "uint16"]},
    "bool": _SMALL > 1,
    **{f"limits of {dtype}": _limits(dtype) for dtype in ["int8", "uint8", "int64", "uint64"]},
}
