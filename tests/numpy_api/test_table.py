"""What the table holds, what it refuses, and the page that is made from it."""

import inspect
import operator
from pathlib import Path

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.numpy_api import table
from serrano_py.numpy_api.table import TABLE
from serrano_py.numpy_api.ufuncs import UFUNCS
from tests.numpy_api import reference
from tests.numpy_api.cases import LINES, results

#: The functions of the array API standard, 2024.12, that take arrays or make one.
STANDARD = """
arange asarray empty empty_like eye full full_like linspace meshgrid ones ones_like tril triu zeros
zeros_like astype can_cast result_type abs acos acosh add asin asinh atan atan2 atanh bitwise_and
bitwise_left_shift bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign
cos cosh divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf
isnan less less_equal log log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor
maximum minimum multiply negative nextafter not_equal positive pow real reciprocal remainder round
sign signbit sin sinh square sqrt subtract tan tanh trunc take take_along_axis matmul
matrix_transpose tensordot vecdot broadcast_arrays broadcast_to concat expand_dims flip moveaxis
permute_dims repeat reshape roll squeeze stack tile unstack argmax argmin count_nonzero nonzero
searchsorted where unique_all unique_counts unique_inverse unique_values argsort sort
cumulative_prod cumulative_sum max mean min prod std sum var all any diff
linalg.cholesky linalg.cross linalg.det linalg.diagonal linalg.inv linalg.matmul linalg.matrix_norm
linalg.matrix_power linalg.matrix_transpose linalg.outer linalg.qr linalg.slogdet linalg.solve
linalg.tensordot linalg.trace linalg.vecdot linalg.vector_norm fft.fftshift fft.ifftshift
linalg.eigh linalg.eigvalsh linalg.matrix_rank linalg.pinv linalg.svd linalg.svdvals
fft.fft fft.ifft fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfftn fft.irfftn fft.hfft fft.ihfft
fft.fftfreq fft.rfftfreq
"""
LACKING = "linalg.eig linalg.eigvals"


def test_the_standard_is_in_the_table():
    known = TABLE | UFUNCS
    assert [name for name in STANDARD.split() if operator.attrgetter(name)(np) not in known] == []


@pytest.mark.parametrize("name", LACKING.split())
def test_the_rest_is_an_error_that_names_it(name):
    with pytest.raises(sr.InputError, match=f"np.{name} does not take symbols"):
        operator.attrgetter(name)(np)(sr.Graph().input("x", (2, 2)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: np.sum(x, out=np.zeros(())), "np.sum: out="),
        (lambda x: x.mean(0, None, np.zeros(4)), "np.mean: out="),
        (lambda x: operator.iadd(np.zeros(4), x), r"np.add: out=.*a = a \+ x"),
        (lambda x: np.exp(x, where=x > 0), "np.exp: where="),
        (lambda x: np.interp(x, [0, 1], [0, 1], period=2), "np.interp: period="),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "np.pad: reflect_type="),
        (lambda x: np.pad(x, 1, "mirror"), "np.pad: mode is one of .*not 'mirror'"),
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.add.at(x, [0], 1), "np.add.at does not take symbols"),
        (lambda x: np.gcd(x, 2), "np.gcd does not take symbols"),
        (lambda x: np.linalg.norm(x, 3), "ord=3"),
        (lambda x: np.linalg.eigh(x[:2, :3].reshape(2, 3)), "np.linalg.eigh: .*square"),
        (lambda x: np.median(x, 2), "np.median: there is no axis 2"),
        (lambda x: np.percentile(x, 101), "q must be"),
        (lambda x: np.split(x, 3, 1), "np.split: cannot split a length of 4"),
        (lambda x: np.broadcast_to(x, (1, 3)), "np.broadcast_to"),
        (lambda x: np.dot(x, np.ones(3)), "np.dot: .*do not match"),
        (lambda x: np.unstack(x), "fixed length"),
        (lambda x: np.block([[x], x]), "np.block: .*one depth"),
        (lambda x: np.resize(x, (-2, -2)), "negative"),
        (lambda x: np.array(x, order="F", copy=None, like=x), "copy=True"),
        (lambda x: list(x), "Cannot count or iterate"),
        (lambda x: operator.setitem(x, 0, 1), "np.where"),
        (lambda x: x.sort(), "np.sort"),
        (lambda x: x.sum().item(), "eval"),
        (lambda x: np.zeros(x.shape), r"np.zeros_like\(x, shape="),
        (lambda x: np.eye(x.shape[0]), "like=x"),
        (lambda x: np.array([x, x]), "np.stack"),
        (lambda x: np.eye(4)[x.argmax(1)], r"np.asarray\(array, like=x\)\[x\]"),
    ],
)
def test_what_cannot_work_is_named(mistake, message):
    with pytest.raises(sr.InputError, match=message):
        mistake(sr.Graph().input("x", ("n", 4)))


def test_a_keyword_that_we_lack_may_be_given_its_default():
    x = sr.Graph().input("x", ("n", 4))
    assert np.sort(np.zeros_like(x, subok=True, device=None), order=None).shape == ("n", 4)


@pytest.mark.parametrize(
    "text",
    [
        "np.sort(x, 0)",
        "x.cumsum(0)",
        "x.cumprod(0)",
        "np.roll(x, 1)",
        "x[::-1]",
        "np.gradient(x, axis=0)",
        "np.tril(x)",
        "np.searchsorted([1, 2], x)",
        "x - np.median(x, 1, keepdims=True)",
    ],
)
def test_an_axis_keeps_its_name(text):
    assert eval(text, {"np": np, "x": sr.Graph().input("x", ("n", 4))}).shape == ("n", 4)


def test_the_cases_reach_every_entry(monkeypatch):
    reached, hints_of = set(), table.hints_of
    monkeypatch.setattr(table, "hints_of", lambda ours: reached.add(ours) or hints_of(ours))
    x = sr.Graph().input("x", ("n", 4))
    for text in "; ".join(LINES).split("; "):
        results(text, x)
    assert [
        table.name_of(f) for f, ours in table.TABLE.items() if ours.__wrapped__ not in reached
    ] == []


@pytest.mark.parametrize("original", table.TABLE, ids=table.name_of)
def test_arguments_have_numpys_names_and_positions(original):
    try:
        theirs = inspect.signature(original).parameters
    except ValueError:
        pytest.skip("this NumPy gives it no signature")
    is_open = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in theirs.values())
    ours = list(inspect.signature(table.TABLE[original]).parameters.values())
    for position, (name, p) in enumerate(theirs.items()):
        if p.kind is p.POSITIONAL_OR_KEYWORD and position < len(ours) and not is_open:
            assert ours[position].name == name or ours[position].kind is p.KEYWORD_ONLY


def test_the_page_is_up_to_date():
    page = (Path(__file__).parents[2] / "docs" / "numpy.md").read_text(encoding="utf-8")
    assert reference.table() in page, "run python -m tests.numpy_api.reference"


def test_where_numpy_raises_on_a_singular_matrix_the_result_is_nan():
    a = sr.Graph().input("a", ("n", "n"))
    feeds = {"a": [[1, 2], [2, 4]]}
    assert np.isnan(np.linalg.inv(a).eval(feeds)).all()
    assert np.linalg.det(a).eval(feeds) == 0
    assert np.isnan(np.linalg.cholesky(-a).eval(feeds)).any()
