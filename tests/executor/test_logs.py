"""Progress, records and callbacks inside loops and branches, native or interpreted by Python."""

import asyncio
import io
import json
import pickle
import time

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu.backend import CpuBackend
from serrano_py.delegates import NumericsCheck, Profiler, Progress
from serrano_py.graph.loops import loop
from tests.compiler.checking import model_of, normal, run
from tests.scenes import Doing, Log, raising, wait_until

W = normal(8, 8) / 3


@pytest.fixture(params=["native", "interpreted"])
def either_way(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(CpuBackend, "control", None)


def repeat(body, carry, xs, reverse=False):
    return F.scan(lambda c, x: (body(c, x), None), carry, xs, reverse)[0]


class Latest:
    def run_will_begin(self, run):
        self.run = run


def watched(model, *feeds):
    run(model, *feeds, delegate=(latest := Latest()))
    return latest.run


def kinds_of(run):
    return [record.kind for record in run.records]


def fraction_at_failure(model, *feeds):
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, *feeds, delegate=(latest := Latest()))
    return latest.run.fraction


@pytest.mark.parametrize("rows", [1, 2000], ids=["brief", "long"])
def test_progress_counts_the_iterations_of_nested_loops(rows, either_way):
    def nested(places):
        def inner(c, place):
            return np.tanh(c @ W + F.gather(W, place))

        return repeat(lambda c, row: repeat(inner, c, row), np.ones((rows, 8), np.float32), places)

    places = np.zeros((4, 50), np.int64)
    model = model_of(nested, places)
    for row, column in [(0, 25), (1, 0), (2, 25), (3, 40)]:
        broken = places.copy()
        broken[row, column] = 99
        expected = (50 * row + column) / 200
        assert fraction_at_failure(model, broken) == pytest.approx(expected, abs=0.02)


def test_progress_follows_the_trip_count_of_a_loop_that_has_a_condition(either_way):
    def counted(count, places):
        def body(number, going, c):
            return [going, c + F.gather(W, F.gather(places, number))]

        constant = count.graph.constant
        return loop(count, constant(np.array(True)), [constant(W[0])], body)[0]

    feeds = np.array(200), np.where(np.arange(200) == 150, 99, 0)
    assert fraction_at_failure(model_of(counted, *feeds), *feeds) == pytest.approx(0.75, abs=0.02)


def test_progress_in_a_branch_follows_the_loop_in_it():
    def branch(places):
        def taken():
            return repeat(lambda c, place: c + F.gather(W, place), W[0], places)

        return F.cond(places.sum() > 0, taken, lambda: W[0])

    places = np.where(np.arange(4000) == 1000, 99, 0)
    assert fraction_at_failure(model_of(branch, places), places) == pytest.approx(0.25, abs=0.03)


def test_progress_shows_the_iterations_of_while_loops(either_way):
    def halve(x):
        return F.while_loop(lambda c: c > 1, lambda c: c / 2, x)

    xs, file = np.array([8, 1, 1024], np.float32), io.StringIO()
    model = model_of(lambda xs: F.scan(lambda c, x: (c, halve(x)), 0.0, xs)[1], xs)
    run(model, xs, delegate=Progress(file=file))
    assert "13 iterations" in file.getvalue()
    assert watched(model_of(lambda xs: repeat(np.add, 0.0, xs), xs), xs).iterations == 0


def test_the_iterations_of_an_endless_loop_are_seen_while_it_runs(either_way):
    class Impatient:
        def run_did_progress(self, run):
            if run.iterations > 10:
                assert run.fraction < 0.01 and "Sin" in [record.kind for record in run.records]
                raise TimeoutError

    model = model_of(lambda x: F.while_loop(lambda c: c[0] < 2, np.sin, x), (3,))
    with pytest.raises(TimeoutError):
        run(model, np.ones(3), delegate=Impatient())


@pytest.mark.parametrize("rows", [1, 2000], ids=["brief", "long"])
def test_a_step_in_nested_loops_is_one_record(rows, either_way):
    def nested(xs):
        def outer(c, row):
            return F.softmax(repeat(lambda h, x: h @ W + x, c, row))

        return repeat(outer, np.ones((rows, 8), np.float32), xs)

    xs = normal(3, 5)
    model = model_of(nested, xs)
    seen = watched(model, xs)
    assert [kinds_of(seen).count(kind) for kind in ("Scan", "MatMul", "Softmax")] == [2, 1, 1]
    loop = min((r for r in seen.records if r.kind == "Scan"), key=lambda record: record.start)
    for record in seen.records:
        if record.kind in ("MatMul", "Softmax"):
            assert loop.start <= record.start < record.end <= loop.end and record.busy > 0
    assert seen.completed == seen.total < len(seen.records)
    assert run(model, xs, delegate=Profiler()).tobytes() == run(model, xs).tobytes()


