"""Loops that the walker repeats give what the same loop in Python gives."""

import asyncio
import tracemalloc

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu import routines
from serrano_py.backends.cpu.backend import CpuBackend
from serrano_py.backends.cpu.elementwise import tiny_formulas
from serrano_py.delegates import Profiler
from serrano_py.executor import execute
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.requirements import RequireOperator, require
from tests.compiler.checking import assert_close, assert_same, layer_norm, model_of, normal, run
from tests.scenes import PATIENCE, Doing, Log, until

W = normal(8, 8) / 3


def unrolled(step, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[::-1] if reverse else ys)


def recurrent(scan, xs, w, reverse):
    return scan(lambda h, x: (np.tanh(h @ w + x),) * 2, xs[0] * 0, xs, reverse)


def swapping(scan, xs, w, reverse):
    """Each result is a buffer that the next iteration overwrites."""
    (a, b), ys = scan(lambda c, x: ((c[1], c[0] + x), c[0]), (xs[0], xs[0] * 2), xs, reverse)
    return a - b, ys


def passing_on(scan, xs, w, reverse):
    return scan(lambda last, x: (x, last.T[::-1]), xs[0] + 1, xs[:, ::-1], reverse)


def invariant(scan, xs, w, reverse):
    def step(h, x):
        joined = np.concatenate([w.sum(0, keepdims=True), layer_norm(h @ np.exp(w).T)])
        return joined[1:] + x, joined

    return scan(step, xs[0], xs, reverse)


def nested(scan, xs, w, reverse):
    def outer(h, x):
        total, rows = scan(lambda c, row: (np.tanh(c @ w) + row, c), h, x, not reverse)
        return total / 2, rows

    return scan(outer, w[0], xs, reverse)


def with_a_numpy_step(scan, xs, w, reverse):
    def step(h, x):
        signs = (x > h).astype(int)  # whose product has no kernel
        return h + F.matmul(signs[..., :1], np.array([[3]])).astype("f"), h

    return scan(step, xs[0], xs, reverse)


def nested_products(scan, xs, w, reverse):
    def outer(h, x):
        return scan(lambda c, z: (np.tanh(c @ (z[:, None] * w + h[0])), c), h, x, reverse)[0], h

    return scan(outer, xs[0], xs, reverse)


def choose(predicate, if_true, if_false):
    if isinstance(predicate, sr.Symbol):
        return F.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def branching(scan, xs, w, reverse):
    def step(h, x):
        return choose(x.sum() > 0, lambda: (np.tanh(h @ w + x), x), lambda: (h, h - x))

    return scan(step, xs[0], xs, reverse)


def branching_twice(scan, xs, w, reverse):
    """On numbers that are not bools, one of which no iteration changes."""

    def step(h, x):
        def inner():
            return choose(np.maximum(x[0, 1], 0), lambda: h * x, lambda: h + w[0])

        return choose(np.floor(x[0, 0]), inner, lambda: choose(w[0, 0], lambda: -h, lambda: h)), h

    return scan(step, xs[0], xs, reverse)


def a_loop_in_a_branch(scan, xs, w, reverse):
    def step(h, x):
        def looping():
            return h + scan(lambda c, row: (np.tanh(c @ w) + row, c), h[0], x, reverse)[0]

        return choose(x.sum() > 0, looping, lambda: h / 2), h

    return scan(step, xs[0], xs, reverse)


NETWORKS = [recurrent, swapping, passing_on, invariant, nested, nested_products, with_a_numpy_step]
NETWORKS += [branching, branching_twice, a_loop_in_a_branch]


@pytest.fixture
def never_interpreted(monkeypatch):
    monkeypatch.setattr(execute, "_interpret", None)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_scan(network, reverse, optimize, never_interpreted):
    specs = ("time", "batch", 8), W
    model = model_of(lambda xs, w: network(F.scan, xs, w, reverse), *specs, optimize=optimize)
    # A scan of one row is no loop, and so leaves its branch to Python.
    for shape in [(9, 3, 8), (2, 1, 8), *[(1, 2, 8)] * ("branch" not in network.__name__)]:
        xs = normal(*shape)
        assert_close(run(model, xs, W), network(unrolled, xs, W, reverse))


