"""An answer about sizes holds wherever the guards that it left behind do."""

import itertools
import operator

import pytest

import serrano_py as sr
from serrano_py.core import assumptions, sizes
from serrano_py.plan.evaluators import checker, evaluator

A, B = sizes.variable("a"), sizes.variable("b")
FORMS = [A, B, 1, 3, A + B, 2 * A, A * B, A // 2, B - 1]
POINTS = list(itertools.product(range(5), repeat=2))


@pytest.mark.parametrize(
    ("question", "truth"),
    [
        (assumptions.is_equal, operator.eq),
        (assumptions.is_less, operator.lt),
        (assumptions.minimum, min),
        (assumptions.maximum, max),
    ],
)
@pytest.mark.parametrize("example", [(0, 0), (1, 3), (2, 2), (4, 2)])
def test_guards_cover_the_answers(question, truth, example):
    for x, y in itertools.permutations(FORMS, 2):
        assumed = assumptions.Assumptions({A.atom: example[0], B.atom: example[1]}, real=True)
        with assumed.active():
            answer = question(x, y)
        accepts, values = checker([A, B], assumed.guards), evaluator([A, B], [answer, x, y])
        assert accepts(example)
        for got, *operands in map(values, filter(accepts, POINTS)):
            assert got == truth(*operands)


def test_while_a_graph_is_built_only_forms_answer():
    assert assumptions.is_equal(A, B) is None
    assert assumptions.is_equal(A + 1, 0) is False
    assert assumptions.is_less(A, A + B + 1) is True
    assert assumptions.concrete(A) is None


def test_broadcasting_leaves_open_which_axis_is_one():
    assert assumptions.broadcast((A, 1, A), (3, B, A)) == (3, B, A)
    assert assumptions.broadcast((A,), (B,))[0] not in (A, B)
    with pytest.raises(sr.InputError, match=r"\(2,\) with \(3,\)"):
        assumptions.broadcast((2,), (3,))


@pytest.mark.parametrize("example", [3, 5, 8])
def test_the_guard_of_a_maximum_admits_the_tie(example):
    assumed = assumptions.Assumptions({A.atom: example}, real=True)
    with assumed.active():
        assumptions.maximum(A - 5, 0), assumptions.maximum(5 - A, 0), assumptions.minimum(A, 5)
    assert len(assumed.guards) == 1
    assert checker([A], assumed.guards)([5])
