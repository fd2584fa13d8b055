"""In a saved gradient, the way back meets the draws of the way forward, in any runtime.

Each function is linear in `x` for given draws, so its value is the gradient's product with `x`.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import DropoutOperator


def noisy(x):
    return x * F.random_normal(x.shape)


def in_scan(function):
    return lambda x: F.scan(lambda c, row: (noisy(c) + function(row).sum(), ()), 0.0, x)[0]


def in_branch(function):
    def choice(x):
        return F.cond(x.sum() > 0, lambda: function(x).sum(), lambda: noisy(-x).sum())

    return choice


def dropped(x):
    return F.dropout(x, 0.5, training=True)[0]


FUNCTIONS = {
    "scan": in_scan(noisy),
    "branch": in_branch(noisy),
    "dropout in a scan": in_scan(dropped),
    "dropout in a branch": in_branch(dropped),
    "a cast dropout": lambda x: DropoutOperator(0.5, True, output_type="float64")(x)[0],
    "a pole in a scan": in_scan(lambda x: noisy(np.cbrt(x) ** 3)),
    "a pole before a scan": lambda x: in_scan(lambda row: noisy(row**3))(np.cbrt(x)),
    "a branch in a scan": in_scan(in_branch(noisy)),
    "a scan in a branch": in_branch(in_scan(noisy)),
    "a scan in a scan": in_scan(in_scan(noisy)),
}
X = np.random.default_rng(0).uniform(1, 2, (4, 6)).astype(np.float32)


def saved(function, path, with_gradient=True):
    graph = sr.Graph()
    x = graph.input("x", ("time", "width"))
    y = graph.output("y", function(x).sum())
    if with_gradient:
        graph.output("slope", sr.gradients(y, [x])[0])
    sr.Model(graph).save(path)
    return path


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient_come_from_the_same_draws(name, tmp_path):
    path = saved(FUNCTIONS[name], tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(path)
    for x in (X, -X):
        y, slope = session.run(None, {"x": x})
        assert y == pytest.approx((slope * x).sum(), abs=1e-4)


def test_draws_whose_shape_changes_between_iterations_load_again(tmp_path):
    path = saved(in_scan(lambda row: noisy(row[row > 1.5])), tmp_path / "m.onnx")
    y, slope = sr.load(path).run({"x": X}).values()
    assert y == pytest.approx((slope * X).sum(), abs=1e-4)


def test_without_a_gradient_no_draw_is_kept(tmp_path):
    function = in_branch(in_scan(lambda row: noisy(row[row > 1.5])))
    path = saved(function, tmp_path / "m.onnx", with_gradient=False)
    (branch,) = (node for node in onnx.load(path).graph.node if node.op_type == "If")
    nodes = [node for attribute in branch.attribute for node in attribute.g.node]
    assert [len(node.output) for node in nodes if node.op_type == "Scan"] == [1]
    assert np.isfinite(onnxruntime.InferenceSession(path).run(None, {"x": X})).all()
