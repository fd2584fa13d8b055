"""Whole models through the CUDA plan, against the operators' NumPy forms."""

import functools
import pickle
import sys

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.cli import main
from serrano_py.delegates import NumericsCheck, Profiler
from serrano_py.generation import Generator
from serrano_py.operators import ArgMaxOperator
from serrano_py.training import SGD
from tests.backends.cuda.networks import assert_near, by_numpy, encoder, residual_network, text
from tests.compiler.checking import assert_close, model_of, normal, run
from tests.compiler.test_random_graphs import check_values
from tests.generation import tiny
from tests.onnx_io.families import test_strings
from tests.onnx_io.families.tabular_nodes import assert_same
from tests.operators.oracles import forbid_numpy_forms
from tests.scenes import Doing, counting_model
from tests.test_docs import GPU_PAGE, program_of

GPU = sr.ComputationMode.GPU


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 3e-2)])
def test_an_encoder_stays_on_the_device_for_any_shape(gpu, monkeypatch, dtype, tolerance):
    forbid_numpy_forms(monkeypatch)
    model = sr.Model(graph := encoder(dtype=dtype), mode=GPU)
    for feeds in (text(3, 7), text(1, 33), text(3, 7), text(3, 7)):
        assert_near(model.run(feeds), by_numpy(graph, feeds), tolerance)


