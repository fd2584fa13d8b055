import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.operators.requirements import require
from tests.compiler.checking import model_of


def positive(x):
    return require(x, x > 0, "takes positive numbers.") * 2


def test_a_condition_on_values_holds_here_and_in_a_saved_file(tmp_path):
    (model := model_of(positive, ("n",))).save(tmp_path / "m.onnx")
    good, bad = {"x0": np.float32([1, 2])}, {"x0": np.float32([1, -2])}
    for each in (model, sr.load(tmp_path / "m.onnx")):
        assert [y.tolist() for y in each.run(good).values()] == [[2, 4]]
        with pytest.raises(sr.InputError, match="takes positive numbers"):
            each.run(bad)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert session.run(None, good)[0].tolist() == [2, 4]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, bad)


def test_the_gradient_passes_and_is_checked_too():
    x = sr.Graph().input("x", ("n",))
    (slope,) = sr.gradients(positive(x), [x])
    assert slope.eval({"x": [1, 2]}).tolist() == [2, 2]
    with pytest.raises(sr.InputError, match="positive"):
        slope.eval({"x": [1, -2]})


def test_a_condition_on_lengths_costs_no_step():
    model = model_of(lambda x: -require(x, x.size > 2, "needs three values."), ("n",))
    profiler = Profiler()
    model.run({"x0": [1, 2, 3]}, delegate=profiler)
    assert len(profiler.records) == 1
    with pytest.raises(sr.InputError, match="needs three values"):
        model.run({"x0": [1, 2]})


def test_a_known_condition_is_settled_at_once():
    x = sr.Graph().input("x", (2,))
    assert require(x, x.size == 2, "never") is x
    with pytest.raises(sr.InputError, match="needs three values"):
        require(x, x.size > 2, "needs three values.")


@pytest.mark.parametrize(("xs", "problem"), [([1, -1], "too low"), ([1, 9], "too high")])
def test_a_loop_says_which_requirement_failed(xs, problem):
    def step(total, x):
        return total + require(x, x > 0, "too low") + require(x, x < 5, "too high"), None

    with pytest.raises(sr.InputError, match=problem):
        model_of(lambda xs: F.scan(step, 0.0, xs)[0], ("n",)).run({"x0": xs})
