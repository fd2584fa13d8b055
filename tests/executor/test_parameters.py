"""Parameters change whole, and nothing that was derived from them outlives them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run

W, X = normal(37, 37), normal(3, 37)


def uses(x, w, v):
    return x @ w, x @ w.T, x @ np.tanh(w * 2), x @ (w + v), x @ v, w[1] + x, x * w.max()


@pytest.fixture
def model():
    return model_of(lambda x: uses(x, x.graph.parameter("w", W), x.graph.parameter("v", W)), X)


def test_packed_and_folded_weights_follow_an_update_and_equal_ones_stay_apart(model):
    assert_close(run(model, X), uses(X, W, W))
    for seed in (1, 2, 3):
        model.update({"w": (w := normal(37, 37, seed=seed))})
        assert_close(run(model, X), uses(X, w, W))
        assert_same(model.parameters["w"], w)


def test_a_weight_that_was_only_packed_reads_back_exactly():
    model = model_of(lambda x: x @ x.graph.parameter("w", W), X)
    run(model, X)
    assert_same(model.parameters["w"], W)
    assert_same(model.run({}, ["w"])["w"], W)


def test_nobody_else_can_write_to_a_parameter(model):
    model.update({"w": (mine := W * 2)})
    mine[...] = 0
    with pytest.raises(ValueError, match="read-only"):
        model.parameters["w"][...] = 0
    assert_close(run(model, X), uses(X, W * 2, W))


@pytest.mark.parametrize("bad", [{"v": W[1:]}, {"nothing": W}, {"v": "text"}])
def test_a_bad_update_changes_nothing(model, bad):
    with pytest.raises(sr.InputError):
        model.update({"w": W * 2, **bad})
    assert_same(model.parameters["w"], W)


def test_a_run_sees_the_old_set_or_the_new():
    def difference(x):
        return x @ x.graph.parameter("w", W) - x @ x.graph.parameter("v", W)

    model = model_of(difference, X)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(run, model, X) for _ in range(100)]
        for factor in range(100):
            model.update({"w": W * factor, "v": W * factor})
    assert not np.any([each.result() for each in results])


@pytest.fixture
def counter():
    graph = sr.Graph()
    a, b = graph.parameter("a", np.float32([0])), graph.parameter("b", np.float32([-1]))
    graph.assign(b, a)
    graph.assign(a, a + graph.constant(np.float32([1]))[graph.input("i", (), "int64")])
    graph.output("before", a)
    return sr.Model(graph)


def state(counter):
    return [counter.parameters[name].item() for name in "ab"]


def test_assignments_read_the_old_values_and_none_is_lost(counter):
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: counter.run({"i": 0})["before"].item(), range(40)))
    assert sorted(seen) == list(range(40))
    assert state(counter) == [40, 39]


def test_a_failed_or_partial_run_assigns_nothing(counter):
    with pytest.raises(sr.InputError, match="out of range"):
        counter.run({"i": 7})
    counter.run({"i": 0}, ["before"])
    assert state(counter) == [0, -1]


def test_writing_to_a_result_does_not_change_what_was_assigned():
    graph = sr.Graph()
    w = graph.parameter("w", np.float32([1]))
    graph.assign(w, graph.output("new", w * 2))
    model = sr.Model(graph)
    model.run({})["new"][...] = 0
    assert model.parameters["w"] == 2