def test_a_loop_without_iterations_shows_no_body(either_way):
    model = model_of(lambda xs: repeat(lambda c, x: c @ W + x, W, xs), ("n",))
    assert "MatMul" not in kinds_of(watched(model, np.zeros(0)))


def test_a_body_whose_shapes_change_has_one_record_for_each_step():
    def grow(x):
        return F.while_loop(lambda c: c.sum() < 6, lambda c: np.concatenate([c, np.cos(c[:1])]), x)

    seen = watched(model_of(grow, ("n",)), np.zeros(1))
    assert seen.iterations == 6 and kinds_of(seen).count("Concat") == 1


@pytest.mark.parametrize("flag", [np.array(True), np.array(1.0, np.float32)], ids=["flag", "data"])
def test_the_steps_of_the_branch_that_was_taken_have_their_own_kinds(flag):
    def branch(flag, x):
        return F.cond(flag, lambda: F.softmax(x) @ W, lambda: np.sort(x))

    kinds = set(kinds_of(watched(model_of(branch, flag, W), flag, W)))
    assert kinds - {"If", "Cast"} == {"Softmax", "MatMul"}


def test_an_operator_that_is_made_of_a_loop_stays_one_step():
    model, singular = model_of(np.linalg.det, (3, 3)), np.ones((3, 3))
    assert {record.nodes for record in watched(model, singular).records} <= {
        (),
        (model.graph.operations[0].name,),
    }
    assert run(model, singular, delegate=NumericsCheck()) == 0


def test_busy_time_is_the_steps_and_not_their_loops():
    def pause():
        time.sleep(0.01)

    model = model_of(lambda xs: repeat(lambda c, x: Doing(pause)(c + x), 0.0, xs), (5,))
    records = {record.kind: record for record in watched(model, np.ones(5)).records}
    loop, paused = records["Scan"], records["Doing"]
    assert 0.05 <= paused.busy <= paused.end - paused.start
    assert 0 < loop.busy <= loop.end - loop.start - paused.busy


def test_a_record_is_a_tuple_of_eight_that_keeps_its_busy_time():
    record = sr.StepRecord(1, "a", "Add", ("a",), 7, 2.0, 3.0, busy=0.25)
    assert tuple(record) == (1, "a", "Add", ("a",), 7, 2.0, 3.0, 1)
    for copy in (pickle.loads(pickle.dumps(record)), record._replace(label="b")):
        assert type(copy) is sr.StepRecord and copy.busy == 0.25
    assert sr.StepRecord._make(record).busy == 1


