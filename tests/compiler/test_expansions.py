"""Layers that repeat are expanded once, and each still computes with its own values."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.compiler.expansions import Expansion, appearance
from serrano_py.compiler.trace import Trace
from serrano_py.operators import AbsOperator, SoftmaxOperator
from tests.compiler.checking import assert_close, model_of, normal, run, softmax


@pytest.fixture
def expansions(monkeypatch):
    """The shape of each softmax that a trace composes."""
    shapes, compose = [], SoftmaxOperator.expand

    def counted(op, graph, inputs):
        if isinstance(graph, Trace):
            shapes.append(inputs[0].spec.shape)
        return compose(op, graph, inputs)

    monkeypatch.setattr(SoftmaxOperator, "expand", counted)
    return shapes


def test_a_composite_is_composed_once_for_each_shape_and_setting(expansions):
    layers = [(normal(8, 8, seed=seed), -1) for seed in range(5)]
    layers += [(normal(8, 8, seed=5), 0), (normal(8, 4, seed=6), -1)]

    def network(x):
        for w, axis in layers:
            x = SoftmaxOperator(axis)(x @ w)
        return x

    model, x = model_of(network, ("n", 8)), normal(3, 8)
    assert expansions == [("n", 8), ("n", 8), ("n", 4)]
    expected = x
    for w, axis in layers:
        expected = softmax(expected @ w) if axis else softmax((expected @ w).T).T
    assert_close(run(model, x), expected)


def test_inputs_differ_by_their_known_values_and_by_which_are_the_same():
    graph = sr.Graph()
    x, y, z = (graph.input(name, [2]) for name in "xyz")
    one, two = (graph.constant(np.full(2, n, np.float32)) for n in (1, 2))
    assert appearance([x, y]) == appearance([z, x])
    assert len({appearance(pair) for pair in ([x, y], [x, x], [x, one], [x, two])}) == 4


def test_a_replay_gives_up_where_an_answer_is_another_value():
    """The first answer was the second input, so it is unknown which of the two was returned."""
    graph = sr.Graph()
    x, y, a, b = (graph.input(name, [2]) for name in "xyab")
    expansion = Expansion([x, y])
    expansion.record(AbsOperator(), [x], [y])
    expansion.finish([y])
    assert expansion.replay(lambda *_: [b], [a, b], {})[0] is b
    assert expansion.replay(graph.add, [a, b], {}) is None


def test_an_expansion_that_reads_a_value_from_elsewhere_is_not_kept():
    graph = sr.Graph()
    x, elsewhere = graph.input("x", [2]), graph.input("elsewhere", [2])
    expansion = Expansion([x])
    expansion.record(AbsOperator(), [elsewhere], [abs(elsewhere)])
    assert not expansion.is_complete


def test_a_replay_marks_the_narrow_floats_that_the_first_expansion_did():
    graph = sr.Graph()
    x, y, narrow_types = graph.input("x", [2]), graph.input("y", [2]), {}
    expansion, first = Expansion([x]), abs(x)
    expansion.record(AbsOperator(), [x], [first])
    expansion.note_narrow({0: np.dtype("float16")})
    expansion.finish([first])
    (second,) = expansion.replay(graph.add, [y], narrow_types)
    assert narrow_types == {second: np.float16}
