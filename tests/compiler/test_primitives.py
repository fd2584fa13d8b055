"""The set of primitives is closed: each built-in operator is in it, or never outlasts the trace."""

import importlib
import pkgutil
from types import SimpleNamespace

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler.primitives import PRIMITIVES, Category, category_of
from serrano_py.core import settings
from serrano_py.graph.control import ControlFlow
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.views import Assembly, Reshaping, ViewOperator
from serrano_py.plan.constants import Repacking
from tests.compiler.verifier import verify_trace

LISTED = [kind for kinds in PRIMITIVES.values() for kind in kinds]
#: The trace replaces these by their parts, by a formula, and by a Reshape.
REPLACED = (Composite, ElementwiseOperator, Reshaping)
#: These compute nothing: one marks a place in a backward pass, one names a map's batch, and one is
#: replaced by its function's nodes as it enters a graph.
MARKERS = {"EdgeOperator", "BatchOperator", "FunctionOperator"}


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_each_built_in_operator_has_exactly_one_category():
    for module in pkgutil.walk_packages(sr.__path__, "serrano_py."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    assert len(LISTED) == len(set(LISTED))
    ours = set(filter(settings.is_ours, subclasses(sr.Operator)))
    bases = {base for kind in ours for base in kind.__mro__[1:]}
    unlisted = ours - set(LISTED) - bases
    # A back end makes the `Repacking`s, for its weights.
    left = {kind.__name__ for kind in unlisted if not issubclass(kind, (*REPLACED, Repacking))}
    assert left == MARKERS, "list a new primitive in compiler/primitives.py"


@pytest.mark.parametrize(
    ("category", "base"),
    [
        (Category.FORMULA, ElementwiseOperator),
        (Category.VIEW, ViewOperator),
        (Category.COPY, Assembly),
        (Category.CONTROL_FLOW, ControlFlow),
    ],
)
def test_a_category_is_what_lowering_takes_it_for(category, base):
    assert {kind for kind in LISTED if issubclass(kind, base)} == set(PRIMITIVES[category])


def test_no_primitive_is_composite():
    assert not [kind for kind in LISTED if issubclass(kind, Composite)]


def test_a_subclass_has_the_category_of_its_base():
    class Lookup(GatherOperator):
        pass

    assert category_of(Lookup()) is Category.KERNEL


@pytest.mark.parametrize("function", [abs, F.softmax, np.squeeze])
def test_the_verifier_refuses_a_node_that_is_no_primitive(function):
    graph = sr.Graph()
    function(graph.input("x", (2, 1, 4)))
    with pytest.raises(AssertionError, match="is no primitive"):
        verify_trace(SimpleNamespace(as_written=()), graph.operations)
