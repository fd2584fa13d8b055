"""Telling delegates of one operator's work, so that each begin gets exactly one end or fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from serrano_py.core.operator import Operator
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.listeners import BEGIN, END, FAIL, Listener


class Notice:
    """The lock-step callbacks around one computation of `op`, or of its gradient."""

    def __init__(
        self, execution: Execution, listeners: Sequence[Listener], op: Operator, gradients: bool
    ) -> None:
        self._execution, self._listeners = execution, listeners
        self._op, self._gradients = op, gradients
        self._owed: list[Listener] = []

    def begin(self) -> Fiber[None]:
        for listener in self._listeners:
            self._owed.append(listener)
            if callback := listener.callbacks.get(BEGIN[self._gradients]):
                yield from self._execution.notify(callback, self._op, shielded=False)

    def end(self, results: Callable[[], Any]) -> Fiber[None]:
        """`results` is called only if somebody wants them. If it raises, all are owed a fail."""
        name = END[self._gradients]
        made = results() if any(name in each.callbacks for each in self._owed) else None
        while self._owed:
            if callback := self._owed.pop(0).callbacks.get(name):
                yield from self._execution.notify(callback, self._op, made, shielded=True)

    def fail(self) -> Fiber[None]:
        """Tell those that have heard of no end why the run was stopped."""
        execution = self._execution
        while self._owed:
            if callback := self._owed.pop(0).callbacks.get(FAIL):
                try:
                    yield from execution.notify(callback, self._op, execution.error, shielded=True)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    execution.stop(error)
