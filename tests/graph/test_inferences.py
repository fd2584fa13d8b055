"""A composite is inferred once for shapes that differ only in their unnamed axes."""

import dataclasses

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from serrano_py.operators import PadOperator


def test_unnamed_axes_are_renamed_and_named_ones_are_not(monkeypatch):
    calls, infer = [], PadOperator.infer
    monkeypatch.setattr(PadOperator, "infer", lambda op, x: calls.append(x.shape) or infer(op, x))
    graph = sr.Graph()
    for index, shape in enumerate([(None, None), (None, None), ("n", None), ("m", None)] * 2):
        x = graph.input(f"x{index}", shape)
        rows, columns = x.spec.dims
        assert PadOperator([1, 0, 2, 4])(x).spec.dims == (rows + 3, columns + 4)
    assert calls == [(None, None), ("n", None), ("m", None)]


def test_lengths_that_only_a_run_can_tell_are_not_shared():
    graph = sr.Graph()
    x = graph.input("x", [5])
    first, second = (PadOperator(graph.input(name, [2], "int64"))(x) for name in "ab")
    assert first.spec.shape == second.spec.shape == (None,)
    assert first.spec.dims != second.spec.dims


def test_known_settings_are_told_apart():
    graph = sr.Graph()
    x = graph.input("x", [5])
    assert [PadOperator(graph.constant([n, 1]))(x).shape for n in (1, 2)] == [(7,), (8,)]


@pytest.mark.parametrize("options", [{}, {"unsafe_hash": True}], ids=["unhashable", "all equal"])
def test_a_watched_gradient_does_not_rest_on_its_operators_equality(options):
    @dataclasses.dataclass(**options)
    class Scale(sr.Operator):
        factor: float = dataclasses.field(compare=False)

        def __post_init__(self):
            super().__init__(computation_delegate=Profiler())

        def infer(self, x):
            return [x]

        def forward(self, x):
            return [x * self.factor]

        def gradient(self, inputs, outputs, upstream):
            return [upstream[0] * self.factor]

    graph = sr.Graph()
    x = graph.input("x", [2])
    graph.output("slope", sr.gradients((Scale(2.0)(x) + Scale(3.0)(x)).sum(), [x])[0])
    assert sr.Model(graph).run({"x": np.ones(2, "f")})["slope"].tolist() == [5, 5]
