"""Composites whose NumPy form is written out, since data decides their shapes and plans call it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.core import inference
from serrano_py.operators.composite import Composite

X = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
IDS = np.array([[2, 0, 2], [1, 1, 0], [0, 2, 2], [4, 0, 1]])
CALLS = [
    (O.DynamicPartitionOperator(5), [X, IDS]),
    (O.DynamicPartitionOperator(5), [X.T, IDS.T[:2, 0]]),
    (O.DynamicPartitionOperator(2), [X, np.array(1, np.uint8)]),
    (O.DynamicPartitionOperator(2), [X[:0], IDS[:0]]),
    (O.DynamicStitchOperator(), [IDS, X]),
    (O.DynamicStitchOperator(), [IDS.T, IDS[::-1, 0], X.swapaxes(0, 1), -X[:, 0]]),
    (O.DynamicStitchOperator(), [np.array(3, np.uint8), IDS[0, :0], X[0], X[:0]]),
    (O.DynamicStitchOperator(), [IDS[:0], X[:0]]),
    (O.ConstantOfShapeOperator(np.int8(7)), [np.array([2, 0, 3])]),
    (O.ConstantOfShapeOperator(1.5), [np.array([2, 3], np.uint8)]),
    (O.ConstantOfShapeOperator(True), [np.array([], np.int64)]),
]


@pytest.mark.parametrize(("op", "arrays"), CALLS)
def test_the_numpy_form_is_that_of_the_parts(op, arrays):
    wanted = Composite.forward(op, *arrays)
    for got, right in zip(inference.forward(op, arrays), wanted, strict=True):
        assert_array_equal(got, right, strict=True)


@pytest.mark.parametrize(("op", "arrays"), CALLS)
def test_a_repeated_call_builds_no_graph(op, arrays, monkeypatch):
    op(*arrays)
    monkeypatch.delattr(Composite, "_sketch")
    op(*arrays)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.dynamic_stitch([np.array([2**45])], [X[:1]]),
        lambda: F.constant_of_shape(np.array([2**45, 2])),
    ],
)
def test_a_result_beyond_the_memory_is_refused(call):
    with pytest.raises(sr.InputError, match="there is room for"):
        call()


@pytest.mark.parametrize("other", [X[:, :2], X.astype(np.float64)])
def test_only_like_rows_are_stitched(other):
    with pytest.raises(sr.InputError, match=r"DynamicStitch.*cannot join"):
        F.dynamic_stitch([IDS[:, 0], IDS[:, 1]], [X, other])
