"""`scipy.special` on symbols, against SciPy, and against mpmath where SciPy has fewer digits."""

import subprocess
import sys

import mpmath as mp
import numpy as np
import onnxruntime
import pytest
from scipy import special

import serrano_py as sr
from serrano_py.compiler.lowering import Lowering
from serrano_py.numpy_api.special import FORMULAS
from tests.compiler.checking import model_of, run

RNG = np.random.default_rng(0)
EDGES = [-np.inf, -20, -3, -2.5, -2, -1, -0.5, -0.0, 0, 0.25, 0.5, 1, 1.5, 2, 8, np.inf, np.nan]
SIZES = 10 ** RNG.uniform(-37, 37, 2000)
SWEEP = np.concatenate(
    [
        *(RNG.uniform(-end, end, 2000) for end in (1, 3, 10, 40, 160)),
        *(SIZES, -SIZES, 10 ** RNG.uniform(-300, 300, 2000), 1 - 10 ** RNG.uniform(-16, 0, 2000)),
        np.arange(-100, 100) / 2,
    ]
)


def log_gamma(x):
    return mp.loggamma(x).real


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


REALS, SHARES = [-30, -2.5, -1, -1e-3, 0, 0.3, 1, 6], [1e-9, 0.1, 0.25, 0.5, 0.9]
NO_POLES = [-20.3, -2.5, -0.5, -0.1, 1e-3, 0.5, 1, 1.4616, 1.5, 2, 8, 40]
PAIRS = [(0.5, 0.5), (1, 2), (3, 0.1), (20, 8)]
#: Each function in mpmath, and where to differentiate it. The points include those between cases.
EXACT = {
    "betaln": (lambda a, b: log_gamma(a) + log_gamma(b) - log_gamma(a + b), [*PAIRS, (-1.5, 4)]),
    "entr": (lambda x: -x * mp.log(x), SHARES),
    "erf": (mp.erf, REALS),
    "erfc": (mp.erfc, REALS),
    "erfinv": (mp.erfinv, [-0.9, 0, 0.5]),
    "expit": (mp.sigmoid, REALS),
    "exprel": (lambda x: mp.expm1(x) / x if x else 1, REALS),
    "gamma": (mp.gamma, NO_POLES),
    "gammaln": (log_gamma, NO_POLES),
    "log_expit": (lambda x: mp.log(mp.sigmoid(x)), REALS),
    "log_ndtr": (log_ndtr, [-1000, *REALS]),
    "logit": (lambda x: mp.log(x / (1 - x)), SHARES),
    "ndtr": (mp.ncdf, REALS),
    "ndtri": (lambda q: mp.sqrt(2) * mp.erfinv(2 * q - 1), SHARES),
    "psi": (mp.digamma, NO_POLES),
    "rel_entr": (lambda x, y: x * mp.log(x / y), PAIRS),
    "xlog1py": (lambda x, y: x * mp.log1p(y), [*PAIRS, (0, 2), (2, 0)]),
    "xlogy": (lambda x, y: x * mp.log(y), [*PAIRS, (0, 2)]),
}
each_function = pytest.mark.parametrize("name", FORMULAS)


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setattr(Lowering, "_call_forward", lambda _, op, *__: pytest.fail(f"{op}: Python"))
    with np.errstate(all="ignore"):
        yield


def call(function, *arrays):
    return run(model_of(function, *arrays), *arrays)


def operands(name, dtype, sweep=SWEEP):
    if getattr(special, name).nin == 1:
        return [np.concatenate([sweep, EDGES]).astype(dtype)]
    edges = EDGES
    if name == "betaln":  # SciPy's loses digits on large operands, and ignores a NaN at a pole
        sweep, edges = sweep[abs(sweep) < 10], EDGES[:-1]
    pairs = zip([sweep, np.roll(sweep, 999)], np.meshgrid(edges, edges), strict=True)
    return [np.concatenate([x, grid.ravel()]).astype(dtype) for x, grid in pairs]


@each_function
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values(name, dtype):
    function, arrays = getattr(special, name), operands(name, dtype)
    expected = function(*(x.astype("float64") for x in arrays)).astype(dtype)
    rtol, atol = 4 * np.finfo(dtype).eps, 4 * np.finfo(dtype).smallest_normal
    if dtype == "float64":
        # These allow for SciPy's own errors. The next test is stricter.
        rtol = {"psi": 1e-10, "ndtr": 5e-13, "log_ndtr": 5e-13}.get(name, 1e-13)
        atol = 1e-13 if name in ("betaln", "gammaln") else atol
    np.testing.assert_allclose(call(function, *arrays), expected, rtol, atol, strict=True)


