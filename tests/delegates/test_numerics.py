import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import NumericsCheck
from serrano_py.operators import DivideOperator, SqrtOperator
from tests.scenes import CALLERS, FEEDS, X, branches_of, branching_model, call


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("feed", "found"),
    [
        ([3, 0, 2], r"1 NaN \(first at \(1,\)\)"),
        ([3, 2, 1], r"1 infinity \(first at \(2,\)\)"),
        ([1, 0, 0], r"2 NaNs and 1 infinity \(first at \(0,\)\)"),
    ],
)
def test_the_maker_is_named_and_not_those_that_pass_it_on(caller, dtype, feed, found):
    graph = sr.Graph()
    x = graph.input("x", (3,), dtype)
    culprit = F.log(x - 1)
    graph.output("y", F.log(F.tanh(culprit) + 2))
    with pytest.raises(sr.NumericsError, match=found) as caught:
        call(caller, sr.Model(graph), "run", {"x": feed}, delegate=NumericsCheck())
    assert repr(culprit.operation.name) in str(caught.value)


def test_a_node_is_named_although_its_value_has_another_name():
    graph = sr.Graph()
    root = SqrtOperator(operator_label="the root")(graph.input("x", (), "float32"))
    graph.output("y", root)
    with pytest.raises(sr.NumericsError, match=r"Sqrt 'the root' made 1 NaN in"):
        sr.Model(graph, delegate=NumericsCheck()).run({"x": -1})


def test_a_gradient_that_is_not_finite():
    graph = sr.Graph()
    graph.output("y", F.sqrt(graph.input("x", (2, 3), "float32")).sum())
    model = sr.Model(graph, delegate=NumericsCheck())
    np.testing.assert_allclose(model.run(FEEDS)["y"], np.sqrt(X).sum(), rtol=1e-6)
    with pytest.raises(sr.NumericsError, match=r"1 infinity \(first at \(0, 0\)\) in the gradient"):
        model.grad(FEEDS, "y", ["x"])


def test_an_operator_on_its_own():
    inputs = [sr.Tensor(X + 1, "top"), sr.Tensor(X, "bottom")]
    op = DivideOperator(input_tensors=inputs, computation_delegate=NumericsCheck())
    with pytest.raises(sr.NumericsError, match=r"Divide made 1 infinity .* in output 0"):
        op.compute()
    with pytest.raises(sr.NumericsError, match="in the gradient 'top'"):
        op.grad_compute()


def test_a_checked_run_assigns_nothing_when_it_fails():
    graph = sr.Graph()
    w = graph.parameter("w", np.ones(2, np.float32))
    graph.assign(w, w / graph.input("x", (2,), "float32"))
    graph.output("y", w + 1)
    model = sr.Model(graph, delegate=NumericsCheck())
    with pytest.raises(sr.NumericsError):
        model.run({"x": [2, 0]})
    np.testing.assert_array_equal(model.parameters["w"], [1, 1])


def test_finite_empty_and_integer_values_pass():
    model = branching_model(delegate=NumericsCheck())
    for x in (X, X[:0]):
        np.testing.assert_allclose(model.run({"x": x})["y"], branches_of(x), rtol=1e-6)
    graph = sr.Graph()
    graph.output("y", graph.input("n", (2,), "int64") * 2 > 3)
    assert sr.Model(graph).run({"n": [1, 2]}, delegate=NumericsCheck())["y"].tolist() == [0, 1]
