"""What exported networks have in common, in the spellings that the exporters use."""

import numpy as np
import pytest
from onnx.helper import make_node

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.plan.steps import PythonLaunch
from tests.compiler.checking import assert_close, kinds_of_steps, model_of, normal, run, softmax
from tests.onnx_io.small_models import onnx_model, onnx_runtime_results


def launches_of(plans):
    (plan,) = plans
    assert plan.rest is None
    assert not any(isinstance(launch, PythonLaunch) for launch in plan.launches)
    return len(plan.launches)


def lengths(x):
    return x.shape if isinstance(x, np.ndarray) else x.lengths


def repeated(x, times, axis=2):
    """Each head `times` times; along axis 1, all the heads and then all of them again."""
    batch, heads, length, features = lengths(x)
    shape = [batch, heads, length, features]
    shape.insert(axis, times)
    spread = x[:, :, None] if axis == 2 else x[:, None]
    wide = (np.broadcast_to if isinstance(x, np.ndarray) else F.broadcast)(spread, shape)
    return wide.reshape((batch, heads * times, length, features))


def turned_flat(x):
    batch, heads, length, features = lengths(x)
    return x.reshape((batch * heads, length, features)).mT.reshape((batch, heads, features, length))


def grouped(q, k, v, mask, turn=lambda x: x.mT, axes=(2, 2)):
    keys = turn(repeated(k, 3, axes[0])) * 0.6
    return softmax(q @ keys + mask) @ repeated(v, 3, axes[1])


GROUPED = [("b", 6, "new", 8), ("b", 2, "all", 8), ("b", 2, "all", 8), ("b", 6, "new", "all")]


def assert_grouped_agrees(function):
    model = model_of(function, *GROUPED)
    for batch, new, total in [(1, 1, 9), (2, 5, 7), (2, 29, 40)]:
        k, v = (normal(batch, 2, total, 8, seed=seed) for seed in (1, 2))
        arrays = normal(batch, 6, new, 8), k, v, normal(batch, 6, new, total)
        assert_close(run(model, *arrays), function(*arrays))


@pytest.mark.parametrize("turn", [lambda x: x.mT, turned_flat])
def test_grouped_keys_are_scaled_once_and_never_repeated(plans, turn):
    assert_grouped_agrees(lambda *inputs: grouped(*inputs, turn))
    assert launches_of(plans) == 2 + 4  # those of attention for few queries, and no copy
    assert [step.kind for step in plans[0].steps] == ["Multiply", "Attention"]
    scaled, keys = plans[0].steps[0].outputs[0].view, list(plans[0].segment.inputs.values())[1]
    assert scaled.dims[1:] == keys.dims[1:]


@pytest.mark.parametrize(
    "function",
    [
        lambda *inputs: grouped(*inputs, axes=(1, 1)),
        lambda *inputs: grouped(*inputs, axes=(1, 2)),
        lambda q, k, v, mask: grouped(q[:, :1], k, v, mask),
        lambda q, k, v, mask: grouped(q[:, ::-1], k, v, mask) + q,
        lambda q, k, v, mask: grouped(q, k[:1], v[:1], mask),
        lambda q, k, v, mask: (grouped(q, k, v, mask), repeated(v, 3)),
        lambda q, k, v, mask: softmax(q @ repeated(k, 3).mT + mask) @ repeated(v[:, :1], 6),
        lambda q, k, v, mask: softmax(q @ repeated(k, 3).mT + mask) @ repeated(k, 3),
    ],
)
def test_what_only_resembles_grouped_keys_computes_what_it_says(function):
    assert_grouped_agrees(function)


def test_scales_on_split_heads_join_the_projections(plans):
    weights = [normal(16, 16, seed=seed) / 4 for seed in range(3)]

    def attention(x):
        q, k, v = ((x @ w).reshape((*lengths(x)[:2], 2, 8)).transpose(0, 2, 1, 3) for w in weights)
        return softmax((q * 0.6) @ (turned_flat(k) * 0.6)) @ v

    model, x = model_of(attention, ("b", "n", 16)), normal(2, 5, 16)
    assert_close(run(model, x), attention(x))
    assert launches_of(plans) == 4


