"""Symbolic sizes agree with Python's integers at every value."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serrano_py.core import sizes
from serrano_py.plan.evaluators import evaluator

A, B = sizes.variable("a"), sizes.variable("b")
#: Each on sizes, and on integers. A divisor is made positive first.
OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.sub, operator.mul)],
    *[(each, each) for each in (lambda x, y: x // (y * y + 1), lambda x, y: x % (y * y + 1))],
    (lambda x, y: x * (y * y + 1) // (y * y + 1), lambda x, y: x),
    (sizes.larger, max),
    (sizes.smaller, min),
]
trees = st.recursive(
    st.sampled_from([A, B]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)


def folded(tree, numbers=None):
    if isinstance(tree, tuple):
        return tree[0][bool(numbers)](folded(tree[1], numbers), folded(tree[2], numbers))
    return numbers.get(tree, tree) if numbers else tree


@given(trees, st.integers(0, 20), st.integers(0, 20))
def test_a_form_has_the_value_of_its_arithmetic(tree, a, b):
    form, expected = folded(tree), folded(tree, {A: a, B: b})
    assert sizes.substitute(form, {A.atom: a, B.atom: b}) == expected
    assert evaluator([A, B], [form])([a, b]) == [expected]
    assert expected >= 0 or not sizes.is_nonnegative(form)


def test_equal_polynomials_have_one_form():
    assert A * (B + 2) == B * A + A + A
    assert (A * A - B * B) // (A + B) == A - B
    assert (12 * A + 24) // 12 == A + 2
    assert type(A + 3 - A) is int


def test_only_names_make_variables_equal():
    assert sizes.variable("a") == A
    assert sizes.variable() != sizes.variable()


def test_a_name_is_never_code():
    odd = sizes.variable("1/0")
    assert evaluator([odd], [odd * 2 // 3])([9]) == [6]


@pytest.mark.parametrize("count", [0, 1, 33, 500])
def test_many_lengths_end_to_end_stay_short(count):
    dims = [sizes.variable() + i % 2 for i in range(count)]
    values = {atom: i % 7 for i, dim in enumerate(dims) for atom in sizes.atoms_of(dim)}
    ends = [*sizes.starts(dims), sizes.total(dims)]
    lengths = [i % 7 + i % 2 for i in range(count)]
    assert [sizes.substitute(end, values) for end in ends] == [
        sum(lengths[:i]) for i in range(count + 1)
    ]
    assert all(isinstance(end, int) or len(end.terms) < 50 for end in ends)
