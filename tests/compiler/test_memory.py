"""Buffers take turns in the arena, and never while something may still read them."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from serrano_py.compiler.memory import arrange
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32
from serrano_py.plan.steps import Home, NamedView, Step, View
from tests.compiler.checking import assert_close, model_of, normal, run


def step_of(length, inputs):
    view = View.whole(Home.ARENA, (length,), FLOAT32)
    return Step(None, "", "", (), [], [view.buffer], [NamedView(view, "", FLOAT32)], inputs=inputs)


@settings(max_examples=25)
@given(st.randoms(use_true_random=True), st.integers(1, 150))
def test_buffers_overlap_only_if_every_user_of_one_precedes_the_other(rng, count):
    steps = []
    for _ in range(count):
        near = steps[-rng.choice([1, 3, 100]) :]
        sources = rng.sample(near, min(len(near), rng.randint(0, 2)))
        steps.append(step_of(rng.choice([1, 17, 100, 999]), [s.outputs[0] for s in sources]))
    size = arrange(steps, int)
    before = []
    for step in steps:
        before.append(step.after.union(*(before[index] for index in step.after)))
    buffers = [step.writes[0] for step in steps]
    assert all(b.offset % CACHE_LINE == 0 and b.offset + b.nbytes <= size for b in buffers)
    for (_, a), (later, b) in itertools.combinations(enumerate(buffers), 2):
        if a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes:
            assert {i for i, step in enumerate(steps) if a in step.buffers} <= before[later]


def test_a_chain_needs_two_buffers():
    steps = [step_of(1024, [])]
    for _ in range(100):
        steps.append(step_of(1024, steps[-1].outputs))
    assert arrange(steps, int) == 2 * 4096


def test_a_view_keeps_its_buffer_alive():
    def network(x):
        y = np.tanh(x @ x)
        early = y.T[::-1]
        for _ in range(60):
            y = np.tanh(y @ x / 9)
        return y + early

    assert_close(run(model_of(network, (8, 8)), normal(8, 8)), network(normal(8, 8)))