def test_with_no_iteration_nothing_of_the_body_runs(never_interpreted):
    model = model_of(lambda xs: F.scan(lambda h, x: (h + xs[2] * x, h), W[0], xs), ("time", 8))
    last, ys = run(model, np.zeros((0, 8)))
    assert (last == W[0]).all() and ys.shape == (0, 8)
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, np.zeros((2, 8)))


def test_with_no_iteration_nor_does_a_loop_in_it_that_every_iteration_would_do_alike(
    never_interpreted,
):
    def outer(xs, zs):
        return F.scan(
            lambda h, x: (h + F.scan(lambda c, z: (c + z, None), 0.0, zs)[0], None), 1.0, xs
        )

    model = model_of(lambda xs, zs: outer(xs, zs)[0], ("time",), ("inner",))
    assert [run(model, np.zeros(n), np.ones(3)) for n in (2, 0)] == [7, 1]


def test_a_while_loop_keeps_an_open_length(never_interpreted):
    model = model_of(lambda x: F.while_loop(lambda c: c.sum() < 20, lambda c: c * 2, x), ("n",))
    assert run(model, np.ones(3)).tolist() == [8, 8, 8]


async def test_a_loop_that_python_interprets_can_be_overtaken(one_worker):
    def endless(x):
        return F.while_loop(lambda c: c.sum() > 0, lambda c: F.concat([c, c])[:3], x)

    looping = model_of(endless, ("n",), scheduler=one_worker)
    other = model_of(lambda x: x @ x, (300, 300), scheduler=one_worker)
    task = asyncio.create_task(looping.run_async({"x0": [1]}))
    for _ in range(5):
        await asyncio.sleep(0.02)
        await asyncio.wait_for(other.run_async({"x0": np.eye(300)}), 30)
    task.cancel()
    await asyncio.wait([task])


def test_a_carried_number_takes_its_type_from_a_branch():
    def total(xs):
        return F.scan(lambda c, x: (F.cond(x > 0, lambda: c + x, lambda: c), None), 0.0, xs)[0]

    assert run(model_of(total, ("n",)), np.array([1, -5, 2])) == 3


def test_large_iterations_are_shared_among_threads_and_the_loop_is_one_step(
    three_workers, never_interpreted
):
    w, xs, log = normal(300, 300) / 20, normal(6, 200, 300), Log()
    model = model_of(lambda xs: recurrent(F.scan, xs, w, False), xs, scheduler=three_workers)
    assert_close(run(model, xs, delegate=log.delegate), recurrent(unrolled, xs, w, False), 1e-4)
    assert [record.kind for record in log.run.records].count("Scan") == 1
    log.assert_balanced()


def test_python_interprets_a_body_with_a_users_code():
    calls, xs = [], normal(4, 8)
    step = Doing(lambda: calls.append(1))
    model = model_of(lambda xs: F.scan(lambda h, x: (step(h + x), h), W[0], xs)[0], xs)
    assert_close(run(model, xs), W[0] + xs.sum(0))
    assert len(calls) == 4


async def test_a_while_loop_keeps_nothing_and_can_be_overtaken_and_cancelled(
    one_worker, never_interpreted
):
    def count(limit):
        return F.while_loop(lambda c: c[0] != limit, lambda c: (c[0] + 1, c[1] + c[0]), (0, 0))[1]

    model = model_of(count, np.int64(0), scheduler=one_worker)
    endless = asyncio.create_task(model.run_async({"x0": -1}))
    assert [(await model.run_async({"x0": n}))["y0"] for n in (0, 1, 5)] == [0, 0, 10]
    tracemalloc.start()
    assert (await model.run_async({"x0": 100_000}))["y0"] == sum(range(100_000))
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    endless.cancel()
    await asyncio.wait([endless])
    assert one_worker.pending == 0


