"""A past that is narrow, or that attention scales, is still never copied."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.executor.growing import GrowingArray
from tests.compiler.checking import assert_close, normal, softmax
from tests.compiler.test_architectures import repeated


def attend(q, k, v):
    return softmax(q @ (repeated(k, 3, 2).mT * 0.25)) @ repeated(v, 3, 2)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attention_widens_and_scales_as_it_reads(plans, dtype):
    graph = sr.Graph()
    q, x = (graph.input(name, (1, n, "new", 20), dtype) for name, n in [("q", 6), ("x", 2)])
    k, v = (
        graph.output(
            f"all_{name}", np.concatenate([graph.input(name, (1, 2, "past", 20), dtype), x * by], 2)
        )
        for name, by in [("k", 0.3), ("v", 0.7)]
    )
    graph.output("y", attend(q, k, v))
    model, past = sr.Model(graph), {name: normal(1, 2, 100, 20, dtype=dtype) for name in "kv"}
    state = sr.State(model, past, {"k": "all_k", "v": "all_v"})
    for new in (30, 1):
        feeds = {"q": normal(1, 6, new, 20, dtype=dtype), "x": normal(1, 2, new, 20, dtype=dtype)}
        got, by_hand = model.run(feeds, state=state), model.run(feeds | past)
        past = {name: by_hand[f"all_{name}"] for name in "kv"}
        assert got["y"].tobytes() == by_hand["y"].tobytes()
        assert state["k"].tobytes() == past["k"].tobytes()
        expected = attend(*(each.astype(float) for each in (feeds["q"], *past.values())))
        assert_close(got["y"], expected, 2e-3 if dtype == "float16" else 2e-5)
        assert_close(past["v"][:, :, -new:], feeds["x"].astype(float) * 0.7, 2e-3)
        assert [type(value) for value in state._values.values()] == [GrowingArray] * 2
    for step in (step for plan in plans if plan.growths for step in plan.steps):
        lengths = {growth.length for plan in plans for growth in plan.growths}
        assert step.kind == "Concat" or lengths.isdisjoint(step.outputs[0].view.dims)
