"""A name that a user or a file chose reaches a terminal as text, and never as a command."""

import traceback

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.delegates import NumericsCheck, Profiler
from tests.onnx_io.small_models import X, onnx_model

NAME, SPELT = "a\x1b[2J\r\n\x9b\u202eé", r"a\x1b[2J\r\n\x9b\u202eé"


@pytest.fixture
def y():
    x = sr.Graph().input(NAME, (NAME, 4))
    return x.graph.output(f"{NAME}!", O.LogOperator(operator_label=f"{NAME}?")(x))


def test_descriptions(y):
    model, profiler = sr.Model(y.graph), Profiler()
    model.run({NAME: X}, delegate=profiler)
    shown = [y, y.spec, y.shape, y.operation, y.operation.operator, y.graph, model, model.inputs]
    shown += [sr.Tensor(1, NAME), profiler.records]
    for text in [*map(repr, shown), y.to_math(), profiler.table("label").split("\n")[1]]:
        assert text.isprintable() and SPELT in text
    assert y.to_math() == f"log({SPELT})"


@pytest.mark.parametrize(
    "fail",
    [
        lambda y: y + np.ones((2, 3), np.float32),
        lambda y: sr.Model(y.graph).run({NAME: X.T}),
        lambda y: sr.Model(y.graph).run({NAME: -abs(X)}, delegate=NumericsCheck()),
        lambda y: F.check_numerics(np.nan * X, NAME),
        lambda y: sr.load(NAME),
        lambda y: sr.load(onnx_model([onnx.helper.make_node(NAME, ["x"], ["y"])], {"x": X})),
    ],
)
def test_errors(y, fail):
    with pytest.raises(sr.SerranoError) as raised:
        fail(y)
    (line,) = traceback.format_exception_only(raised.value)
    assert line.removesuffix("\n").isprintable() and SPELT in line


def test_a_message_keeps_its_own_lines():
    class Picky(sr.Operator):
        def infer(self, x):
            return [x]

        def forward(self, x):
            raise sr.InputError(f"cannot take\n{x}\x1b")

    with pytest.raises(sr.InputError) as raised:
        Picky()(np.array([[1], [2]]))
    assert str(raised.value).endswith("cannot take\n[[1]\n [2]]\\x1b")