@pytest.mark.parametrize("width", [8, 100_000], ids=["inline", "by the walker"])
def test_the_side_that_is_not_taken_cannot_fail_and_is_in_no_profile(width, never_interpreted):
    def lookups(table, indices):
        def step(total, i):
            return F.cond(i < 3, lambda: total + table[i], lambda: np.tanh(total)), None

        return F.scan(step, table[0] * 0, indices)[0]

    table = normal(3, width)
    model = model_of(lookups, table, np.zeros(3, int))
    assert_close(run(model, table, np.array([2, 99, 0])), np.tanh(table[2]) + table[0])
    for indices, seen, unseen in [([0, 1, 2], "Gather", "Tanh"), ([7, 8, 9], "Tanh", "Gather")]:
        run(model, table, np.array(indices), delegate=(log := Log()).delegate)
        kinds = [record.kind for record in log.run.records]
        assert kinds.count(seen) == kinds.count("If") == 1 and unseen not in kinds
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, table, np.array([0, -9, 0]))


@pytest.mark.parametrize(
    "failing",
    [
        lambda w, zero, xs: w[zero + 99],
        lambda w, zero, xs: (7 // zero).astype("f"),
        lambda w, zero, xs: require(w[0], zero > 0, "it is zero"),
        lambda w, zero, xs: 7 // (xs.shape[0] - 3),
        lambda w, zero, xs: F.scan(lambda c, x: (c + w[zero + 99], None), w[0], xs)[0],
    ],
    ids=["index", "divisor", "requirement", "size", "in a loop"],
)
def test_nor_can_what_that_side_computes_from_constants(failing, never_interpreted):
    graph = sr.Graph()
    w, zero = graph.parameter("w", W), graph.parameter("zero", np.array(0))
    xs = graph.input("xs", ("time", 8))

    def step(h, x):
        return F.cond(x[0] > 0, lambda: h + failing(w, zero, xs), lambda: h + x), None

    graph.output("y", F.scan(step, W[0], xs)[0])
    model = sr.Model(graph)
    assert_close(model(xs=-np.ones((3, 8)))["y"], W[0] - 3)
    with pytest.raises(sr.InputError, match=r"out of range|zero"):
        model(xs=np.ones((3, 8)))


def test_a_side_that_would_not_fit_in_memory_need_not_if_it_is_not_taken():
    def network(xs):
        def step(h, x):
            def by_pairs():
                return h + np.sort(x[:, None] * h, -1)[:, 0]

            return choose(x[0] > 0, by_pairs, lambda: h + x), h

        return (F.scan if isinstance(xs, sr.Symbol) else unrolled)(step, xs[0], xs)

    model = model_of(network, (4, "n"))
    for xs in (normal(4, 5), -abs(normal(4, 1 << 20)), normal(4, 6)):
        assert_close(run(model, xs), network(xs))


def test_a_loop_that_draws_nothing_can_branch_in_a_graph_that_draws(never_interpreted):
    def noisy(xs):
        xs = xs + F.random_normal((9, 3, 8), graph=xs.graph)
        return xs, *branching(F.scan, xs, W, False)

    xs, *results = run(model_of(noisy, (9, 3, 8)), normal(9, 3, 8))
    assert_close(tuple(results), branching(unrolled, xs, W, False))


def test_a_branch_whose_side_needs_python_is_interpreted_inside_the_loop():
    def step(h, x):
        return choose(x[0] > 0, lambda: h + x[x > 0].sum(), lambda: h - x), h

    xs = normal(9, 8)
    model = model_of(lambda xs: F.scan(step, xs[0], xs), xs)
    assert_close(run(model, xs), unrolled(step, xs[0], xs))


def test_a_native_loop_draws_what_an_interpreted_one_does(monkeypatch):
    def draws():
        graph = sr.Graph(seed=3)

        def inner(c, x):
            noise = F.cond(x > 0, lambda: F.random_normal((4,)), lambda: F.random_uniform((4,)))
            return c, noise + F.dropout(c, training=True)[0]

        def outer(c, row):
            return c, F.scan(inner, c + F.random_uniform((4,)), row, reverse=True)[1]

        graph.output("ys", F.scan(outer, np.ones(4, "f"), graph.input("xs", (3, 5)))[1])
        counted = F.while_loop(
            lambda c: c[0] < 3,
            lambda c: (c[0] + 1, c[1] + F.random_normal(())),
            (0, graph["xs"][0, 0]),
        )
        graph.output("sum", counted[1])
        model = sr.Model(graph)
        return [y for _ in range(2) for y in model(xs=normal(3, 5)).values()]

    with monkeypatch.context() as patch:
        patch.setattr(execute, "_interpret", None)
        native = draws()
    monkeypatch.setattr(CpuBackend, "control", None)
    assert_close(tuple(native), tuple(draws()))
    assert len(np.unique([native[0], native[2]])) == 2 * 3 * 5 * 4


def drawing_in_a_branch(shape_of):
    """A network that gives running sums, and the gradient of the last."""

    def network(xs):
        def step(h, x):
            def noisy():
                return x * (F.random_normal(x.shape) + F.random_normal(shape_of(x)).sum())

            h = h + F.cond(x[0] > 0, noisy, lambda: 2 * x)
            return h, h

        total, sums = F.scan(step, xs[0] * 0, xs)
        return sums, *sr.gradients(total.sum(), [xs])

    return network


def assert_slopes_fit_the_draws(xs, sums, slopes):
    assert_close(slopes * xs, np.diff(sums, axis=0, prepend=0))
    assert ((slopes == 2).all(1) == (xs[:, 0] <= 0)).all()


POLYNOMIAL_SHAPES = {
    "n": lambda x: x.shape,
    "n + 1": lambda x: (x.shape[0] + 1,),
    "n * n": lambda x: (x.shape[0] * x.shape[0],),
}
DRAWN_SHAPES = POLYNOMIAL_SHAPES | {
    "x[1:]": lambda x: x[1:].shape,
    "x[::2]": lambda x: x[::2].shape,
}


@pytest.mark.parametrize("shape_of", POLYNOMIAL_SHAPES.values(), ids=POLYNOMIAL_SHAPES)
@pytest.mark.parametrize("width", [4, "n"])
def test_the_gradient_of_a_branch_that_draws_is_native_too(width, shape_of, never_interpreted):
    xs, model = normal(9, 4), model_of(drawing_in_a_branch(shape_of), ("time", width))
    assert_slopes_fit_the_draws(xs, *run(model, xs))


@pytest.mark.parametrize("shape_of", DRAWN_SHAPES.values(), ids=DRAWN_SHAPES)
def test_the_gradient_of_a_branch_that_draws_runs_in_onnx_runtime(shape_of, tmp_path):
    xs, model = normal(9, 4), model_of(drawing_in_a_branch(shape_of), ("time", "n"))
    model.save(path := tmp_path / "model.onnx")
    assert_slopes_fit_the_draws(xs, *onnxruntime.InferenceSession(path).run(None, {"x0": xs}))
    assert_slopes_fit_the_draws(xs, *run(sr.load(path), xs))


def test_a_branch_may_draw_a_shape_that_is_negative_when_it_is_not_taken():
    def network(xs):
        def step(h, x):
            def noisy():
                return x * F.random_normal((x.shape[0] - 5,)).sum()

            return h + F.cond(x[0] > 0, noisy, lambda: 2 * x), None

        return sr.gradients(F.scan(step, xs[0] * 0, xs)[0].sum(), [xs])[0]

    slopes = run(model_of(network, ("time", "n")), -np.ones((3, 4), np.float32))
    assert_same(np.reshape(slopes, (3, 4)), np.full((3, 4), 2, np.float32))


@pytest.mark.parametrize("width", [8, 100_000], ids=["inline", "by the walker"])
@pytest.mark.parametrize("culprit", ["first", "second", "lookup"])
def test_an_error_in_a_body_names_its_own_node(culprit, width, never_interpreted):
    def network(table, rows):
        def step(h, row):
            def checked(x, name, holds):
                return RequireOperator("it is negative", operator_label=name)(x, holds)

            h = checked(h, "first", row[0] >= 0) + 1
            h = F.cond(row[2] != 1, lambda: checked(h, "second", row[1] >= 0), lambda: h)
            return h + GatherOperator(operator_label="lookup")(table, row[2]), None

        return F.scan(step, table[0], rows)[0]

    table, rows = normal(3, width), np.zeros((5, 3), int)
    rows[3, ["first", "second", "lookup"].index(culprit)] = -9
    around = "If in Scan" if culprit == "second" else "Scan"
    with pytest.raises(sr.InputError, match=f"'{culprit}' in {around}: "):
        run(model_of(network, table, rows), table, rows)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (16,), (17,)])
