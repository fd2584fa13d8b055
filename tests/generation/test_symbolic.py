"""A symbolic run gives each value its own term, however alike two layers look."""

import numpy as np

import serrano_py as sr
from serrano_py.core import settings
from serrano_py.core.assumptions import Assumptions
from serrano_py.generation import terms
from serrano_py.generation.elements import Elements
from serrano_py.generation.symbolic import SymbolicRun
from serrano_py.operators import SliceOperator
from serrano_py.operators.composite import Composite
from serrano_py.plan.segment import whole


class Window(Composite):
    """Two elements of `x`, from a `start` that is data."""

    def infer(self, x, start):
        return [x.with_dims([2])]

    def compose(self, x, start):
        return [SliceOperator(start, start + 2, [0])(x)]


def test_a_repeated_composite_takes_its_settings_from_its_own_inputs(monkeypatch):
    monkeypatch.setattr(settings, "_registered", {*settings._registered, Window})
    graph = sr.Graph()
    table = graph.constant(np.float32([5, 5, 7, 7]))
    starts = {"first": 0, "second": 2}
    outputs = [Window()(table, graph.input(name, [1], "int64")) for name in starts]
    feeds = {name: Elements(terms.size(start), (1,)) for name, start in starts.items()}
    assumptions = Assumptions({}, real=True)
    with assumptions.active():
        first, second = SymbolicRun({}, assumptions, {}).outputs_for(whole(outputs), feeds)
    assert first.term.equals(5)
    assert second.term.equals(7)
