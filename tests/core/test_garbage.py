"""The collector rests while a plan is made, and is left as it was found."""

import gc
import os

import pytest

from serrano_py.compiler import planner
from serrano_py.core.garbage import collector_paused
from tests.compiler.checking import model_of


def test_a_plan_is_made_with_the_collector_off(monkeypatch):
    seen, plan = [], planner.Plan
    monkeypatch.setattr(planner, "Plan", lambda *a: seen.append(gc.isenabled()) or plan(*a))
    model_of(lambda x: x + 1, ["n"])
    assert seen == [False]
    assert gc.isenabled()


def test_an_error_ends_the_pause():
    with pytest.raises(KeyError), collector_paused():
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_pauses_that_overlap_end_with_the_first():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert gc.isenabled()
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_collects_again():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0
