"""ONNX's own node tests, through its own runner.

A case that ends in `_expanded` repeats another with the operator's function body written out. They
take most of the time, and so run only with SERRANO_TEST_EXPANDED=1.
"""

import os
import re
import unittest
import warnings

import onnx.backend.test
import pytest

import serrano_py as sr
from serrano_py.onnx import backend
from tests.onnx_io.families.reference import node_cases

#: Each of these must be a `ModelError` at load.
REFUSED = {
    "image decoding": r"image_decoder",
    "other domains": r"adagrad|adam|(nesterov_)?momentum|flexattention(?!.*expanded)",
    "GGUF's block formats": r"dequantizepacked",
    "the rank of a value depends on data": r"affine_grid_(2d.*|3d_align_corners)_expanded",
}
#: These run, and their expected values are not ones that the specification asks for.
DISPUTED = {
    "expects one generator's draw": r"bernoulli|training_dropout(?!.*zero_ratio)",
    "spells out log(sum(exp(x))) and expects log1p's digits": (
        r"logsoftmax_small_log_probability.*_expanded(_ver18)?$"
    ),
    "expects the roundings of a softmax that is summed in float16": (
        r"attention_4d_causal_fp16_expanded"
    ),
    "expects the largest weighted corner, not the largest interpolated sample": "roialign_mode_max",
    "counts cells beyond the padding, unlike ONNX Runtime and PyTorch": (
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ),
}
#: The runner takes the length of each tensor in a sequence, and so fails on a scalar.
BEYOND_THE_RUNNER = "test_loop16_seq_none"


def is_among(name, patterns):
    return any(re.match(f"test_({pattern})", name) for pattern in patterns.values())


def is_run(name):
    is_wanted = "_expanded" not in name or os.environ.get("SERRANO_TEST_EXPANDED")
    return is_wanted and name != BEYOND_THE_RUNNER and not is_among(name, REFUSED | DISPUTED)


def runners_tests():
    with warnings.catch_warnings(action="ignore"):
        suite = onnx.backend.test.BackendTest(backend, __name__).test_cases
    tests = vars(suite["OnnxBackendNodeModelTest"])
    return {case.name: tests[f"{case.name}_cpu"] for case in node_cases() if is_run(case.name)}


TestNodes = type("TestNodes", (unittest.TestCase,), runners_tests())


@pytest.mark.parametrize(
    "case", [case for case in node_cases() if is_among(case.name, REFUSED)], ids=lambda c: c.name
)
def test_what_is_out_of_scope_is_refused_at_load(case):
    with pytest.raises(sr.ModelError):
        backend.prepare(case.model)


def test_a_sequence_may_hold_a_scalar():
    (case,) = (case for case in node_cases() if case.name == BEYOND_THE_RUNNER)
    ((inputs, (expected,)),) = case.data_sets
    (got,) = backend.prepare(case.model).run(inputs)
    assert [x.tolist() for x in got] == [x.tolist() for x in expected]
