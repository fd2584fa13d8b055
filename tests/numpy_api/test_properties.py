"""Every case is held to NumPy on structured and special inputs: values, errors and gradients."""

import contextlib
import functools
import itertools

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py.graph.values import interpret
from tests.compiler.checking import model_of, normal
from tests.numpy_api.cases import LINES, results
from tests.numpy_api.inputs import EXTREME, SPECIAL, STRUCTURED, TYPED

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("line", LINES, ids=lambda line: line.split(";")[0]),
]

#: The families that only move elements, and so owe NumPy the sign of each zero.
MOVING = {"indexing", "joining", "shapes"}
TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-9}
STEP = 1e-6


class Undefined(Exception):
    """NumPy has no answer to be held to."""


def numpys(text, x):
    """NumPy's results as arrays, or None if it refuses."""
    try:
        # Where an integer has no right value, as when divided by zero, NumPy warns and invents one.
        with np.errstate(all="ignore" if x.dtype.kind == "f" else "raise", over="ignore"):
            return [np.asarray(y) for y in results(text, x)]
    except (FloatingPointError, np.linalg.LinAlgError) as error:  # we give NaN for the second
        raise Undefined from error
    except (ValueError, TypeError, IndexError, ArithmeticError):
        return None


@contextlib.contextmanager
def trying(text, name, x):
    """Has a failure say what was tried."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{text} of {name}:\n{x!r}")
        raise


def assert_agree(ours, theirs, x, family):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.tobytes() == theirs.tobytes():
        return
    if theirs.dtype.kind != "f":
        np.testing.assert_array_equal(ours, theirs)
    tolerance = max(TOLERANCES.get(each.dtype.name, 0) for each in (x, theirs))
    # Terms may cancel, and leave an error that is small only beside the input.
    largest = np.abs(x[np.isfinite(x)].astype(float)).max(initial=0)
    scale = min(1, largest) or 1
    if family == "factorizations":  # whose errors are relative to the largest result
        scale = max(scale, np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    if largest > 1e100:
        # A sum of terms that overflow is infinite or NaN, as the order of the additions has it.
        ours, theirs = ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)]
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale)
    if family in MOVING:
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


def assert_like_numpy(compute, texts, name, x, family):
    """`compute(x)` gives the results of all the `texts`, or an error if NumPy refuses any."""
    # LAPACK has no float16. Of a matrix that is not finite it makes anything, and we make NaN.
    if family == "factorizations" and (x.dtype == np.float16 or not np.isfinite(x).all()):
        return
    # Which part of a bin a NaN reaches depends on the algorithm.
    if family == "fft" and not np.isfinite(x).all():
        return
    with trying("; ".join(texts), name, x), contextlib.suppress(Undefined):
        expected = [numpys(text, x) for text in texts]
        if None in expected:
            with contextlib.suppress(sr.InputError):
                raise AssertionError(f"NumPy refuses, and we give {compute(x)}")
            return
        for ours, theirs in zip(compute(x), itertools.chain(*expected), strict=True):
            assert_agree(ours, theirs, x, family)


def interpreter(text, shape, dtype):
    """The expression by the operators' NumPy forms, which is quick. It is traced when first run."""
    symbol = sr.Graph().input("x", shape, dtype)
    traced = functools.cache(lambda: results(text, symbol))
    return lambda x: interpret(traced(), {symbol: x})


def test_values_with_an_open_axis(line):
    for text in line.split("; "):
        compute = interpreter(text, ("n", 4), "float64")
        for name, x in (STRUCTURED | SPECIAL | EXTREME).items():
            assert_like_numpy(compute, [text], name, x, LINES[line])


def test_dtypes_with_fixed_axes(line):
    for text in line.split("; "):
        for name, x in TYPED.items():
            assert_like_numpy(interpreter(text, x.shape, x.dtype), [text], name, x, LINES[line])


def test_a_compiled_model_and_its_saved_file(line, tmp_path):
    texts = line.split("; ")
    model = model_of(lambda x: tuple(y for text in texts for y in results(text, x)), ("n", 4))
    model.save(path := tmp_path / "m.onnx")
    session, loaded = onnxruntime.InferenceSession(path), sr.load(path)
    runners = {
        "compiled": lambda x: model.run({"x0": x}).values(),
        "in ONNX Runtime": lambda x: session.run(None, {"x0": x}),
        "loaded": lambda x: loaded.run({"x0": x}).values(),
    }
    for name, run in runners.items():
        for rows in (3, 6):
            assert_like_numpy(run, texts, f"normal, {name}", normal(rows, 4), LINES[line])
    for name, x in (STRUCTURED | SPECIAL).items():
        assert_like_numpy(runners["compiled"], texts, name, x.astype("float32"), LINES[line])


def differences(text, x):
    """The Jacobian of NumPy's float64 results, and which of them are smooth at `x`.

    A result is smooth if its differences to the left and to the right agree along every axis, and
    predict those along a random direction. The median of three equal numbers fails only the last.
    """

    def flat(point):
        return np.concatenate([y.ravel() for y in results(text, point) if y.dtype == np.float64])

    slant = normal(x.size, dtype="float64")
    steps = STEP * np.vstack([np.eye(x.size), slant]).reshape(-1, *x.shape)
    centre = flat(x)
    right, left = (np.array([flat(x + side * step) for step in steps]) for side in (1, -1))
    right, left = (right - centre) / STEP, (centre - left) / STEP
    *jacobian, along_slant = (right + left) / 2
    is_smooth = np.isclose(right, left, 1e-3, 1e-3).all(0) & np.isfinite(along_slant)
    return np.array(jacobian), is_smooth & np.isclose(slant @ jacobian, along_slant, 1e-5, 1e-5)


def test_gradients_wherever_numpy_is_smooth(line):
    for text in line.split("; "):
        graph = sr.Graph()
        symbol, weights = graph.input("x", ("n", 4), "float64"), graph.input("u", [None], "float64")
        if not (ys := [y.ravel() for y in results(text, symbol) if y.dtype == np.float64]):
            continue
        slopes = sr.gradients(np.where(weights, np.concatenate(ys), 0) * weights, symbol)
        for name, x in STRUCTURED.items():
            try:
                jacobian, is_smooth = differences(text, x)
            except (ValueError, IndexError):  # NumPy refuses, or the number of results jumps here
                assert name != "normal", text
                continue
            upstream = normal(is_smooth.size, dtype="float64") * is_smooth
            expected = jacobian[:, is_smooth] @ upstream[is_smooth]
            with trying(text, name, x):
                (slope,) = interpret(slopes, {symbol: x, weights: upstream})
                np.testing.assert_allclose(slope.ravel(), expected, 1e-5, 1e-5)
