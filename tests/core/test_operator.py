"""What an operator says about itself and its tensors before anything runs."""

import functools

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.core.dtypes import read_only
from serrano_py.operators import AddOperator, GatherOperator, MatMulOperator, ScaleOperator

ONES = np.ones((2, 3), "float32")


def test_an_operator_satisfies_the_protocol():
    assert isinstance(AddOperator(), sr.ComputableOperator)
    assert not isinstance(object(), sr.ComputableOperator)


def test_output_shapes():
    assert AddOperator().output_shape([(2, 3), (3,)]) == [(2, 3)]
    assert MatMulOperator().output_shape([("batch", 4), (4, 5)]) == [("batch", 5)]
    assert GatherOperator(1).output_shape([(2, 3), (7, 8)]) == [(2, 7, 8)]


@pytest.mark.parametrize("shapes", [[(2, 3), (4,)], [(2, 3)], [], [(1,)] * 3, [(-1,), (1,)]])
def test_shapes_that_do_not_fit_have_no_output_shape(shapes):
    assert AddOperator().output_shape(shapes) is None


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"input_tensors": [ONES, ONES.T]}, "(3, 2)"),
        ({"input_tensors": [ONES]}, "2"),
        ({"input_tensors": []}, "2"),
        ({"input_type": "float64"}, "float64"),
        ({"output_tensors": [ONES.T.copy()]}, "(3, 2)"),
        ({"output_tensors": [ONES.astype("int32")]}, "int32"),
        ({"output_tensors": [ONES.copy(), ONES.copy()]}, "2"),
        ({"output_tensors": [read_only(ONES)]}, "read-only"),
    ],
)
def test_a_failed_check_says_why_and_compute_says_the_same(options, why):
    op = AddOperator(operator_label="total", **{"input_tensors": [ONES, ONES], **options})
    ok, message = check = op.input_output_tensors_check()
    assert not ok and not check
    assert "total" in message and why in message
    with pytest.raises(sr.InputError) as caught:
        op.compute()
    assert str(caught.value) == message


def test_a_check_that_passes():
    assert AddOperator(input_tensors=[ONES, ONES]).input_output_tensors_check() == (True, "")


def test_settings_cannot_change():
    with pytest.raises(AttributeError, match="constant"):
        ScaleOperator(2.0).constant = 3.0


def test_one_array_is_not_a_list_of_tensors():
    with pytest.raises(sr.InputError, match="lists"):
        AddOperator(input_tensors=ONES)


@pytest.mark.parametrize(
    "name",
    ["is_random", "expressions", "has_effects", "operator_kind", "_inputs", "_results", "_label"],
)
@pytest.mark.parametrize("base", [sr.Operator, sr.ElementwiseOperator])
def test_a_users_attribute_is_only_an_attribute(base, name):
    methods = {"formula": lambda self, x: x * getattr(self, name)}
    if base is sr.Operator:
        methods = {"infer": lambda _, x: [x], "forward": lambda self, x: [x * getattr(self, name)]}
    op, graph = type("Times", (base,), methods)(input_tensors=[ONES]), sr.Graph()
    setattr(op, name, 3)
    graph.output("y", op(graph.input("x", (2, 3))))
    assert (op.compute()[0].numpy() == 3).all() and getattr(op, name) == 3
    assert (sr.Model(graph).run({"x": ONES})["y"] == 3).all() and op.operator_label == "Times"


def test_a_users_method_is_called_whatever_it_is_named():
    class Louder(AddOperator):
        @functools.wraps(AddOperator.forward)
        def forward(self, a, b):
            return [a + b + 100]

    assert (Louder()(ONES, ONES) == 102).all()
