"""Calls of a `Function`: its arguments and results, its errors, and its callers."""

import asyncio
import collections
import dataclasses
import functools
import gc
import pickle
import random
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import scipy.special
import trio

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.tracing import tracer
from tests.staging.plain import assert_like_plain, assert_same, counting, normal

Pair = collections.namedtuple("Pair", "low high")


@sr.jit
def scaled(x, by=2.0):
    """Its own docstring."""
    return x * by


def test_arguments_and_results_are_nested():
    def function(state, how, *more):
        low, high = state["range"]
        state["x"] -= low
        return {
            "range": Pair(low, high * 2),
            "rest": [state["x"].sum(), None, how, more, len(more)],
        }

    calls = [({"x": normal(n), "range": Pair(1.0, normal(1))}, "a", 3, None) for n in (2, 3)]
    assert_like_plain(function, *calls, ({"range": [0, 1], "x": normal(2)}, True))


@dataclasses.dataclass
class Settings:
    rate: float
    name: str = "slow"

    def __post_init__(self):
        self.twice = 2 * self.rate


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    x: numpy.ndarray
    steps: int = 0


def test_dataclasses_are_nests():
    def advance(state, settings, more):
        def step(i, state):
            return State(state.x * settings.twice + more.shift, state.steps + 1)

        return F.fori_loop(0, len(settings.name), step, state)

    compiled, traces = counting(advance)
    for n in range(2, 8):
        arguments = State(normal(n)), Settings(n / 3), types.SimpleNamespace(shift=normal(n))
        traces.clear()
        got, want = compiled(*arguments), advance(*arguments)
        assert_same((got.x, got.steps), (want.x, want.steps))
    assert not traces
    assert_same(sr.grad(lambda layer: layer.weight**2)(Layer(normal(2))).weight, 2 * normal(2))
    constant = State(1)
    assert sr.jit(lambda state: state is constant)(constant)


def test_a_call_keeps_no_argument_alive():
    function = sr.jit(lambda x: x + 1)
    gc.disable()
    try:
        for n in (2, 3, 4):
            reference = weakref.ref(x := normal(n))
            function(x)
            del x
            assert reference() is None
    finally:
        gc.enable()


def test_a_method_may_make_a_table_when_it_first_needs_it():
    class Window:
        @functools.cached_property
        def table(self):
            return np.hanning(4)

        @sr.jit
        def apply(self, x):
            return x * self.table

    assert_same((window := Window()).apply(normal(4)), normal(4) * numpy.hanning(4))
    assert_same(window.table, numpy.hanning(4))


def test_keywords_and_other_libraries_arrays(tmp_path):
    mapped = numpy.memmap(tmp_path / "x", "float64", "w+", shape=3)
    mapped[:] = x = normal(3)
    for result in [scaled(x), scaled(by=2, x=x), scaled(sr.Tensor(x)), scaled(mapped)]:
        assert_same(result, 2 * x)
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Its own docstring.")


def test_a_named_tuple_of_numpys_stays_one():
    assert_like_plain(lambda x: (np.linalg.slogdet(x), np.unique_counts(x > 0)), (normal(2, 2),))


def test_an_error_inside_a_library_has_the_line_that_called_it():
    with pytest.raises(sr.InputError, match=r"test_function\.py"):
        sr.jit(lambda x: scipy.special.logsumexp(x))(normal(2))


def test_results_are_the_callers_own():
    weight, x = normal(3), normal(3, seed=1)
    function = sr.jit(lambda x: (x, x, x[:], weight, np.ones(3)))
    results = [y for _ in range(3) for y in function(x)]
    for index, y in enumerate(results):
        assert y.flags.writeable
        assert not any(np.shares_memory(y, other) for other in [x, weight, *results[:index]])


@dataclasses.dataclass
class Layer:
    weight: numpy.ndarray

    @sr.jit
    def __call__(self, x):
        return self.shifted(x @ self.weight)

    @sr.jit
    def shifted(self, x):
        return x + self.weight[0]

    @sr.jit
    def train(self, x):
        self.weight = self.weight + x