@pytest.mark.parametrize(
    ("build", "feeds"),
    [(functools.partial(encoder, 1), text(2, 5)), (residual_network, {"x": normal(2, 3, 19, 17)})],
    ids=["encoder", "residual network"],
)
def test_gradients_stay_on_the_device_and_equal_the_cpus(gpu, monkeypatch, build, feeds):
    forbid_numpy_forms(monkeypatch)
    graph = build()
    upstream = {"y": normal(*by_numpy(graph, feeds)["y"].shape)}
    outputs, grads = sr.Model(graph, mode=GPU).grad(feeds, upstream)
    assert_near(outputs, by_numpy(graph, feeds))
    assert_near(grads, sr.Model(graph).grad(feeds, upstream)[1], 1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(gpu, monkeypatch, seed):
    monkeypatch.setattr(sr, "Model", functools.partial(sr.Model, mode=GPU))
    for each in range(seed, 40 if gpu.is_real else 4, 4):
        check_values(each)


def test_training_sees_each_new_version(gpu):
    graph = sr.Graph()
    w = graph.parameter("w", np.zeros(3, np.float32))
    graph.output("loss", ((w - graph.input("goal", (3,))) ** 2).sum())
    model, goal = sr.Model(graph), normal(3)
    for _ in range(3):
        SGD(0.25).step(model, model.grad({"goal": gpu.put(goal)}, "loss")[1])
    np.testing.assert_allclose(model.parameters["w"], goal * 7 / 8, 1e-6)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_map_copies_its_feeds_on_the_device_and_leaves_its_results_there(gpu, kind):
    graph = sr.Graph()
    graph.output("y", graph.input("x", (3,)) * 2)
    rows = normal(12, 3)
    results = list(sr.Model(graph).map(kind([{"x": gpu.put(row)} for row in rows])))
    np.testing.assert_array_equal([each["y"].get() for each in results], 2 * rows)


def test_assignments_take_effect_and_a_pickle_keeps_the_mode(gpu):
    model, profiler = counting_model(mode=GPU), Profiler()
    assert [model.run({})["before"][0] for _ in range(3)] == [0, 1, 2]
    assert pickle.loads(pickle.dumps(model)).run({}, delegate=profiler)["before"] == 3
    assert "Doing on CPU" in [record.kind for record in profiler.records]


def test_a_step_without_a_kernel_runs_on_the_cpu_and_the_profile_shows_it(gpu):
    def function(x):
        return np.exp(Doing(operator_label="mine")(np.tanh(x).T[::-1]))

    x, profiler = normal(3, 4), Profiler()
    got = run(model_of(function, x, mode=GPU), x, delegate=profiler)
    np.testing.assert_allclose(got, np.exp(np.tanh(x).T[::-1]), 1e-6)
    assert [record.kind for record in profiler.records] == [
        *["Copy to GPU", "Tanh", "Copy to CPU", "Doing on CPU"],
        *["Copy to GPU", "Exp", "Copy to CPU"],
    ]
    assert [record.label for record in profiler.records[2:5]] == ["mine"] * 3


def test_so_does_that_of_one_operator(gpu):
    x, profiler = normal(3, 4), Profiler()
    op = ArgMaxOperator(1, input_tensors=[gpu.put(x)], computation_delegate=profiler)
    np.testing.assert_array_equal(np.ravel(op.compute()[0]), x.argmax(1))
    assert [r.kind for r in profiler.records] == ["ArgMax on CPU", "Copy to CPU", "Copy to GPU"]


def test_primitives_without_a_kernel_run_on_the_host(gpu):
    def function(x):
        return F.scatter_nd(F.cumsum(x * 2), [[1], [1]], F.top_k(x, 2)[0], "max") + 1

    x = np.float32([1, -3, 7, 2])
    assert run(model_of(function, x, mode=GPU), x).tolist() == [3, 8, 11, 15]


def test_shapes_and_branches_that_depend_on_data(gpu):
    def function(x):
        indices = F.nonzero(x > 0)
        return indices, indices * 2, F.cond(x.sum() > 0, lambda: x * 2, lambda: x - 1)

    model = model_of(function, ("n",))
    for x in np.float32([[3, -1, 2], [-3, 0, -1]]):
        indices, doubled, chosen = (y.get() for y in run(model, gpu.put(x)))
        np.testing.assert_array_equal([indices, doubled / 2], [np.nonzero(x > 0)] * 2)
        np.testing.assert_array_equal(chosen, x * 2 if x.sum() > 0 else x - 1)


def test_a_profile_has_one_record_for_each_step_of_a_loop(gpu):
    def function(x):
        return F.while_loop(lambda c: c.sum() < 100, lambda c: Doing()(np.exp(c)), x)

    x, profiler = np.zeros(2, np.float32), Profiler()
    run(model_of(function, x, mode=GPU), x, delegate=profiler)
    kinds = [record.kind for record in profiler.records]
    assert kinds.count("Exp") == kinds.count("Doing on CPU") == 1
    for record in profiler.records:
        assert 0 <= record.busy <= record.end - record.start + 1e-6


def test_types_that_only_numpy_has_are_joined_on_the_cpu(gpu):
    def function(x):
        return F.concat([x.astype("bfloat16"), (x * 2).astype("bfloat16")], 1).astype("f4")

    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(run(model_of(function, x, mode=GPU), x), np.hstack([x, 2 * x]))


def test_a_numerics_check_names_the_node(gpu):
    model = model_of(lambda x: np.exp(np.log(x)), (2,), mode=GPU, delegate=NumericsCheck())
    with pytest.raises(sr.NumericsError, match="Log"):
        run(model, np.float32([1, -1]))


def test_the_code_in_the_docs(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", gpu.cupy)
    exec(compile(program_of(GPU_PAGE), GPU_PAGE, "exec"), names := {})
    assert names["past"].shape == (4, 8)


def test_the_command_line_profiles_on_the_gpu(gpu, tmp_path, capsys):
    model_of(lambda x: F.argmax(x, axis=0), (3, 4)).save(path := tmp_path / "model.onnx")
    assert main(["profile", str(path), "--gpu", "--runs", "2"]) == 0
    assert "ArgMax on CPU" in capsys.readouterr().out


def test_strings_and_maps_stay_on_the_host(gpu):
    model, feeds = sr.load(test_strings.PIPELINE, mode=GPU), test_strings.request(5)
    assert_same(model.run(feeds).values(), sr.load(test_strings.PIPELINE).run(feeds).values())


def test_a_generator_goes_on_from_a_cache_on_the_device(gpu):
    generator, prompt = Generator(tiny.decoder(mode=sr.ComputationMode.GPU)), [3, 1, 4, 1, 5]
    assert list(generator.stream(prompt, 4)) == tiny.greedy(prompt, 4)
    assert list(generator.stream([*prompt[:4], 9], 3)) == tiny.greedy([*prompt[:4], 9], 3)
    assert generator.reused == 4


def test_precision_changes_nothing(gpu):
    x, w = normal(3, 128), normal(128, 64)
    model = model_of(lambda x: x @ w, x, mode=sr.ComputationMode.GPU, precision="int8")
    assert_close(run(model, x), x @ w, 1e-4)
