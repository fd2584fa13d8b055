from functools import partial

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


PROJECTIONS = {"query": (4, 4), "key": (4, 2), "value": (4, 2), "output": (4, 4)}


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (F.layer_norm, {}),
        (F.rms_norm, {}),
        (partial(F.layer_norm, affine=True), {"weight": (4,), "bias": (4,)}),
        (partial(F.layer_norm, weight=np.ones(4), axis=1, affine=True), {"bias": (6, 4)}),
        (partial(F.rms_norm, affine=True), {"weight": (4,)}),
        (partial(F.instance_norm, affine=True), {"weight": (6,), "bias": (6,)}),
        (
            partial(F.group_norm, num_groups=2, affine=True, channels_last=True),
            {"weight": (4,), "bias": (4,)},
        ),
        (lambda x: O.ConvOperator1D(8, 3, groups=2)(x), {"weight": (8, 3, 3), "bias": (8,)}),
        (
            lambda x: O.ConvTransposeOperator1D(8, 3, groups=2)(x),
            {"weight": (6, 4, 3), "bias": (8,)},
        ),
        (
            lambda x: F.embedding((x > 3).astype("int32"), num_embeddings=2, embedding_dim=7),
            {"weight": (2, 7)},
        ),
        (
            lambda x: F.multi_head_attention(x, x, x, num_heads=2, kv_num_heads=1, bias=False),
            {f"{name}.weight": shape for name, shape in PROJECTIONS.items()},
        ),
    ],
)
def test_the_parameters_that_a_layer_makes_get_gradients_and_are_saved(layer, shapes, tmp_path):
    graph, x = sr.Graph(0), X.reshape(-1)[:48].reshape(2, 6, 4)
    graph.output("y", F.sin(layer(graph.input("x", ("n", 6, 4)))))
    model = sr.Model(graph)
    outputs, grads = model.grad({"x": x}, "y")
    assert {name.partition(".")[2]: g.shape for name, g in grads.items() if g.any()} == shapes
    model.save(tmp_path / "layer.onnx")
    loaded = sr.load(tmp_path / "layer.onnx")
    np.testing.assert_equal(loaded.parameters, model.parameters)
    np.testing.assert_allclose(loaded(x=x)["y"], outputs["y"], atol=1e-5)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm, F.instance_norm])
def test_a_norms_new_weights_change_nothing(norm):
    made = norm(sr.Graph().input("x", X.shape), affine=True).eval({"x": X})
    np.testing.assert_allclose(made, norm(X), atol=1e-6)
    np.testing.assert_allclose(norm(X, affine=True), norm(X), atol=1e-6)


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
