"""A branch on a flag is compiled into the plan, and still follows the flag."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler import variants
from serrano_py.executor import execute
from serrano_py.models.requests import Request, program_for

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def model_with(predicate, dtype):
    graph = sr.Graph()
    x, flag = graph.input("x", ("rows", 3)), graph.input("flag", (), dtype)
    w = graph.parameter("w", np.full(3, 2, np.float32))
    graph.output("y", F.cond(predicate(flag), lambda: x * w, lambda: x - w))
    return sr.Model(graph)


@pytest.mark.parametrize(
    ("predicate", "dtype", "flags"),
    [(lambda f: f, "bool", [True, False, True]), (lambda f: f % 3 == 1, "int64", range(-4, 70))],
)
def test_each_run_takes_its_own_branch_with_two_plans(predicate, dtype, flags, monkeypatch):
    model, made, make_plan = model_with(predicate, dtype), [], variants.make_plan
    monkeypatch.setattr(variants, "make_plan", lambda *a: made.append(a) or make_plan(*a))
    monkeypatch.setattr(execute, "_interpret", None)
    for flag in flags:
        y = model.run({"x": X, "flag": np.array(flag, dtype)})["y"]
        np.testing.assert_array_equal(y, X * 2 if predicate(flag) else X - 2)
    assert len(made) == 2


def test_gradients_follow_the_branch():
    model = model_with(lambda f: f > 0, "int64")
    for flag, expected in [(1, X.sum(0)), (0, [-2, -2, -2])]:
        np.testing.assert_array_equal(model.grad({"x": X, "flag": flag}, of="y")[1]["w"], expected)


def test_a_float_is_left_to_its_kernel():
    model = model_with(lambda f: f > 0.5, "float32")
    np.testing.assert_array_equal(model.run({"x": X, "flag": np.float32(1)})["y"], X * 2)
    assert program_for(model.graph, Request()).plans.switches is None
