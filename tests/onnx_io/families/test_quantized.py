"""ONNX Runtime's quantized operators, with ONNX Runtime as the oracle."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py.training import SGD
from tests.backends.cpu.gemm.test_decoded import kept_bytes
from tests.onnx_io.families import quantized_nodes as nodes
from tests.onnx_io.families.quantized_nodes import normal
from tests.operators import quantized_models
from tests.operators.oracles import forbid_numpy_forms
from tests.operators.quantized_models import random_ints, scales, theirs

RECORDS = nodes.BLOCKS | nodes.PRODUCTS | nodes.QLINEAR | nodes.LAYERS | nodes.RECURRENT


def assert_agrees(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        tolerance = (2e-3 if want.dtype == "float16" else 1e-5) * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)
    else:  # a number that lies halfway between two integers may go to either
        steps = np.abs(got.astype(int) - want)
        assert steps.max() <= 1
        assert steps.mean() < 0.01


@pytest.mark.parametrize("name", RECORDS)
def test_a_node_runs_on_kernels_and_is_saved_as_itself(name, monkeypatch, tmp_path):
    node, path = RECORDS[name], tmp_path / "saved.onnx"
    expected = theirs(node.proto(), node.feeds)
    if name != "groups that are fed":
        forbid_numpy_forms(monkeypatch)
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
    node, packed = RECORDS["groups"], random_ints("uint8", 7, 2)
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


#: Each with the most bits that a plan may keep for an element of the weight.
LARGE = {
    "2 bits": (nodes.n_bits(512, 384, bits=2, size=64), 2.6),
    "8 bits": (nodes.n_bits(512, 384, bits=8, size=64, zero="packed"), 8.8),
    "a short block": (nodes.n_bits(531, 384, size=32, zero="packed"), 5.5),
    "one short block": (nodes.n_bits(231, 768, size=256, zero="packed"), 4.8),
    "float16": (nodes.n_bits(512, 384, size=64, zero="float", dtype="float16"), 5.1),
    "groups": (nodes.n_bits(531, 384, size=32).but(4, nodes.groups(531, 32)), 5.5),
    "a code book": (nodes.bnb4(512, 384, 64), 4.6),
    "blocks across rows": (nodes.bnb4(480, 384, 64), 5.1),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_weight_stays_narrow(name, monkeypatch):
    node, most_bits = LARGE[name]
    forbid_numpy_forms(monkeypatch)
    model = sr.load(node.proto())
    assert_agrees(model.run(node.feeds)["y"], *theirs(node.proto(), node.feeds))
    assert 8 * kept_bytes(model) <= most_bits * node.attributes["K"] * node.attributes["N"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dequantized_weight_with_a_short_last_block_stays_narrow(axis, monkeypatch):
    q, scale = random_ints("int8", 515, 2304, most=7), scales(9, 2304)
    feeds, weight = {"x": normal(2, 515)}, q * scale.repeat(64, 0)[:515]
    q, scale = (each.T if axis else each for each in (q.astype(ml_dtypes.int4), scale))
    graph = [
        quantized_models.node("DequantizeLinear", "q s", "w", axis=axis, block_size=64),
        quantized_models.node("Gemm", "x w", transB=axis),
    ]
    forbid_numpy_forms(monkeypatch)
    model = sr.load(quantized_models.proto_of(graph, feeds, {"q": q, "s": scale}))
    assert_agrees(model.run(feeds)["y"], feeds["x"] @ weight)
    assert 8 * kept_bytes(model) <= 5.1 * weight.size


@pytest.mark.parametrize(("dtype", "most_bits"), [("uint8", 6.1), ("int4", 10.1)])
def test_a_table_is_never_decoded_whole(dtype, most_bits, monkeypatch):
    """NumPy holds an int4 in a byte, which the plan reads where it lies."""
    node = nodes.gather(dtype, (2048, 256))
    forbid_numpy_forms(monkeypatch)
    model = sr.load(node.proto())
    assert_agrees(model.run(node.feeds)["y"], *theirs(node.proto(), node.feeds))
    assert 8 * kept_bytes(model) <= most_bits * 2048 * 256


def test_the_gradient_of_a_lookup_reaches_its_scales():
    node = nodes.gather(zero=True)
    steps = theirs(node.but(2, np.ones((9, 3), "float32")).proto(), node.feeds)[0]
    expected = np.zeros((9, 3), "float32")
    np.add.at(expected, node.inputs[1], steps.reshape(2, 3, 3, 16).sum(-1))
    _, grads = sr.load(node.proto()).grad(node.feeds, of="y", wrt=["x2"])
    assert_agrees(grads["x2"], expected)