def test_a_trace_has_each_thread_that_worked_on_a_step(tmp_path):
    def lanes():
        run(model, x, delegate=(profiler := Profiler()))
        profiler.save_trace(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        bars = [event for event in events if event.get("cat") == "MatMul"]
        (record,) = (record for record in profiler.records if record.kind == "MatMul")
        assert sum(bar["dur"] for bar in bars) == pytest.approx(record.busy * 1e6, rel=1e-3)
        assert record.busy <= 2 * (record.end - record.start)
        return {bar["tid"] for bar in bars}

    x = normal(700, 700)
    with sr.Scheduler(workers=2) as scheduler:
        model = model_of(lambda x: x @ x, x, scheduler=scheduler)
        wait_until(lambda: len(lanes()) == 2)


def test_a_numerics_check_names_each_iteration_around_the_node():
    def nested(xs):
        def inner(c, x):
            return c + F.cond(x < 5, lambda: np.log(x), lambda: x)

        return repeat(lambda c, row: repeat(inner, c, row, reverse=True), 0.0, xs)

    xs = np.ones((4, 6), np.float32)
    xs[2, 5] = 0
    message = r"^Log .* in iteration 0 \(row 5\) of Scan.*, in iteration 2 of Scan.*\.$"
    with pytest.raises(sr.NumericsError, match=message):
        run(model_of(nested, xs), xs, delegate=NumericsCheck())


def test_an_async_check_names_the_iteration_too():
    class Awaiting(NumericsCheck):
        async def operator_did_end_computation(self, op, tensors):
            super().operator_did_end_computation(op, tensors)

    model = model_of(lambda x: F.while_loop(lambda c: c < 9, np.log, x), ())
    with pytest.raises(sr.NumericsError, match=r"^Log .*NaN.* in iteration 2 of "):
        asyncio.run(model.run_async({next(iter(model.inputs)): 2.0}, delegate=Awaiting()))


def test_a_numerics_check_sees_inside_a_while_loop_and_a_gradient():
    model = model_of(lambda x: F.while_loop(lambda c: c < 9, np.log, x), ())
    with pytest.raises(sr.NumericsError, match=r"^Log .*NaN.* in iteration 2 of "):
        run(model, np.array(2.0), delegate=NumericsCheck())
    graph = sr.Graph()
    graph.output("y", repeat(lambda c, x: c + np.sqrt(x), 0.0, graph.input("xs", (4,))))
    with pytest.raises(sr.NumericsError, match=r"in the gradient .* iteration 2 \(row 1\)"):
        sr.Model(graph).grad({"xs": [1, 0, 1, 1]}, of="y", wrt=["xs"], delegate=NumericsCheck())


class EveryNode:
    sees_every_node = True

    def __init__(self):
        self.values = []

    def operator_did_end_computation(self, op, tensors):
        if isinstance(op, sr.operators.TanhOperator):
            self.values.append(tensors[0].numpy())


@pytest.mark.parametrize("length", [1, 3])
def test_every_node_is_seen_in_each_iteration(length):
    xs, seer, log = normal(length, 8), EveryNode(), Log()
    model = model_of(lambda xs: repeat(lambda c, x: np.tanh(c @ W + x), W[0], xs), xs)
    run(model, xs, delegate=[seer, log.delegate])
    log.assert_balanced()
    expected = W[0]
    for x, seen in zip(xs, seer.values, strict=True):
        np.testing.assert_allclose(seen, expected := np.tanh(expected @ W + x), atol=1e-6)


def cube_if_long(x):
    return F.cond(F.shape(x)[0] > 1, lambda: x * x * x, lambda: x)


def cube_in_one_turn(x):
    return repeat(lambda c, row: c * row * row, x, x[None])


def cube_around_a_float32_branch(x):
    def cube():
        return x * x * cube_if_long(np.cbrt(x.astype("float32"))).astype(x.dtype)

    return F.cond(F.shape(x)[0] > 1, cube, lambda: x)


@pytest.mark.parametrize("cube", [cube_if_long, cube_in_one_turn, cube_around_a_float32_branch])
def test_seeing_every_node_does_not_round_at_an_edge_that_sizes_remove(cube):
    x = np.array([3, 512], np.float16)  # whose cube fits only in float32
    model = model_of(lambda x: cube(x) / x / x, x)
    np.testing.assert_array_equal(run(model, x), x)
    np.testing.assert_array_equal(run(model, x, delegate=EveryNode()), x)


@pytest.mark.parametrize("flag", [0, 1])
def test_seeing_every_node_does_not_round_at_an_edge_that_a_flag_removes(flag):
    graph, heard = sr.Graph(), []
    x, chosen = graph.input("x", (2,), "float16"), graph.input("flag", (), "int64") == 1
    graph.output("y", F.cond(chosen, lambda: x * x * x, lambda: -x * x * x) / x / x)

    class Labels(EveryNode):
        def operator_did_end_computation(self, op, tensors):
            heard.append(tensors[0].label)

    feeds, expected = {"x": [3, 512], "flag": flag}, [3, 512] if flag else [-3, -512]
    assert sr.Model(graph).run(feeds, delegate=Labels())["y"].tolist() == expected
    assert chosen.name in heard
    for optimize in (True, False):
        assert sr.Model(graph, optimize=optimize).run(feeds)["y"].tolist() == expected


def test_a_failure_inside_ends_the_step_and_its_loop():
    model = model_of(lambda xs: repeat(lambda c, x: Doing(raising(KeyError()))(c), 0.0, xs), (2,))
    with pytest.raises(KeyError):
        run(model, np.ones(2), delegate=[EveryNode(), (log := Log()).delegate])
    log.assert_balanced()