def test_a_method_has_traces_for_each_object_and_keeps_none_alive():
    layers, x = [Layer(normal(2, 2, seed=seed)) for seed in range(2)], normal(2)
    for layer in layers * 2:
        assert_same(layer(x), x @ layer.weight + layer.weight[0])
    with pytest.raises(sr.InputError, match=r"self\.weight"):
        layer.train(x)
    assert_same(pickle.loads(pickle.dumps(layer.shifted))(x), x + normal(2, 2, seed=1)[0])
    references = [*map(weakref.ref, layers)]
    del layers, layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert_same(pickle.loads(pickle.dumps(sr.vmap(sr.grad(scaled))))(normal(2)), np.full(2, 2.0))


def test_the_number_of_traces_that_are_kept_is_bounded():
    compiled, traces = counting(lambda name: name)
    for name in [*range(200), 0]:
        traces.clear()
        assert compiled(str(name)) == str(name)
    assert traces


def draws(x):
    return x + numpy.random.default_rng().standard_normal(x.shape)


def grows(state):
    state["x"] = state["x"] + 1


def catches(x):
    try:
        return x / float(x.max())
    except ValueError:
        return x


ERRORS = {
    "cannot become a Python number": (catches, normal(2)),
    "pass np.array": (lambda x: sr.vmap(np.add)(x, [1.0, 2.0]), normal(2)),
    "np.where, F.cond": (lambda x: x if x.sum() > 0 else -x, normal(2)),
    "F.random_normal": (draws, normal(2)),
    "changes from call to call": (lambda x: x + time.perf_counter(), normal(2)),
    r"x\.item\(\)": (lambda x: float(x[0]), normal(2)),
    r"np\.asarray\(table\)\[x\]": (lambda x: normal(3)[x], np.arange(2)),
    "np.linalg.eig does not": (lambda x: np.linalg.eig(x), normal(2, 2)),
    "ndarray.strides": (lambda x: x.strides, normal(2)),
    "changed a list, a dict": (grows, {"x": normal(2)}),
    "A set is none of those": (lambda x: x, {1}),
    "A deque is none of those": (collections.deque, normal(2)),
    "pass an array": (lambda x: x, [1.0] * 5000),
    "masked array": (lambda x: x, numpy.ma.masked_array([1, 2], [0, 1])),
    "makes no weights": (lambda x: F.fully_connected(x, num_units=3), normal(2, 2)),
    "outermost call": (lambda x: scaled(x, delegate=Profiler()), normal(2)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_says_what_to_write(message):
    function, argument = ERRORS[message]
    with pytest.raises(sr.InputError, match=message):
        sr.jit(function)(argument)


def test_a_draw_is_refused_even_if_it_repeats():
    generator = numpy.random.default_rng(0)
    for function, argument in [
        (lambda x: x * (generator.random() < 2), 1.0),
        (lambda x: x * (np.random.rand() < 2), 1.0),
        (lambda x: x * (random.random() < 2), 1.0),
        (lambda given: given.random() < 2, generator),
    ]:
        with pytest.raises(sr.InputError, match=r"F\.random_normal"):
            sr.jit(function)(argument)
    draw = sr.jit(lambda x, given: x + given.random())
    want = numpy.random.default_rng(0).random()
    assert sr.jit(lambda: draw(0, numpy.random.default_rng(0)))() == want


def test_an_error_has_the_users_line_and_the_sizes_of_its_call():
    @sr.jit
    def product(a, b):
        return a @ b

    @sr.jit
    def lookup(x, index):
        return x[index]

    product(normal(2), normal(2)), product(normal(3), normal(3))
    with pytest.raises(sr.InputError, match=r"(?s)\(4,\).*\(5,\).*test_function.py"):
        product(normal(4), normal(5))
    with pytest.raises(sr.InputError, match=r'test_function.py", line \d+: return a @ b'):
        product(normal(4, 2), normal(5))
    with pytest.raises(sr.InputError, match=r"test_function.py:\d+.*7"):
        lookup(normal(3), np.array([7]))


def test_a_loop_that_is_too_long_to_unroll_is_refused(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_CALLS", 100)
    compiled, traces = counting(lambda x: sum(x for _ in range(10**9)))
    with pytest.raises(sr.InputError, match=r"F\.fori_loop"):
        compiled(normal(2))
    assert len(traces) == 1


def test_an_array_cannot_outlive_its_trace():
    leaked = []
    sr.jit(lambda x: leaked.append(x))(normal(2))
    with pytest.raises(sr.InputError, match="return it"):
        leaked[0] + 1


def test_draws():
    noise = sr.jit(lambda x: x + F.random_normal(x.shape))
    assert (noise(np.zeros(4)) != noise(np.zeros(4))).all()

    def seeded(seed):
        return F.random_uniform((3,), seed=seed), F.random_integers((3,), 0, 10**6, seed=seed + 1)

    traced, seeds = sr.jit(seeded), [1, 2, -3, 2**40]
    assert_same([*map(traced, seeds)], [sr.jit(seeded)(seed) for seed in seeds])
    assert len({traced(seed)[1][0] for seed in seeds}) == len(seeds)
    assert_like_plain(lambda x: x + numpy.random.default_rng(0).random(2), (normal(2),))
    walk = sr.jit(lambda: F.scan(lambda c, _: (c, F.random_normal((), seed=3)), 0, np.zeros(5))[1])
    assert len({*walk()}) == 5 and (walk() == walk()).all()
    assert (sr.jit(lambda x: F.dropout(x)[0])(np.ones(100)) == 0).any()


def test_threads_share_one_trace():
    compiled, traces = counting(lambda x: max(x[0], x[1]) * np.ones(3))
    compiled(np.zeros(2, "f"))
    traces.clear()
    with ThreadPoolExecutor(8) as threads:
        results = [*threads.map(compiled, np.arange(200.0).reshape(100, 2))]
    assert_same(np.array(results), np.arange(1.0, 200, 2)[:, None] * np.ones(3))
    assert len(traces) == 2


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_an_await_traces_off_the_event_loop(run):
    threads, profiler = set(), Profiler()

    @sr.jit
    def double(x):
        threads.add(threading.get_ident())
        x *= 2

    async def main():
        await double.run_async(x := np.ones(3), delegate=profiler)
        await double.run_async(x)
        return x

    assert run(main).tolist() == [4, 4, 4]
    assert threading.get_ident() not in threads
    assert [record.label.split(":")[0] for record in profiler.records] == ["test_function.py"]


async def test_a_timeout_stops_tracing_and_running_and_nothing_is_written():
    @sr.jit
    def slow(x, where):
        x[0] = 1
        while where == "tracing":
            np.zeros(1)
        return F.fori_loop(0, 10**12, lambda i, x: np.sin(x), x)

    for where in ["tracing", "running"]:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.3):
                await slow.run_async(x := np.zeros(3), where)
        assert not x.any() and sr.default_scheduler().pending == 0


async def test_the_options_of_a_model():
    profiler = Profiler()
    async with sr.Scheduler(workers=1) as scheduler:
        function = sr.jit(delegate=profiler, scheduler=scheduler, fast_math=True)(np.exp)
        for _ in range(3):
            assert_same(function(normal(2)), np.exp(normal(2)), 1e-4)
        assert_same(await sr.grad(function).run_async(normal(2)), np.exp(normal(2)), 1e-4)
    assert len(profiler.records) == 4
    with pytest.raises(sr.InputError, match="Scheduler"):
        sr.jit(np.exp, scheduler=3)
    with pytest.raises(sr.InputError, match="run_async"):
        sr.jit(asyncio.sleep)
