"""What a step in NumPy is taken to cost, which decides where a run goes and with whom."""

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.plan.steps import PythonLaunch


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_a_lookup_costs_what_it_reads(plans, dtype):
    def cost(rows, lookups):
        graph = sr.Graph()
        table = graph.parameter("table", np.ones((rows, 64), dtype))
        graph.output("y", F.gather(table, graph.input("ids", (lookups,), "int64")))
        sr.Model(graph)
        (launch,) = plans[-1].launches
        assert isinstance(launch, PythonLaunch)
        return launch.cost

    assert cost(10, 1) == cost(10_000, 1) < cost(10, 100)