def test_rms_norm_and_a_gated_activation_take_three_kernels():
    gain, gate, up = normal(16), normal(16, 24) / 4, normal(16, 24, seed=1) / 4

    def block(x):
        h = gain * (x * (1 / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)))
        opened = h @ gate
        return opened / (1 + np.exp(-opened)) * (h @ up)

    model, x = model_of(block, ("b", "n", 16)), normal(2, 5, 16)
    assert_close(run(model, x), block(x))
    assert len(kinds_of_steps(model, x)) == 3


def scaled_lengths(rounding):
    """The corner of x whose lengths are 0.7 times its own, rounded."""
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Cast", ["shape"], ["real"], to=1),
        make_node("Gather", ["real", "order"], ["picked"]),
        make_node("Mul", ["picked", "factor"], ["scaled"]),
        make_node(rounding, ["scaled"], ["rounded"]),
        make_node("Cast", ["rounded"], ["ends"], to=7),
        make_node("Slice", ["x", "starts", "ends"], ["corner"]),
        make_node("Neg", ["corner"], ["y"]),
    ]
    weights = {"factor": np.float32(0.7), "starts": [0, 0], "order": [0, -1]}
    return onnx_model(nodes, {"x": normal(1, 1)}, weights)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity", "Sqrt"])
def test_lengths_that_pass_through_floats_leave_a_plan_whole(plans, rounding, optimize):
    proto = scaled_lengths(rounding)
    model = sr.load(proto, optimize=optimize)
    for shape in [(10, 30), (3, 7), (1, 20), (90, 11), (0, 4)]:
        feeds = {"x": normal(*shape)}
        assert_close(model.run(feeds)["y"], *onnx_runtime_results(proto, feeds))
    assert all(plan.rest is None for plan in plans)
    assert len(plans) == 1


def test_a_model_of_long_sounds_is_compiled_at_load(plans):
    nodes = [make_node("Conv", ["x", "w"], ["y"], strides=[320])]
    feeds = {"x": normal(1, 1, 2000)}
    proto = onnx_model(nodes, feeds, {"w": normal(2, 1, 400) / 20})
    model = sr.load(proto)
    assert len(plans) == 1
    assert_close(model.run(feeds)["y"], *onnx_runtime_results(proto, feeds))
    assert len(plans) == 1


@pytest.mark.parametrize("space", [(40,), (9, 11)])
def test_instance_norm_keeps_the_channels_last(plans, space):
    nodes = [
        make_node("Conv", ["x", "w"], ["h"]),
        make_node("InstanceNormalization", ["h", "scale", "bias"], ["n"]),
        make_node("Relu", ["n"], ["r"]),
        make_node("Conv", ["r", "w"], ["y"]),
    ]
    weights = {"w": normal(5, 5, *[3] * len(space)) / 4, "scale": normal(5), "bias": normal(5) / 2}
    feeds = {"x": normal(2, 5, *space)}
    proto = onnx_model(nodes, feeds, weights)
    assert_close(sr.load(proto).run(feeds)["y"], *onnx_runtime_results(proto, feeds))
    layouts = [step.outputs[0].view.layout for step in plans[-1].steps[:-1]]
    assert all((5, 1) in zip(each.dims, each.strides, strict=True) for each in layouts)


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    table, index = normal(3, 2), np.array([2**64 - 1], "uint64")
    model = model_of(F.gather, table, index)
    assert_close(run(model, table, np.array([2], "uint64")), table[2:])
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, table, index)
    with pytest.raises(sr.InputError, match="out of range"):
        sr.operators.GatherOperator().forward(table, index)


def test_one_mask_gives_one_count_however_often_it_is_asked(plans):
    nodes = [
        make_node("NonZero", ["x"], ["a"]),
        make_node("NonZero", ["x"], ["b"]),
        make_node("Add", ["a", "b"], ["y"]),
    ]
    x = np.array([0, 3, 0, 1, 1], "float32")
    assert sr.load(onnx_model(nodes, {"x": x})).run({"x": x})["y"].tolist() == [[2, 6, 8]]
    assert len(plans[0].launches) == 1
