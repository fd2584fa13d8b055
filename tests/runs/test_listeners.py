"""What counts as a delegate."""

import types
import warnings

import pytest

import serrano_py as sr
from serrano_py import delegates
from serrano_py.operators import ExpOperator
from tests.scenes import CALLBACKS, FEEDS, X, delegate, model_doing

WAYS = {
    "call": lambda watcher: model_doing().run(FEEDS, delegate=watcher),
    "list": lambda watcher: model_doing().run(FEEDS, delegate=[None, watcher]),
    "model": lambda watcher: model_doing(delegate=watcher),
    "operator": lambda watcher: ExpOperator(computation_delegate=watcher)(X),
    "scheduler": lambda watcher: sr.default_scheduler().run([], watcher),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "bad", [42, "progress", print, object(), {}, types.SimpleNamespace(run_did_end=3)]
)
def test_what_could_never_be_called_is_refused(bad, way):
    with pytest.raises(sr.InputError, match="delegate"):
        WAYS[way](bad)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        *((name[:-2] + name[-1], name) for name in CALLBACKS),
        ("operatorDidEndComputation", "operator_did_end_computation"),
        ("operator_did_end_grad_computation", "operator_did_end_grads_computation"),
        ("run_will_start", "run_will_begin"),
        ("run_did_finish", "run_did_end"),
    ],
)
def test_a_misspelt_method_gets_a_warning_even_if_it_is_the_only_one(wrong, right):
    with pytest.warns(match=f"{wrong}.*Did you mean {right}") as caught:
        model_doing().run(FEEDS, delegate=delegate(**{wrong: print}))
    assert caught[0].filename == __file__


def test_a_misspelt_override_of_the_protocol():
    class Watcher(sr.OperatorCalculationDelegate):
        def operator_did_end_compuation(self, op, tensors): ...

    with pytest.warns(match="Did you mean operator_did_end_computation"):
        model_doing().run(FEEDS, delegate=Watcher())


def test_what_is_spelt_rightly_gets_none():
    class Idle(sr.OperatorCalculationDelegate): ...

    class Helpful:
        def run_did_end(self, run): ...
        def run(self): ...
        def run_did_end_count(self): ...
        def run_count(self): ...
        def operator_names(self): ...
        def _run_did_ends(self): ...

    with warnings.catch_warnings(action="error"):
        for watcher in (Idle(), Helpful(), delegates.Profiler(), delegates.NumericsCheck()):
            assert model_doing().run(FEEDS, delegate=watcher)["y"].shape == X.shape
