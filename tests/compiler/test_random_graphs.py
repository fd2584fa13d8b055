"""Whatever the graph, a plan equals the NumPy forms and a gradient equals a finite difference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.values import interpret
from tests.compiler.random_graphs import SPECIAL, RandomGraph, jittered

seeds = st.integers(0, 2**32)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def mismatches(got, expected, variants):
    """Where `got` is further from `expected` than rounding, as `variants` sample it, explains."""
    if expected.dtype.kind != "f":
        return (got != expected) & np.all([each == expected for each in variants], axis=0)
    limits = np.finfo(expected.dtype)
    got, expected, *variants = (np.asarray(x, np.float64) for x in (got, expected, *variants))

    def distance(x):
        same = (x == expected) | (np.isnan(x) & np.isnan(expected))
        return np.where(same, 0, np.nan_to_num(abs(x - expected), nan=np.inf, posinf=np.inf))

    spread = np.max([distance(each) for each in variants], axis=0)
    size = np.where(np.isfinite(expected), abs(expected), 0)
    far = distance(got) > 8 * spread + 8 * float(limits.eps) * size + float(limits.tiny)
    signed = np.all([np.signbit(each) == np.signbit(expected) for each in variants], axis=0)
    zeros = signed & (spread == 0) & (expected == 0) & (got == 0)
    return far | (zeros & (np.signbit(got) != np.signbit(expected)))


def check_values(seed):
    case = RandomGraph(seed)
    outputs = [case.graph.output(name, y) for name, y in case.outputs.items()]
    models = [sr.Model(case.graph), sr.Model(case.graph, optimize=False)]
    for feeds in case.feeds():
        by_symbol = {case.graph.inputs[name]: array for name, array in feeds.items()}
        variants = [jittered(outputs, by_symbol, s, sign) for s in range(4) for sign in (1, -1)]
        wanted = list(zip(case.outputs, interpret(outputs, by_symbol), *variants, strict=True))
        for model in models:
            results = model.run(feeds)
            for name, expected, *others in wanted:
                got, where = results[name], f"{name} of plan {models.index(model)} of\n{case}"
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), where
                wrong = mismatches(got, expected, others)
                assert not wrong.any(), f"{got[wrong][:5]} for {expected[wrong][:5]} in {where}"


def slope(y, point, direction, step):
    ahead, behind = (
        interpret([y], point | {x: point[x] + h * v for x, v in direction.items()})[0]
        for h in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def check_gradients(seed):
    case = RandomGraph(seed, smooth=True)
    graph = case.graph
    leaves = [x for x in (*graph.inputs.values(), *graph.parameters.values()) if x.dtype == float]
    directions = {
        x: graph.input(f"v_{x.name}", [n if isinstance(n, int) else None for n in x.shape], "f8")
        for x in leaves
    }
    # Each objective is the one before it, differentiated along the directions.
    objectives = [sum(F.sin(y + 0.5).sum() for y in case.outputs.values())]
    for order in ("first", "second"):
        grads = zip(sr.gradients(objectives[-1], leaves), directions.values(), strict=True)
        objectives.append(graph.output(order, sum((g * v).sum() for g, v in grads)))
    model, compared = sr.Model(graph), 0
    for values in case.values:
        direction = {x: case.rng.standard_normal(values[x].shape) for x in leaves}
        point = {x: array for x, array in values.items() if x.operation is None}
        point |= {directions[x]: v for x, v in direction.items()}
        results = model.run({name: point[x] for name, x in graph.inputs.items()})
        for objective, (order, got) in zip(objectives, results.items(), strict=False):
            coarse, fine = (slope(objective, point, direction, step) for step in (1e-5, 1e-6))
            # Differences that disagree have stepped over a kink.
            if not np.isclose(coarse, fine, rtol=1e-5, atol=1e-6):
                break
            assert np.isclose(got, fine, rtol=1e-4, atol=1e-5), f"{order}: {got}, {fine}\n{case}"
            compared += 1
    assert compared


def check_masked(seed):
    case = RandomGraph(seed, smooth=True)
    graph, feeds = case.graph, case.feeds()[0]
    leaves = [x for x in (*graph.inputs.values(), *graph.parameters.values()) if x.dtype == float]
    wanted = graph.input("wanted", (), "bool")
    objective = sum(F.where(wanted, y, 0).sum() for y in case.outputs.values())
    for order in ("first", "second"):
        grads = sr.gradients(objective, leaves)
        objective = graph.output(order, sum((abs(g) + g).sum() for g in grads))
    for array in feeds.values():
        if array.dtype == float:
            chosen = case.rng.random(array.shape) < 0.3
            array[chosen] = case.rng.choice(SPECIAL, int(chosen.sum()))
    results = sr.Model(graph, optimize=case.chance(0.7)).run(feeds | {"wanted": False})
    assert results == {"first": 0, "second": 0}, str(case)


@settings(max_examples=50)
@given(seeds)
def test_a_plan_equals_the_numpy_forms(seed):
    check_values(seed)


@settings(max_examples=10)
@given(seeds)
def test_gradients_equal_finite_differences_to_second_order(seed):
    check_gradients(seed)


@settings(max_examples=10)
@given(seeds)
def test_a_graph_that_a_mask_left_out_adds_nothing_whatever_it_holds(seed):
    check_masked(seed)


@pytest.mark.parametrize(
    ("got", "expected"), [(1.0001, 1.0), (np.nan, 1.0), (0.0, np.nan), (-0.0, 0.0), (9.0, np.inf)]
)
def test_the_comparison_notices_a_wrong_value(got, expected):
    got, expected = np.float32([got]), np.float32([expected])
    assert mismatches(got, expected, [expected]).all()
    assert not mismatches(expected, expected, [expected]).any()
