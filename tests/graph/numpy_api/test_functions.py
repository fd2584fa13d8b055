"""Each entry of the table against NumPy: values, dtypes, open axes, gradients and saving."""

import inspect

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py.graph.numpy_api import table
from serrano_py.graph.values import interpret
from tests.compiler.checking import model_of, normal
from tests.graph.numpy_api.cases import EXACT_LINES, LINES, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = np.nan, np.inf
AWKWARD = [
    np.array([[1, 2, 2, -1], [2, 1, 2, 0], [1, 2, 2, -1], [0, 0, -3, 2]], float),
    np.array([[1, NAN, 2, 0], [NAN, NAN, 1, -1], [3, NAN, 1, NAN], [NAN] * 4, [3, NAN, 0, 2]]),
    np.array([[-0.0, INF, -INF, 1], [INF, INF, 0, -0.0], [2, -INF, -INF, 1], [1, 0, 5, 1e-310]]),
    normal(1, 4, dtype="float64"),
    np.zeros((0, 4)),
]


def each(lines):
    return pytest.mark.parametrize("line", lines, ids=lambda line: line.split(";")[0])


def assert_agree(got, expected, text, tolerance):
    assert len(got) == len(expected), text
    for ours, theirs in zip(got, map(np.asarray, expected), strict=True):
        allowed = tolerance if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, allowed, allowed, err_msg=text, strict=True)


def assert_interpreted_alike(text, shape, arrays, tolerance):
    """By the operators' NumPy forms, which is quick. What NumPy refuses proves nothing."""
    symbol, ys = sr.Graph().input("x", shape, arrays[0].dtype), None
    for x in arrays:
        try:
            with np.errstate(invalid="ignore" if x.dtype.kind == "f" else "raise"):
                expected = results(text, x)
        except (ValueError, TypeError, IndexError, ArithmeticError):
            continue
        ys = ys or results(text, symbol)
        assert_agree(interpret(ys, {symbol: x}), expected, f"{text} of\n{x!r}", tolerance)


@each(LINES)
def test_a_model_with_an_open_axis_and_its_saved_file(line, tmp_path):
    def function(x):
        return tuple(y for text in line.split("; ") for y in results(text, x))

    model = model_of(function, ("n", 4))
    model.save(tmp_path / "m.onnx")
    session, loaded = (
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
        sr.load(tmp_path / "m.onnx"),
    )
    for rows in (3, 6):
        feeds = {"x0": normal(rows, 4)}
        expected = function(feeds["x0"])
        assert_agree(model.run(feeds).values(), expected, "compiled", 1e-4)
        assert_agree(session.run(None, feeds), expected, "in ONNX Runtime", 1e-4)
        assert_agree(loaded.run(feeds).values(), expected, "loaded", 1e-4)


@each(LINES)
def test_dtypes_with_fixed_axes(line):
    x = np.array([[1, 2, 3, 1], [3, 0, 2, 2], [0, 1, 1, 4]])
    for text in line.split("; "):
        for dtype, tolerance in [
            ("f8", 1e-10),
            ("f2", 2e-2),
            ("i1", 2e-2),
            ("u2", 1e-5),
        ]:
            assert_interpreted_alike(text, x.shape, [x.astype(dtype)], tolerance)


@each(EXACT_LINES)
def test_ties_nan_infinities_and_short_axes(line):
    for text in line.split("; "):
        assert_interpreted_alike(text, ("n", 4), AWKWARD, 1e-10)


@each(LINES)
def test_gradients_along_a_random_direction(line):
    x, direction = (normal(5, 4, dtype="float64", seed=seed) for seed in (1, 2))
    for text in line.split("; "):
        symbol = sr.Graph().input("x", ("n", 4), "float64")
        above, below = (results(text, x + step * direction) for step in (1e-6, -1e-6))
        for y, high, low in zip(results(text, symbol), above, below, strict=True):
            if y.dtype == np.float64:
                change = (high - low) / 2e-6
                weights = np.where(np.isnan(change), 0, normal(*np.shape(change), dtype="float64"))
                (slope,) = interpret(
                    sr.gradients(np.where(weights, y, 0) * weights, symbol), {symbol: x}
                )
                expected = pytest.approx(np.nansum(change * weights), rel=1e-5, abs=1e-6)
                assert (slope * direction).sum() == expected, text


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
def test_arguments_have_numpys_names_and_places(original):
    try:
        theirs = inspect.signature(original).parameters
    except ValueError:
        pytest.skip("this NumPy gives it no signature")
    is_open = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in theirs.values())
    ours = list(inspect.signature(table.TABLE[original]).parameters.values())
    for place, (name, p) in enumerate(theirs.items()):
        if p.kind is p.POSITIONAL_OR_KEYWORD and place < len(ours) and not is_open:
            assert ours[place].name == name or ours[place].kind is p.KEYWORD_ONLY
