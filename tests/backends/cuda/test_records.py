"""Each operator's record, on the GPU. The stand-in takes float32 alone: compiling is slow."""

import os

import numpy as np
import pytest

import serrano_py as sr
from tests.operators.catalogue import DETERMINISTIC, assert_all_close, each_case
from tests.operators.records import entrywise
from tests.operators.test_gradients import difference, like
from tests.operators.test_values import SPECIAL, dtypes_of

GPU = sr.ComputationMode.GPU


@each_case(DETERMINISTIC)
def test_values(gpu, record, case):
    for dtype in dtypes_of(record) if gpu.is_real else ["float32"]:
        arrays = case.arrays(dtype)
        op = record.operator(**case.settings, input_tensors=arrays)
        assert_all_close(op.compute(GPU), record.expected(case, arrays))


@each_case(record for record in entrywise.RECORDS if not record.is_approximate)
def test_special_values(gpu, record, case):
    values = np.array(SPECIAL, "float32")
    arrays = [np.repeat(values, len(values)), np.tile(values, len(values))][: len(case.inputs)]
    op = record.operator(**case.settings, input_tensors=arrays)
    assert_all_close(op.compute(GPU), record.expected(case, arrays))


@each_case(r for r in DETERMINISTIC if r not in entrywise.RECORDS)
def test_gradients(gpu, record, case):
    """Those of entrywise operators are only more formulas."""
    if not (gpu.is_real or case is record.cases[0] or os.environ.get("SERRANO_TEST_EXPANDED")):
        pytest.skip(
            "The stand-in takes each operator's first case, without SERRANO_TEST_EXPANDED=1."
        )
    arrays = case.arrays("float64")
    expected = record.expected(case, arrays)
    directions, weights = like(arrays, 1), like(expected, 2)

    def objective(arrays):
        pairs = zip(record.expected(case, arrays), weights, strict=True)
        return [sum((y * w).sum() for y, w in pairs if w is not None)]

    upstream = [y if w is None else w for y, w in zip(expected, weights, strict=True)]
    grads = record.operator(**case.settings, input_tensors=arrays).grad_compute(GPU, upstream)
    along = [d for d in directions if d is not None]
    slope = sum((g * d).sum() for g, d in zip(grads.values(), along, strict=True))
    wanted = 0 if record.stops_gradient else difference(objective, arrays, directions)[0]
    np.testing.assert_allclose(slope, wanted, rtol=1e-6, atol=1e-6)