def test_only_a_whole_number_cancels_a_pole_of_betaln():
    a, b = np.array([-3.0, -3, -710, -3]), np.array([1e-20, 2, 1e-300, 0])
    np.testing.assert_allclose(call(special.betaln, a, b), special.betaln(a, b))


def around(root):
    return root + RNG.uniform(-0.9, 0.9, 100) ** 7


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("erfc", [RNG.uniform(0, 26, 100)]),
        ("ndtr", [RNG.uniform(-37, 0, 100)]),
        ("log_ndtr", [RNG.uniform(-100, 37, 100)]),
        ("gammaln", [np.concatenate([around(1), around(2)])]),
        ("gamma", [np.append(RNG.uniform(-170, 171, 100), -172 + 1e-9)]),
        ("psi", [np.concatenate([around(1.4616321449683622), around(-6)])]),
        ("betaln", 10 ** RNG.uniform(-12, 12, (2, 100))),
        ("exprel", [np.array([712.0])]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tails_and_roots_keep_their_digits(name, arrays):
    with mp.workdps(50):
        expected = [float(EXACT[name][0](*map(mp.mpf, xs))) for xs in zip(*arrays, strict=True)]
    np.testing.assert_allclose(call(getattr(special, name), *arrays), expected, 2e-14)


def test_factorials_are_exact():
    n = np.arange(1, 17)
    assert call(special.gamma, n + 1).tolist() == np.cumprod(n).tolist()


@each_function
def test_dtypes_are_scipys(name):
    function, graph = getattr(special, name), sr.Graph()
    for dtype in ("bool", "int8", "int32", "float16", "float32"):
        x, ones = graph.input(dtype, ("n",), dtype), np.ones(1, dtype)
        for rest in [[]] if function.nin == 1 else [[2], [2.0], [ones], [np.ones(1)]]:
            assert function(x, *rest).dtype == function(ones, *rest).dtype
    assert function(*[x.shape[0]] * function.nin).dtype == function(*[3] * function.nin).dtype


@each_function
def test_first_and_second_derivatives(name):
    function, (exact, points) = getattr(special, name), EXACT[name]
    points = np.array(points, float).reshape(-1, function.nin)

    def derivatives(*xs):
        first = sr.gradients(function(*xs), xs)
        return *first, *(second for each in first for second in sr.gradients(each, xs))

    units = np.eye(function.nin, dtype=int)
    orders = [*units, *(a + b for a in units for b in units)]
    for order, actual in zip(orders, call(derivatives, *points.T), strict=True):
        with mp.workdps(40):
            expected = [float(mp.diff(exact, xs, order.tolist())) for xs in points.tolist()]
        np.testing.assert_allclose(actual, expected, 1e-11, 1e-14, err_msg=f"{order}")


def test_higher_derivatives_of_gammaln_are_polygamma():
    def fourth(x):
        y = special.gammaln(x)
        for _ in range(4):
            (y,) = sr.gradients(y, [x])
        return y

    x = np.array([0.1, 1, 2, 7.5, 100])
    np.testing.assert_allclose(call(fourth, x), special.polygamma(3, x), 1e-12)


@pytest.mark.parametrize("function", [special.xlogy, special.rel_entr])
def test_an_outcome_of_weight_zero_has_no_slope(function):
    y = np.array([0, 0.5])
    slopes = call(lambda y: sr.gradients(function(np.zeros(2), y), [y])[0], y)
    assert slopes.tolist() == [0, 0]


@each_function
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_saved_files(name, dtype, tmp_path):
    function, arrays = getattr(special, name), operands(name, dtype, SWEEP[:6000:20])
    model, path = model_of(function, *arrays), tmp_path / "model.onnx"
    model.save(path)
    np.testing.assert_array_equal(run(sr.load(path), *arrays), run(model, *arrays), strict=True)
    arrays = [x + 0 for x in arrays]  # ONNX Runtime's Where loses the sign of a zero
    feeds = dict(zip(model.inputs, arrays, strict=True))
    (theirs,) = onnxruntime.InferenceSession(path).run(None, feeds)
    tolerance = 1e-5 if dtype == "float32" else 1e-11
    np.testing.assert_allclose(theirs, function(*arrays), tolerance, tolerance, strict=True)


def test_the_rest_is_an_error_that_names_it():
    with pytest.raises(sr.InputError, match="j0 does not take symbols"):
        special.j0(sr.Graph().input("x", (2,)))


def test_scipy_is_not_imported():
    program = "import sys, serrano_py; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
