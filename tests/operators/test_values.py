"""Each operator's results, dtypes, shapes and refusals, against its record."""

import itertools
import re

import numpy as np
import pytest
from scipy import stats

import serrano_py as sr
from serrano_py import functions
from serrano_py.compiler.lowering import Lowering
from serrano_py.core import inference
from serrano_py.delegates import Profiler
from serrano_py.graph.printing import function_name
from tests.operators.catalogue import (
    DETERMINISTIC,
    RECORDS,
    assert_all_close,
    build,
    each_case,
    feeds_of,
)
from tests.operators.record import CLASSES, B, listed
from tests.operators.records import entrywise

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, 2.5, -3, 2**-60, 100, -100, np.inf, -np.inf, np.nan]


def test_each_public_operator_has_one_record():
    assert sorted(record.kind for record in RECORDS) == sorted(CLASSES)


def test_each_public_function_is_an_operators():
    covered = {record.function.__name__ for record in RECORDS}
    assert set(functions.__all__) - covered == {"cond", "case", "scan", "fori_loop", "while_loop"}


def test_text_calls_an_operator_by_the_name_of_its_function():
    assert [r.kind for r in RECORDS if function_name(r.kind) != r.function.__name__] == []


def dtypes_of(record):
    return ["float16", "float32", "float64", *["int32"] * record.integers]


@each_case(DETERMINISTIC)
def test_values_and_dtypes(record, case):
    for dtype in dtypes_of(record):
        arrays = case.arrays(dtype)
        op = record.operator(**case.settings, input_tensors=arrays)
        assert op.input_output_tensors_check() == (True, "")
        assert_all_close(op.compute(), record.expected(case, arrays))


@each_case(DETERMINISTIC)
def test_numpy_form(record, case):
    for dtype, batch in itertools.product(dtypes_of(record), [B, 1]):
        arrays = case.arrays(dtype, batch)
        results = inference.forward(record.operator(**case.settings), arrays)
        assert_all_close(results, record.expected(case, arrays))


@each_case(DETERMINISTIC)
def test_function(record, case):
    arrays = case.arrays("float32")
    results = (record.call or record.function)(*arrays, **case.settings)
    assert_all_close(results, record.expected(case, arrays))


@each_case(RECORDS)
def test_output_shape(record, case):
    arrays = case.arrays("float32")
    shapes = record.operator(**case.settings).output_shape([x.shape for x in arrays])
    for shape, wanted in zip(shapes, record.expected(case, arrays), strict=True):
        assert all(n in (None, length) for n, length in zip(shape, wanted.shape, strict=True))
        assert None not in shape or re.match("Non|Dynamic|ConstantOfShape", record.kind)


@each_case(DETERMINISTIC)
def test_one_model_takes_any_batch(record, case):
    graph, _, outputs = build(record.operator(**case.settings), case.arrays("float32"))
    model = sr.Model(graph)
    for batch in (B, 1, 0, 2):
        arrays = case.arrays("float32", batch)
        expected = record.expected(case, arrays)
        assert_all_close(list(model.run(feeds_of(arrays)).values()), expected)
        for symbol, wanted in zip(outputs, expected, strict=True):
            declared = [batch if n == "batch" else n for n in symbol.shape]
            assert symbol.dtype == wanted.dtype
            assert all(n in (None, m) for n, m in zip(declared, wanted.shape, strict=True))


@pytest.mark.parametrize(
    ("record", "message", "case"),
    [pytest.param(r, *bad, id=f"{r.kind}-{bad[0]}") for r in RECORDS for bad in r.bad.items()],
)
def test_bad_input_is_refused(record, message, case):
    with pytest.raises(sr.InputError, match=re.escape(message)):
        record.operator(**case.settings)(*case.arrays("float32"))


@each_case(record for record in entrywise.RECORDS if not record.is_approximate)
def test_special_values(record, case):
    for dtype in ("float32", "float64"):
        values = np.array(SPECIAL, dtype)
        arrays = [values[:, None].repeat(len(values), 1), values][: len(case.inputs)]
        assert_all_close(record.operator(**case.settings)(*arrays), record.expected(case, arrays))


@each_case(entrywise.RECORDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_entrywise_operators_fuse_into_one_kernel(record, case, dtype, monkeypatch):
    def refuse(self, op, *_):
        pytest.fail(f"{op} runs in Python.")

    monkeypatch.setattr(Lowering, "_call_forward", refuse)
    op, arrays = record.operator(**case.settings), case.arrays(dtype)
    graph, _, _ = build(lambda x, *others: functions.where(op(x - 0.001, *others), x, 7), arrays)
    profiler = Profiler()
    sr.Model(graph).run(feeds_of(arrays), delegate=profiler)
    (step,) = profiler.records
    assert {record.kind, "Subtract", "Where"} <= set(step.nodes)


@each_case(record for record in RECORDS if record.distribution is not None)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_draws_follow_their_distribution(record, case, dtype):
    if record.kind == "RandomIntegers":
        dtype = dtype.replace("float", "int")
    (sample,) = listed(record.function(**case.settings, dtype=dtype))
    assert (sample.shape, sample.dtype) == (case.settings["shape"], dtype)
    assert stats.kstest(sample.ravel().astype(float), record.distribution.cdf).pvalue > 0.001
    np.testing.assert_array_equal(record.operator(**case.settings, dtype=dtype)(), sample)
