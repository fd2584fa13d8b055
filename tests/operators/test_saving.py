"""Each operator through an ONNX file, here and in ONNX Runtime, and through a lone node."""

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import stats

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.settings import signature_of
from serrano_py.graph.values import interpret
from serrano_py.onnx_io.saving import save
from tests.operators.catalogue import (
    DETERMINISTIC,
    RECORDS,
    assert_all_close,
    build,
    each_case,
    feeds_of,
)
from tests.operators.records import entrywise

ONE_THREAD = onnxruntime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1


def operators_of(model):
    return [(each.name, signature_of(each.operator)) for each in model.graph.operations]


@each_case(RECORDS)
def test_saved_model(record, case, tmp_path):
    arrays, path = case.arrays("float32"), tmp_path / "model.onnx"
    model = sr.Model(build(record.operator(**case.settings), arrays)[0])
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    loaded = sr.load(path)
    assert operators_of(loaded) == operators_of(model)

    feeds, expected = feeds_of(arrays), record.expected(case, arrays)
    theirs = onnxruntime.InferenceSession(path, ONE_THREAD).run(None, feeds)
    if record.distribution is None:
        assert_all_close(theirs, expected)
    else:
        assert [(y.shape, y.dtype) for y in theirs] == [(y.shape, y.dtype) for y in expected]
        assert stats.kstest(theirs[0].ravel(), record.distribution.cdf).statistic < 0.05
        expected = list(model.run(feeds).values())
    assert_all_close(list(loaded.run(feeds).values()), expected)


@each_case(record for record in DETERMINISTIC if record not in entrywise.RECORDS)
def test_saved_gradient(record, case, tmp_path):
    """Gradients are made of operators that are not public, and so have no records."""
    arrays = case.arrays("float32")
    graph, inputs, (y, *_) = build(record.operator(**case.settings), arrays)
    floats = [x for x in inputs if x.dtype == np.float32]
    for x, gradient in zip(floats, sr.gradients(np.sin(y.astype("float32")), floats), strict=True):
        graph.output(f"d{x.name}", gradient)
    save(graph, tmp_path / "model.onnx")  # with no model, nothing is compiled
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", ONE_THREAD)
    ours = interpret(list(graph.outputs.values()), dict(zip(inputs, arrays, strict=True)))
    for got, wanted in zip(session.run(None, feeds_of(arrays)), ours, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize("label", [-1, 3])
def test_another_runtime_refuses_a_label_that_is_out_of_range(label, tmp_path):
    arrays = [np.zeros((1, 3), np.float32), np.array([label])]
    sr.Model(build(F.softmax_cross_entropy, arrays)[0]).save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", ONE_THREAD)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, feeds_of(arrays))


@each_case(RECORDS)
def test_exported_node(record, case):
    op = record.operator(**case.settings, operator_label="mine")
    node = onnx.NodeProto.FromString(op.export_proto().SerializeToString())
    assert repr(sr.Operator.from_proto(node)) == repr(op)
