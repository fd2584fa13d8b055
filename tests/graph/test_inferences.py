"""A composite is inferred once for shapes that differ only in their unnamed axes."""

import serrano_py as sr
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
