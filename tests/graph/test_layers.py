import numpy as np
import pytest
from scipy import stats

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O

X = np.random.default_rng(0).normal(3, 2, (16, 4, 5)).astype(np.float32)


def network(seed):
    graph, layer = sr.Graph(seed), O.FullyConnectedOperator(4)
    x = graph.input("x", ("n", 4), "float32")
    graph.output("y", O.FullyConnectedOperator(2, bias=False)(layer(layer(x))))
    return sr.Model(graph).parameters


def test_layers_make_and_share_parameters_that_the_seed_fixes():
    first, again, other = network(1), network(1), network(2)
    assert {name: w.shape for name, w in first.items()} == {
        "FullyConnected.weight": (4, 4),
        "FullyConnected.bias": (4,),
        "FullyConnected_1.weight": (4, 2),
    }
    np.testing.assert_equal(first, again)
    assert (first["FullyConnected.weight"] != other["FullyConnected.weight"]).all()


def test_a_weight_needs_fixed_lengths_and_one_shape():
    graph, layer = sr.Graph(), O.FullyConnectedOperator(4, operator_label="layer")
    with pytest.raises(sr.InputError, match=r"'layer'.*fix that axis"):
        layer(graph.input("open", (2, "features")))
    layer(graph.input("a", (2, 3)))
    with pytest.raises(sr.InputError, match="earlier call"):
        layer(graph.input("b", (2, 5)))


def test_batch_norm_learns_its_statistics_in_training_alone():
    graph = sr.Graph()
    graph.output(
        "y", F.batch_norm(graph.input("x", ("n", 4, 5)), momentum=0.75, operator_label="bn")
    )
    model, feeds = sr.Model(graph), {"x": X}
    mean, variance = X.mean((0, 2)), X.var((0, 2))

    def normalized(mean, variance):
        return (X - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5)

    np.testing.assert_allclose(model.run(feeds)["y"], X, rtol=1e-5)
    model.run(feeds, ["y"], training=True)
    outputs, grads = model.grad(feeds, "y")
    assert set(grads) == {"bn.weight", "bn.bias"}
    np.testing.assert_allclose(outputs["y"], normalized(mean, variance), atol=1e-5)
    learnt = normalized(mean / 4, 0.75 + variance / 4)
    np.testing.assert_allclose(model.run(feeds)["y"], learnt, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function, settings, distribution",
    [
        (F.random_uniform, {"low": -1, "high": 3}, stats.uniform(-1, 4)),
        (F.random_normal, {"mean": 1, "scale": 2}, stats.norm(1, 2)),
        (F.truncated_normal, {"mean": 1, "stddev": 2}, stats.truncnorm(-2, 2, 1, 2)),
        (F.glorot_uniform, {}, stats.uniform(-0.1, 0.2)),
    ],
)
def test_distributions(function, settings, distribution, dtype):
    sample = function((200, 400), dtype=dtype, seed=1, **settings).ravel()
    assert sample.dtype == dtype
    assert stats.kstest(sample, distribution.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("optimize", [True, False])
def test_each_random_node_and_run_draws_anew_and_the_seed_repeats_them(optimize):
    def runs(seed):
        graph = sr.Graph(seed)
        shapes = [(50,), (50,), graph.input("shape", (1,), "int64")]
        for index, shape in enumerate(shapes):
            graph.output(f"y{index}", F.random_normal(shape, graph=graph))
        model = sr.Model(graph, optimize=optimize)
        return np.array([[*model.run({"shape": [50]}).values()] for _ in range(2)])

    first = runs(1)
    np.testing.assert_array_equal(runs(1), first)
    assert np.unique([first, runs(2), runs(None)]).size > 0.99 * 3 * first.size


def test_dropout_follows_the_call_and_takes_a_fed_ratio():
    graph = sr.Graph(0)
    y, mask = F.dropout(graph.input("x", ("n",)), graph.input("ratio", ()))
    graph.output("y", y), graph.output("mask", mask)
    model, feeds = sr.Model(graph), {"x": np.ones(4000), "ratio": 0.75}
    assert all(values.all() for values in model.run(feeds).values())
    assert (model.grad(feeds, "y", ["x"], training=False)[1]["x"] == 1).all()
    outputs, grads = model.grad(feeds, "y", ["x"])
    assert 0.22 < outputs["mask"].mean() < 0.28
    np.testing.assert_array_equal(outputs["y"], outputs["mask"] * 4)
    np.testing.assert_array_equal(grads["x"], outputs["y"])
