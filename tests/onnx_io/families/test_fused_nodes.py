"""ONNX Runtime's fused float operators, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import serrano_py as sr
from tests.onnx_io.families.fused_nodes import CASES, real
from tests.onnx_io.families.reference import numpy_forms
from tests.onnx_io.small_models import onnx_runtime_results


def assert_agree(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_node_and_its_saved_file_agree_with_onnx_runtime(case, tmp_path):
    expected, model = onnx_runtime_results(case.model, case.feeds), sr.load(case.model)
    assert_agree(model.run(case.feeds).values(), expected)
    assert case.feeds_a_size or numpy_forms(model, case.feeds) == []
    model.save(path := tmp_path / "saved.onnx")
    saved, node = onnx.load(path), case.model.graph.node[-1]
    assert_agree(onnx_runtime_results(saved, case.feeds), expected)
    assert_agree(sr.load(path).run(case.feeds).values(), expected)
    if node.domain:
        again = saved.graph.node[-1]
        assert (again.op_type, again.input, again.output) == (node.op_type, node.input, node.output)


@pytest.mark.parametrize("case", {str(case): case for case in CASES}.values(), ids=str)
def test_gradients_are_the_slopes_of_onnx_runtimes_results(case):
    """Of the last case of each operator."""
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in case.model.graph.initializer}
    model = sr.load(case.model)
    values = {name: weights[name] for name in model.parameters} | case.feeds
    moves = {
        name: real(*x.shape, seed=1000 + seed)
        for seed, (name, x) in enumerate(values.items())
        if x.dtype.kind == "f"
    }

    def moved(step):
        given = values | {name: values[name] + step * move for name, move in moves.items()}
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        for w in proto.graph.initializer:
            w.CopyFrom(onnx.numpy_helper.from_array((weights | given)[w.name], w.name))
        return onnx_runtime_results(proto, {name: given[name] for name in case.feeds})[0]

    slopes = (moved(1e-4).astype(float) - moved(-1e-4)) / 2e-4
    upstream = real(*slopes.shape, seed=999)
    _, grads = model.grad(case.feeds, {"y": upstream}, list(moves))
    slope = sum((grads[name] * move).sum() for name, move in moves.items())
    tolerance = 0.01 * (1 + np.linalg.norm(slopes))
    assert slope == pytest.approx((slopes * upstream).sum(), abs=tolerance)
