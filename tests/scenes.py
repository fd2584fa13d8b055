"""Operators, models and delegates with which a test decides what happens when."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import anyio
import numpy as np
import pytest
import trio

import serrano_py as sr
from serrano_py import functions as F

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
FEEDS = {"x": X}
#: Seconds after which something that should have happened is taken never to.
PATIENCE = 30
LOOPS = ["asyncio", "trio"] if sys.platform == "win32" else ["asyncio", "uvloop", "trio"]
CALLERS = ["sync", *LOOPS]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners, permissions or pipes")
IS_ROOT = os.name == "posix" and os.geteuid() == 0
NOBODY = 65534
root = pytest.mark.skipif(not IS_ROOT, reason="only root can act as another user")

STEP_CALLBACKS = {
    "operator_will_begin_computation": "begin",
    "operator_did_end_computation": "end",
    "operator_will_begin_grads_computation": "begin grads",
    "operator_did_end_grads_computation": "end grads",
    "operator_did_fail": "fail",
}
CALLBACKS = {
    **STEP_CALLBACKS,
    "run_will_begin": "run begin",
    "run_did_progress": "progress",
    "run_did_end": "run end",
}


@contextlib.contextmanager
def without_privileges():
    if not IS_ROOT:
        yield
        return
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@contextlib.contextmanager
def files_of_at_most(nbytes):
    """A write beyond this size fails in part, as it does on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def peak_of(function):
    """The most bytes that Python and NumPy held at once for `function`."""
    gc.collect()  # a dead graph may still hold the plain form of a packed weight
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def killed_in(function):
    """Call `function` in a forked child, in which it must call `die`."""
    if (child := os.fork()) == 0:
        try:
            function()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def new_loop(name):
    return (asyncio if name == "asyncio" else pytest.importorskip(name)).new_event_loop()


def run_on(loop, function, *arguments):
    if loop == "trio":
        return trio.run(function, *arguments)
    with asyncio.Runner(loop_factory=lambda: new_loop(loop)) as runner:
        return runner.run(function(*arguments))


def call(caller, target, method, *arguments, **options):
    """`target.method(...)`, or its async twin on the kind of loop that `caller` names."""
    if caller == "sync":
        return getattr(target, method)(*arguments, **options)
    return run_on(caller, lambda: getattr(target, f"{method}_async")(*arguments, **options))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


def press_ctrl_c():
    """On Windows `os.kill` would end the process, and a console raises the signal in a thread."""
    if os.name == "posix":
        os.kill(os.getpid(), signal.SIGINT)
    else:
        threading.Thread(target=signal.raise_signal, args=[signal.SIGINT]).start()


def link(path, target):
    try:
        path.symlink_to(os.path.normpath(target))
    except OSError:
        if os.name == "posix":
            raise
    if not path.is_symlink():
        pytest.skip("On Windows a symbolic link takes a privilege.")
    return path


def python(program, *arguments):
    """Run `program` in a new interpreter, which can import this module."""
    return subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(program), *arguments],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
        check=False,
    )


class Doing(sr.Operator):
    """An identity that calls `action` as it computes."""

    def __init__(self, action=int, **options):
        super().__init__(**options)
        self.action = action

    def infer(self, *inputs):
        return [inputs[0]]

    def forward(self, *inputs):
        self.action()
        return [inputs[0] + 0]

    def backward(self, inputs, outputs, upstream):
        return [upstream[0]]


class Hold:
    """An action that lasts until it is released, or its run is cancelled."""

    def __init__(self):
        self.entered, self.left, self.released = 0, 0, threading.Event()

    def __call__(self):
        self.entered += 1
        try:
            wait_until(lambda: sr.check_cancelled() or self.released.is_set())
        finally:
            self.left += 1


def model_doing(*actions, **options):
    """y = x, by way of one Python step for each action."""
    graph = sr.Graph()
    y = graph.input("x", (2, 3), "float32")
    for action in actions:
        y = Doing(action)(y)
    graph.output("y", y)
    return sr.Model(graph, **options)


def branching_model(width=4, **options):
    """y is the sum of tanh(x * k), for k from 1 to `width`."""
    graph = sr.Graph()
    x = graph.input("x", ("n", 3), "float32")
    branches = [F.tanh(x * float(k)) for k in range(1, width + 1)]
    graph.output("y", sum(branches[1:], branches[0]))
    return sr.Model(graph, **options)


def branches_of(x, width=4):
    return sum(np.tanh(x * k) for k in range(1, width + 1))


def deep_model(depth, size=256, **options):
    """y = x, by way of `depth` products with the identity: kernels alone, and as many as wanted."""
    graph = sr.Graph()
    y = graph.input("x", ("n", size), "float32")
    w = graph.parameter("w", np.eye(size, dtype=np.float32))
    for _ in range(depth):
        y = y @ w
    graph.output("y", y)
    return sr.Model(graph, **options)


def counting_model(action=int, **options):
    """Each run adds one to the parameter `count`, and returns what it was before."""
    graph = sr.Graph()
    count = graph.parameter("count", np.zeros(1, np.float32))
    graph.assign(count, Doing(action)(count) + 1)
    graph.output("before", count + 0)
    return sr.Model(graph, **options)


def delegate(awaited=False, **functions):
    """An object with these methods, as `def` or as `async def`."""

    def method(function):
        async def asynchronous(self, *arguments):
            function(*arguments)
            await anyio.sleep(0)

        return asynchronous if awaited else lambda self, *arguments: function(*arguments)

    return type("Delegate", (), {name: method(f) for name, f in functions.items()})()


class Log:
    """`.delegate` has every callback. It notes each call, and then does `also(event)`."""

    def __init__(self, awaited=False, also=lambda event: None):
        self.calls = calls = []

        def noting(event):
            return lambda *arguments: (calls.append((event, *arguments)), also(event))

        self.delegate = delegate(awaited, **{name: noting(e) for name, e in CALLBACKS.items()})

    @property
    def events(self):
        """Without progress, whose number depends on the time taken."""
        return [event for event, *_ in self.calls if event != "progress"]

    @property
    def run(self):
        return self.calls[0][1]

    def arguments(self, event):
        return [arguments for name, *arguments in self.calls if name == event]

    def assert_balanced(self):
        events, under_way = self.events, []
        assert events[0] == "run begin" and self.calls[-1][0] == "run end"
        assert events.count("run begin") == events.count("run end") == 1
        for event, subject, *_ in self.calls:
            if event.startswith("begin"):
                under_way.append(id(subject))
            elif event.startswith(("end", "fail")):
                under_way.remove(id(subject))
        assert not under_way


def raising(error):
    def action(*_):
        raise error

    return action
