"""ONNX Runtime's quantized operators, with ONNX Runtime as the oracle."""

import tracemalloc

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py.training import SGD
from tests.onnx_io.families import quantized_nodes as nodes
from tests.onnx_io.families.quantized_nodes import normal
from tests.operators.quantized_models import forbid_python_steps, levels, theirs

RECORDS = nodes.BLOCKS | nodes.PRODUCTS | nodes.LEVELS | nodes.LAYERS


def assert_agrees(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        tolerance = (2e-3 if want.dtype == "float16" else 1e-5) * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)
    else:  # a number that lies halfway between two levels may go to either
        steps = np.abs(got.astype(int) - want)
        assert steps.max() <= 1
        assert steps.mean() < 0.01


@pytest.mark.parametrize("name", RECORDS)
def test_a_node_runs_on_kernels_and_is_saved_as_itself(name, monkeypatch, tmp_path):
    node, path = RECORDS[name], tmp_path / "saved.onnx"
    expected = theirs(node.proto(), node.feeds)
    if name != "groups that are fed":
        forbid_python_steps(monkeypatch)
    model = sr.load(node.proto(is_open=True))
    model.save(path)
    assert [each.op_type for each in onnx.load(path).graph.node] == [node.op_type]
    ours = (list(each.run(node.feeds).values()) for each in (model, sr.load(path)))
    for results in (*ours, theirs(path, node.feeds)):
        for pair in zip(results, expected, strict=True):
            assert_agrees(*pair)


@pytest.mark.parametrize("message", nodes.REFUSED)
def test_what_does_not_fit_is_refused(message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(nodes.REFUSED[message].proto())


def weight_of(node):
    """The matrix that ONNX Runtime multiplies by."""
    unit = node.but(0, np.eye(node.attributes["K"], dtype="float32"))
    return theirs(unit.proto(), unit.feeds)[0]


def test_packed_zero_points_count_beside_groups():
    """ONNX Runtime's CPU kernel drops them there, so it is given the same numbers as floats."""
    node, packed = RECORDS["groups"], levels("uint8", 7, 2)
    floats = np.stack([packed % 16, packed // 16], -1).reshape(7, 4).astype("float32")
    y = sr.load(node.but(3, packed).proto()).run(node.feeds)["y"]
    assert_agrees(y, *theirs(node.but(3, floats).proto(), node.feeds))


def test_bnb4_multiplies_by_the_weight_as_it_lies_without_trans_b():
    """ONNX Runtime documents this, and its CPU kernel transposes all the same."""
    node = nodes.bnb4().having(transB=0).but(0, normal(3, 7))
    y = sr.load(node.proto()).run(node.feeds)["y"]
    assert_agrees(y, normal(3, 7) @ weight_of(nodes.bnb4()).T)


@pytest.mark.parametrize(
    "name",
    ["4 bits, packed zero points, K=37", "float zero points", "groups", "blocks across rows"],
)
def test_the_gradient_passes_a_narrow_weight_and_leaves_it_frozen(name):
    node, upstream = RECORDS[name], normal(2, 3, 7)
    model = sr.load(node.proto())
    assert not model.graph.parameters["x2"].trainable
    assert not any(each.trainable for each in model.graph.parameters.values())
    _, grads = model.grad(node.feeds, of={"y": upstream}, wrt=["x0"])
    assert_agrees(grads["x0"], upstream @ weight_of(node).T)


def test_a_bias_trains_beside_a_narrow_weight():
    node, upstream = RECORDS["a bias alone"], normal(2, 3, 7)
    model = sr.load(node.proto())
    before, grads = model.grad(node.feeds, of={"y": upstream})
    assert list(grads) == ["x5"]
    SGD(1.0).step(model, grads)
    assert_agrees(model.run(node.feeds)["y"], before["y"] - upstream.sum((0, 1)))


def test_a_lookup_decodes_only_its_rows():
    node = nodes.gather(shape=(4096, 256))
    sr.load(node.proto()).run(node.feeds)  # so that nothing is compiled below
    tracemalloc.start()
    try:
        sr.load(node.proto()).run(node.feeds)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 256 * 4 * 0.75
