"""Models from ONNX files."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from typing import NamedTuple

import anyio
import anyio.to_thread

from serrano_py.backends.devices import backend_for, device_for
from serrano_py.core.cancellation import Stopped, current_run
from serrano_py.core.delegation import Delegates
from serrano_py.core.modes import ComputationMode, Precision
from serrano_py.core.progress import observer
from serrano_py.models.model import Model, adopting
from serrano_py.models.options import ModelOptions
from serrano_py.onnx_io.custom import OperatorFactory
from serrano_py.onnx_io.files import Source
from serrano_py.onnx_io.reader import Inspector, reading
from serrano_py.runs.listeners import LOAD_PROGRESS, callbacks, listeners_of
from serrano_py.serving.scheduler import Scheduler

_LEAST_PROGRESS = 0.01


def load(
    source: Source,
    *,
    operators: Mapping[str, OperatorFactory] | None = None,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Delegates = None,
    unpad: str | None = None,
    precision: Precision = "float32",
) -> Model:
    """Read and compile an ONNX model from a path, bytes or a `ModelProto`.

    `operators` reads the nodes of a kind, such as "my.domain::Blur" or "Erf", with a function of
    yours. It takes a node's attributes as keywords, and returns an operator, or any function
    of symbols.
    """
    options = ModelOptions(scheduler, mode, optimize, fast_math, delegate, unpad, precision)
    return Load(source, operators, options).blocking()


async def load_async(
    source: Source,
    *,
    operators: Mapping[str, OperatorFactory] | None = None,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Delegates = None,
    unpad: str | None = None,
    precision: Precision = "float32",
) -> Model:
    """Like `load`, on another thread. Cancelling the call stops the work."""
    watchers = callbacks(listeners_of(delegate), LOAD_PROGRESS)
    options = ModelOptions(scheduler, mode, optimize, fast_math, delegate, unpad, precision)
    loading = _Loading(Load(source, operators, options))
    try:
        while (fraction := await loading.next_fraction()) is not None:
            for callback in watchers:
                if callback.is_async:
                    await callback.function(fraction)
                else:
                    callback.call(fraction)
    finally:
        await loading.stop()
    return loading.result()


class Load(NamedTuple):
    """A model that is yet to be read and compiled."""

    source: Source
    operators: Mapping[str, OperatorFactory] | None
    options: ModelOptions
    #: Is shown the file's structure before anything is made of it, and may refuse it.
    inspect: Inspector | None = None

    def blocking(self) -> Model:
        """Do it on this thread, which also calls the delegates."""
        listeners = listeners_of(self.options.delegate)
        for listener in listeners:
            listener.refuse_async([LOAD_PROGRESS])

        def tell(fraction: float) -> None:
            for callback in callbacks(listeners, LOAD_PROGRESS):
                callback.call(fraction)

        return self.telling(tell)

    def telling(self, tell: Callable[[float], None]) -> Model:
        """Do it, and `tell` the fraction that is done, from 0 to 1."""
        backend_for(device_for(self.options.mode))  # so a missing GPU is reported before the read
        told, outside = 0.0, copy_context()

        def report(fraction: float) -> None:
            nonlocal told
            is_own = current_run.get() is outside.get(current_run)  # not of a run within the load
            if is_own and fraction >= told + _LEAST_PROGRESS:
                try:
                    # A delegate may compile things too, under none of this load's assumptions.
                    outside.run(tell, told := fraction)
                except Exception as error:
                    raise _DelegateFailure(error) from None

        tell(0.0)
        token = observer.set(report)
        try:
            with reading(self.source, self.operators, self.inspect) as graph:
                model = adopting(graph, self.options)
        except _DelegateFailure as failure:
            raise failure.args[0] from failure.args[0].__cause__
        finally:
            observer.reset(token)
        tell(1.0)
        return model


class _DelegateFailure(BaseException):
    """Takes a delegate's error past the reader, which would blame the file for it."""


class _Loading:
    """A load on a thread of its own, which does not wait for its delegates."""

    def __init__(self, load: Load) -> None:
        self.stopped = False
        self._fractions: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self._outcome = Future[Model]()
        threading.Thread(target=copy_context().run, args=(self._work, load)).start()

    def _work(self, load: Load) -> None:
        current_run.set(self)
        try:
            self._outcome.set_result(load.telling(self._fractions.put))
        except Stopped:
            self._outcome.cancel()
        except BaseException as error:
            self._outcome.set_exception(error)
        self._fractions.put(None)

    async def next_fraction(self) -> float | None:
        """None once it has ended."""
        return await anyio.to_thread.run_sync(self._fractions.get, abandon_on_cancel=True)

    async def stop(self) -> None:
        self.stopped = True
        while not self._outcome.done():  # until the next weight or kernel, so a few milliseconds
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.002)
            except anyio.get_cancelled_exc_class():
                continue

    def result(self) -> Model:
        try:
            return self._outcome.result()
        finally:
            del self._outcome  # or an error and its traceback would make a cycle
