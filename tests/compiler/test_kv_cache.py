"""A past that is narrow, or that attention scales, is still never copied."""

import numpy as np
import onnx.parser
import pytest

import serrano_py as sr
from serrano_py.executor.growing import GrowingArray
from tests.compiler.checking import assert_close, model_of, normal, run, softmax
from tests.compiler.test_architectures import repeated


def attend(q, k, v):
    return softmax(q @ (repeated(k, 3, 2).mT * 0.25)) @ repeated(v, 3, 2)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float32", 2e-5)]
)
def test_attention_widens_and_scales_as_it_reads(plans, dtype, tolerance):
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
        assert_close(got["y"].astype(float), expected, tolerance)
        appended = past["v"][:, :, -new:].astype(float)
        assert_close(appended, feeds["x"].astype(float) * 0.7, tolerance)
        assert [type(value) for value in state._values.values()] == [GrowingArray] * 2
    for step in (step for plan in plans if plan.growths for step in plan.steps):
        lengths = {each.present.dims[each.axis] for plan in plans for each in plan.growths}
        assert step.kind == "Concat" or lengths.isdisjoint(step.outputs[0].view.dims)


@pytest.mark.parametrize(
    ("rows", "spread"),
    [(4, lambda x, y: np.concatenate([x, y], 2) * 2), (8, lambda x, _: repeated(x, 3, 2))],
)
def test_keys_that_are_the_queries_too(rows, spread):
    def function(x, y):
        keys = spread(x, y)
        return softmax(keys @ keys) @ spread(y, x)

    arrays = normal(1, 2, rows, 8), normal(1, 2, rows, 8, seed=1)
    assert_close(run(model_of(function, *arrays), *arrays), function(*arrays))


def test_a_join_in_float32_is_not_rounded_for_a_branch_that_returns_float16():
    text = """<ir_version: 9, opset_import: ["": 18]>
    roots (float16[2] x, float[N] z) => (float16[M] y) {
        size = Size(z)
        has_any = Cast<to = 9>(size)
        y = If(has_any) <
            then_branch = some () => (float16[M] narrow) {
                wide = Cast<to = 1>(x)
                joined = Concat<axis = 0>(wide, z)
                root = Sqrt(joined)
                narrow = Cast<to = 10>(root)
            },
            else_branch = none () => (float16[M] own) { own = Sqrt(x) }
        >
    }"""
    model = sr.load(onnx.parser.parse_model(text))
    assert model(x=np.float16([1, 4]), z=np.float32([9, 1e6]))["y"].tolist() == [1, 2, 3, 1000]
