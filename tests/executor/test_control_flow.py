import asyncio
import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.delegates import Profiler
from tests.scenes import delegate

V = np.float64([0.5, 1, 2])


class Counted(sr.Operator):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def infer(self, x):
        return [x]

    def forward(self, x):
        self.calls += 1
        return [x]


@pytest.fixture
def graph():
    return sr.Graph(seed=0)


@pytest.fixture
def x(graph):
    return graph.input("x", ("n",), "float64")


@pytest.mark.parametrize("optimize", [True, False])
def test_only_the_first_true_case_runs(graph, x, optimize):
    ops, total = [Counted() for _ in range(3)], x.sum()
    cases = [(total > 3, lambda: ops[0](x) * 2), (total > 0, lambda: ops[1](x) * 3)]
    graph.output("y", F.case(cases, lambda: ops[2](x) * 4) + 1)
    model = sr.Model(graph, optimize=optimize)
    for index, feed in enumerate([V, V / 2, -V]):
        np.testing.assert_array_equal(model.run({"x": feed})["y"], feed * (index + 2) + 1)
        assert [op.calls for op in ops] == [int(each <= index) for each in range(3)]


def test_branches_may_differ_in_length_and_give_several_values(graph, x):
    y, count = F.cond(x[0] > 0, lambda: (x[1:], F.size(x)), lambda: (F.tile(x, [2]), 0))
    graph.output("y", y * y), graph.output("count", count)
    model = sr.Model(graph)
    assert [v.tolist() for v in model.run({"x": V}).values()] == [[1, 4], 3]
    assert [v.tolist() for v in model.run({"x": -V}).values()] == [[0.25, 1, 4] * 2, 0]


def test_a_number_takes_the_other_branchs_dtype(graph):
    x = graph.input("x", (), "float32")
    assert F.cond(x > 0, lambda: x, lambda: 0).eval({"x": -1}).dtype == np.float32


def test_derivatives_of_any_order_flow_through_the_chosen_branch(graph, x):
    w = graph.parameter("w", np.float64(3))
    y = F.cond(
        x.sum() > 0, lambda: w * np.log(x), lambda: F.cond(x[0] < -9, lambda: x, lambda: x**3)
    )
    first, for_w = sr.gradients(y, [x, w])
    (second,) = sr.gradients(first, [x])
    for feed, wanted in ((V, [3 / V, -3 / V**2, 0]), (-V, [3 * V**2, -6 * V, 0])):
        for symbol, want in zip((first, second, for_w), wanted, strict=True):
            np.testing.assert_allclose(symbol.eval({"x": feed}), want, atol=1e-14)


def test_a_branch_uses_the_current_weights_and_follows_the_call(graph):
    x = graph.input("x", ("n", 40), "float32")
    layer = O.FullyConnectedOperator(30, operator_label="layer")
    graph.output("y", F.cond(x.sum() > 0, lambda: F.dropout(layer(x))[0], lambda: x[:, :30]))
    model, feeds = sr.Model(graph), {"x": np.ones((7, 40), np.float32)}
    model.run(feeds)
    model.update({"layer.weight": np.ones((40, 30))})
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert set(each.run(feeds)["y"].flat) == {40}
        outputs, grads = each.grad(feeds, "y")
        assert set(outputs["y"].flat) == {0, 80}
        np.testing.assert_array_equal(grads["layer.bias"], outputs["y"].sum(0) / 40)


async def test_a_watched_operator_in_a_branch_is_heard_on_a_pool_of_one(graph, x):
    seen = []

    class Watcher:
        async def operator_did_end_computation(self, op, output_tensors):
            await asyncio.sleep(0)
            seen.append(output_tensors[0].numpy().tolist())

    square = O.SquareOperator(computation_delegate=Watcher())
    graph.output("y", F.cond(x.sum() > 0, lambda: square(x) + 1, lambda: x))
    with sr.Scheduler(workers=1) as scheduler:
        model = sr.Model(graph, scheduler=scheduler)
        await model.run_async({"x": V}), await model.run_async({"x": -V})
    assert seen == [[0.25, 1, 4]]


def test_a_fault_in_a_branch_is_the_runs_only_if_it_is_chosen(graph, x):
    graph.output("y", F.cond(x[0] > 0, lambda: x[7], lambda: x[0]))
    model = sr.Model(graph)
    assert model.run({"x": -V})["y"] == -0.5
    with pytest.raises(sr.InputError, match="index 7"):
        model.run({"x": V})


def test_what_a_branch_cannot_do(graph, x):
    w, leaked = graph.parameter("w", V), []
    with pytest.raises(sr.InputError, match="dtype and rank"):
        F.cond(x[0] > 0, lambda: x, lambda: x.sum())
    with pytest.raises(sr.InputError, match="one value"):
        F.cond(w > 0, lambda: x, lambda: x)
    with pytest.raises(sr.InputError, match="cannot assign"):
        F.cond(x[0] > 0, lambda: graph.assign(w, w + 1) or x, lambda: x)
    F.cond(x[0] > 0, lambda: leaked.append(x + 1) or x, lambda: x)
    with pytest.raises(sr.InputError, match="another graph"):
        x + leaked[0]
    assert not graph.assignments


def test_plain_values_choose_at_once():
    assert F.case([(False, lambda: 1 / 0), (np.array([1]), lambda: 2)], lambda: 1 / 0) == 2


@pytest.mark.parametrize("length", ["n", 2])
def test_while_loops_nest_until_their_estimated_cost_passes_64_bits(length):
    def count_down(x, depth):
        if not depth:
            return x - 1
        return F.while_loop(lambda x: x[0] > 0, lambda x: count_down(x, depth - 1), x)

    graph = sr.Graph()
    graph.output("y", count_down(graph.input("x", (length,)), 4))
    model, fractions = sr.Model(graph), []
    progress = delegate(run_did_progress=lambda run: fractions.append(run.fraction))
    for watchers in (None, [Profiler(), progress]):
        assert model.run({"x": [3, 5]}, delegate=watchers)["y"].tolist() == [0, 2]
    assert fractions[-1] == 1