def test_a_tiny_body_gives_the_bits_of_the_general_kernel(shape, dtype, monkeypatch):
    def network(xs, scales):
        def step(h, row):
            h = (np.tanh(h) if dtype[0] == "f" else h // row[0]) * row[1] + row[0]
            return h, (h, h > row[0])

        last, stacks = F.scan(step, xs[0], (xs, scales))
        return last, *stacks

    xs, scales = (1 + abs(9 * normal(70, *shape))).astype(dtype), (3 * normal(70)).astype(dtype)
    tiny = run(model_of(network, xs, scales), xs, scales)
    monkeypatch.setattr(tiny_formulas, "try_lower", lambda *_: False)
    for pair in zip(tiny, run(model_of(network, xs, scales), xs, scales), strict=True):
        assert_same(*pair)


def test_a_seed_is_an_argument_of_its_kernel(monkeypatch):
    def draw(seed):
        graph = sr.Graph(seed)
        graph.output("y", F.random_normal((7,), graph=graph))
        return sr.Model(graph).run({})["y"]

    first = draw(1)
    monkeypatch.setattr(routines, "Library", None)  # so nothing more can be compiled
    assert (draw(2) != first).all() and (draw(None) != first).all()


async def test_the_products_of_a_scan_are_batched_and_keep_their_bits(one_worker):
    w = normal(512, 512) / 23
    model = model_of(
        lambda xs: recurrent(F.scan, xs, w, False)[1], ("t", 1, 512), scheduler=one_worker
    )
    requests, profiler = [{"x0": normal(40 + n, 1, 512) + n} for n in range(8)], Profiler()
    alone = [model.run(feeds)["y0"] for feeds in requests]
    for _ in range(20):  # until some have met
        together = await asyncio.gather(*(model.run_async(x, delegate=profiler) for x in requests))
        assert [each["y0"].tobytes() for each in together] == [y.tobytes() for y in alone]
        if any(record.batch > 1 for record in profiler.records):
            break
    else:
        pytest.fail("no run shared a step")


async def test_no_batch_waits_for_a_while_loop_beside_its_products(one_worker):
    w = normal(512, 512) / 23

    def network(x, limit):
        count = F.while_loop(lambda c: c != limit, lambda c: c + 1, 0)
        xs = np.broadcast_to(x + count.astype("f"), (2500, 1, 512))  # most of the estimated cost
        return F.scan(lambda h, x: (np.tanh(h @ w + x), None), x, xs)[0]

    model = model_of(network, (1, 512), np.int64(0), scheduler=one_worker)
    feeds = {"x0": normal(1, 512), "x1": 1}
    alone = model.run(feeds)["y0"]
    endless = [asyncio.create_task(model.run_async(feeds | {"x1": -1})) for _ in range(2)]
    await until(lambda: one_worker.pending == 2)
    assert_same((await asyncio.wait_for(model.run_async(feeds), PATIENCE))["y0"], alone)
    for task in endless:
        task.cancel()
    await asyncio.wait(endless)
