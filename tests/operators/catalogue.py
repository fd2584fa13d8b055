"""Every record, and what the tests that they drive have in common."""

import numpy as np
import pytest

import serrano_py as sr
from tests.operators.record import B, listed
from tests.operators.records import entrywise, images, networks, recurrent, shapes

RECORDS = [
    *entrywise.RECORDS,
    *shapes.RECORDS,
    *networks.RECORDS,
    *images.RECORDS,
    *recurrent.RECORDS,
]
DETERMINISTIC = [record for record in RECORDS if record.distribution is None]
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def each_case(records):
    return pytest.mark.parametrize(
        ("record", "case"),
        [
            pytest.param(record, case, id=f"{record.kind}-{index}")
            for record in records
            for index, case in enumerate(record.cases)
        ],
    )


def assert_all_close(results, expected):
    for got, wanted in zip(listed(results), expected, strict=True):
        tolerance = TOLERANCES.get(wanted.dtype.name, 0)
        np.testing.assert_allclose(np.asarray(got), wanted, tolerance, tolerance, strict=True)


def feeds_of(arrays):
    return {f"x{index}": array for index, array in enumerate(arrays)}


def build(op, arrays):
    """A graph of `op` alone whose batch axes are open, with its inputs and its outputs."""
    graph = sr.Graph()
    inputs = [
        graph.input(name, ["batch" if n == B else n for n in x.shape], x.dtype)
        for name, x in feeds_of(arrays).items()
    ]
    results = listed(op(*inputs)) if inputs else graph.apply(op, [])
    return graph, inputs, [graph.output(f"y{index}", y) for index, y in enumerate(results)]
