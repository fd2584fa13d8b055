"""`assigned`, against NumPy's own assignment: values, gradients and saved files."""

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py.numpy_api.assignment import assigned
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run

X, TWO = normal(4, 5, 3, dtype="float64"), np.array(2)
#: `i` is a fed 2. With each index comes the shape of a value for it.
CASES = {
    "1": (5, 3), "-1, 2": (), "..., 0": (4, 1), ":, -2": (3,), "1:3, 1": (1, 2, 3), "...": (5, 1),
    ":": (4, 5, 3), "::-1": (4, 1, 1), "3:0:-2, None, ::2": (2, 1, 3, 3), "9:": (), "0, 0, 0": (),
    "-9::-1": (), "i": (5, 3), "i, i": (3,), ":, i": (4, 3), "i, 1:-1": (3, 3), "i, :, i": (5,),
    "0, ::-2, -i": (3,), "i:": (2, 1, 1), "[0, 0, 2], [1, 1, 0]": (3, 3), "[3, -1], 1:3": (2, 2, 3),
    "[[0], [1]], :, [2, 0]": (2, 2, 5), "1, :, [0, 2]": (2, 5), "[]": (), "x > 0": (),
    "x[:, :, 0] > 0": (3,), "x[:, 0, 0] > 0": (), "1:, x[0, :, 0] > 0": (),
    "..., [True, False, True]": (2,),
}  # fmt: skip


def index_of(text, x, i):
    return eval(f"np.s_[{text}]", {"np": np, "x": x, "i": i})


def expected(text, x, value):
    result = x.copy()
    result[index_of(text, X, TWO)] = value
    return result


@pytest.mark.parametrize("shape", [X.shape, (None,) * 3])
@pytest.mark.parametrize("text", CASES)
def test_values_and_gradients(text, shape, tmp_path):
    value, weights = normal(*CASES[text], dtype="float64", seed=1), normal(*X.shape, seed=2)

    def function(x, i, value):
        y = assigned(x * 1.0, index_of(text, x, i), value)
        return y, *sr.gradients(y * weights, [x, value])

    model = model_of(function, sr.TensorSpec(shape, X.dtype), TWO, value)
    got, for_x, for_value = run(model, X, TWO, value)
    assert_same(got, expected(text, X, value))
    assert_close(for_x, expected(text, weights, 0))
    units = np.eye(value.size).reshape(-1, *value.shape)
    slopes = [(expected(text, 0 * X, unit) * weights).sum() for unit in units]
    assert_close(for_value, np.reshape(slopes, value.shape))

    model.save(tmp_path / "m.onnx", ["y0"])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    feeds = {"x0": X, "x1": TWO, "x2": value}
    assert_same(session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0], got)


@pytest.mark.parametrize("shape", [X.shape, (None,) * 3])
@pytest.mark.parametrize(
    ("text", "value"),
    [("4", 0), ("-5", 0), ("i + 2", 0), ("[9]", 0), ("0", X), (":2", X), ("0, 0", [1, 2])],
)
def test_what_numpy_refuses(text, value, shape):
    with pytest.raises((IndexError, ValueError)):
        expected(text, X, value)
    with pytest.raises(sr.InputError):
        specs = sr.TensorSpec(shape, X.dtype), TWO
        run(model_of(lambda x, i: assigned(x, index_of(text, x, i), value), *specs), X, TWO)
