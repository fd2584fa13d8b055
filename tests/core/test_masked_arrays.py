"""A masked array is refused wherever an array enters, unless it masks nothing."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import NegativeOperator


def model():
    graph = sr.Graph()
    x = graph.input("x", (None,), "float64")
    graph.output("y", x * graph.parameter("w", np.ones(3)))
    return sr.Model(graph)


ENTRIES = {
    "feed": lambda a: model().run({"x": a}),
    "update": lambda a: model().update({"w": a}),
    "operand": lambda a: sr.Graph().input("x", (3,)) + a,
    "argument": lambda a: np.average(sr.Graph().input("x", (3,)), weights=a),
    "constant": lambda a: sr.Graph().constant(a),
    "parameter": lambda a: sr.Graph().parameter("w", a),
    "tensor": sr.Tensor,
    "rows of a list": lambda a: sr.Tensor([[a, a]]),
    "function": F.reduce_mean,
    "operator": lambda a: NegativeOperator(input_tensors=[a]).compute(),
    "upstream": lambda a: NegativeOperator(input_tensors=[a.data]).grad_compute(upstream=[a]),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_only_a_mask_that_hides_nothing_is_dropped(entry):
    ENTRIES[entry](np.ma.masked_equal([1.0, 3.0, 5.0], -999))
    with pytest.raises(sr.InputError, match="masked array"):
        ENTRIES[entry](np.ma.masked_equal([1.0, 3.0, -999.0], -999))
