"""`model.parameters` is a dictionary of arrays, although it unpacks only what is read."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import normal
from tests.scenes import peak_of

WEIGHTS = {f"w{index}": normal(256, 256, seed=index) for index in range(8)}
EACH = WEIGHTS["w0"].nbytes


@pytest.fixture
def model():
    graph = sr.Graph()
    x = graph.input("x", ("n", 256))
    for name, w in WEIGHTS.items():
        x = x @ graph.parameter(name, w)
    graph.output("y", x)
    return sr.Model(graph)


def test_only_what_is_read_is_unpacked(model):
    assert EACH <= peak_of(lambda: model.parameters["w3"]) < 2.5 * EACH
    assert peak_of(lambda: next(iter(model.parameters.values()))) < 2.5 * EACH
    assert peak_of(lambda: [model.parameters[name].sum() for name in WEIGHTS]) < 3.5 * EACH
    assert peak_of(lambda: ([*model.parameters], "w3" in model.parameters, model.graph)) < EACH


@pytest.mark.parametrize(
    "read",
    [
        dict,
        copy.copy,
        copy.deepcopy,
        lambda p: p.copy(),
        lambda p: p | {},
        lambda p: {} | p,
        lambda p: dict(**p),
        lambda p: dict(p.items()),
        lambda p: dict(zip(p, p.values(), strict=True)),
        lambda p: dict(reversed(p.items())),
        lambda p: dict(zip(reversed(p), reversed(p.values()), strict=True)),
        lambda p: pickle.loads(pickle.dumps(p)),
        lambda p: {name: p.get(name) for name in p},
        lambda p: {name: p.setdefault(name) for name in p},
        lambda p: {name: p.pop(name) for name in list(p)},
        lambda p: dict(p.popitem() for _ in WEIGHTS),
    ],
)
def test_every_way_to_read_a_dictionary_gives_arrays(model, read):
    found = read(model.parameters)
    assert type(found) is dict and {type(w) for w in found.values()} == {np.ndarray}
    np.testing.assert_equal(found, WEIGHTS)


def test_it_holds_what_it_has_handed_out(model):
    """A writer such as safetensors keeps only each array's address while it goes through them."""
    parameters = model.parameters
    seen = {name: weakref.ref(w) for name, w in parameters.items()}
    assert all(seen[name]() is parameters[name] is parameters.get(name) for name in WEIGHTS)
    assert parameters == parameters.copy()


def test_it_keeps_its_version_and_is_the_callers_to_change(model):
    before, changed, graph = model.parameters, model.parameters, model.graph
    changed["w0"] = -changed["w0"]
    np.testing.assert_equal(model.parameters, WEIGHTS)
    model.update(changed)
    np.testing.assert_equal(model.parameters, WEIGHTS | {"w0": -WEIGHTS["w0"]})
    np.testing.assert_equal(before, WEIGHTS)
    np.testing.assert_equal(sr.Model(graph).parameters, WEIGHTS)
    assert repr(before) == repr(WEIGHTS)
