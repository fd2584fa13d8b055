"""What optimizers share: a step as one cancellable run, and state that can be saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import INT64, Array, DType, frozen, is_float, read_only, widened
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.tensor import as_array
from serrano_py.executor.execute import execute
from serrano_py.executor.feeds import claim_named, fitted
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.models.model import Model, runner_of
from serrano_py.models.requests import Program, Request, program_for
from serrano_py.models.runner import Runner
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.runs.gates import Gate
from serrano_py.serving.scheduler import admission_of

LearningRate = float | Callable[[int], float]

FORMAT_VERSION = 1


class Optimizer:
    """A subclass gives `_update`, which is compiled once and serves every parameter."""

    #: The arrays that are kept for each parameter.
    _slots: ClassVar[tuple[str, ...]]

    def __init__(self, learning_rate: LearningRate) -> None:
        if not callable(learning_rate):
            nonnegative(learning_rate, "learning_rate")
        self.learning_rate = learning_rate
        self._steps = 0
        #: For each parameter: its own count of steps, and its slots.
        self._state: dict[str, tuple[int, list[Array]]] = {}
        self._programs = BoundedCache[Any, Program](16)
        self._step_lock = Gate()
        restart_after_fork(self._step_lock)

    def step(self, model: Model, grads: Mapping[str, Any]) -> None:
        """Update the parameters that `grads` names: all of them, or on an error none."""
        runner = _runner_to_update(model, grads)
        run_blocking(ActiveRun(admission_of(runner.options.scheduler)), self._step, runner, grads)

    async def step_async(self, model: Model, grads: Mapping[str, Any]) -> None:
        """Like `step`. Cancelling the call stops the work, and never leaves half a step."""
        runner = _runner_to_update(model, grads)
        await run_awaiting(
            ActiveRun(admission_of(runner.options.scheduler)), self._step, runner, grads
        )

    def state_dict(self) -> dict[str, Array]:
        """What the optimizer has learnt, without its settings, as arrays for `np.savez`."""
        state = {"format_version": np.array(FORMAT_VERSION), "step": np.array(self._steps, INT64)}
        for name, (steps, slots) in self._state.items():
            state[f"step.{name}"] = np.array(steps, INT64)
            state |= {f"{s}.{name}": read_only(a) for s, a in zip(self._slots, slots, strict=False)}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned, on an optimizer with the same settings."""
        kind = type(self).__name__
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise InputError(f"{kind}: a state is a dictionary of arrays by name: see state_dict.")
        arrays = {key: as_array(state[key]) for key in state}
        version, steps = arrays.pop("format_version", None), arrays.pop("step", None)
        if version is None or steps is None:
            raise InputError(f"{kind}: this is not an optimizer's state_dict.")
        if _count(version, kind) != FORMAT_VERSION:
            raise InputError(f"{kind}: the state has format version {version}: upgrade serrano_py.")
        loaded = {}
        for name in [key.removeprefix("step.") for key in arrays if key.startswith("step.")]:
            keys = [f"{slot}.{name}" for slot in self._slots[: self._slot_count]]
            if missing := [key for key in keys if key not in arrays]:
                raise InputError(
                    f"{kind}: the state lacks {missing[0]!r}: is it another optimizer's?"
                )
            loaded[name] = (
                _count(arrays.pop(f"step.{name}"), kind),
                [frozen(arrays.pop(k)) for k in keys],
            )
        if arrays:
            raise InputError(f"{kind}: the state has {min(arrays)!r}: is it another optimizer's?")
        self._steps, self._state = _count(steps, kind), loaded

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in ("_programs", "_step_lock")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__init__(self, state["learning_rate"])
        vars(self).update(state)

    @property
    def _slot_count(self) -> int:
        return len(self._slots)

    def _numbers(self, rate: float, steps: int) -> list[float]:
        """What `_update` needs that changes from step to step. `steps` counts this one too."""
        raise NotImplementedError

    def _update(
        self, w: Symbol, g: Symbol, slots: list[Symbol], numbers: list[Symbol]
    ) -> list[Symbol]:
        """The next weight, and then the next slots."""
        raise NotImplementedError

    async def _step(self, run: ActiveRun, runner: Runner, grads: Mapping[str, Any]) -> None:
        if isinstance(grads, dict):  # another mapping may be slow to read, like an .npz
            claim_named(grads, "The gradient for")
        await run.leave_loop()
        await run.acquire(self._step_lock)
        await run.acquire(runner.gate)
        rate = self.learning_rate
        rate = nonnegative(run.call(rate, self._steps) if callable(rate) else rate, "learning_rate")
        weights, state = {}, {}
        for name, grad in grads.items():
            g = fitted(grad, runner.parameter(name), "The gradient for")
            w = runner.parameters.weights[name].array
            steps, slots = self._state_of(name, w)
            numbers = [np.array(n, widened(w.dtype)) for n in self._numbers(rate, steps + 1)]
            program = self._program(w.dtype, len(numbers))
            given = [*(array.reshape(-1) for array in (w, g, *slots)), *numbers]
            values = dict(zip(program.inputs.values(), given, strict=True))
            results = map(as_array, await execute(run, program.plans, values))
            weights[name], *slots = (result.reshape(w.shape) for result in results)
            state[name] = steps + 1, slots
        run.check()
        runner.assign(weights)
        self._steps, self._state = self._steps + 1, self._state | state

    def _state_of(self, name: str, w: Array) -> tuple[int, list[Array]]:
        if not is_float(w.dtype):
            raise InputError(f"The parameter {name!r} is {w.dtype}, and cannot be trained.")
        dtype = widened(w.dtype)
        if name not in self._state:
            return 0, [np.zeros(w.shape, dtype) for _ in range(self._slot_count)]
        steps, slots = self._state[name]
        if any((slot.shape, slot.dtype) != (w.shape, dtype) for slot in slots):
            raise InputError(
                f"The optimizer's state for {name!r} is not that of a {w.dtype} {w.shape}."
            )
        return steps, slots

    def _program(self, dtype: DType, count: int) -> Program:
        found = self._programs.get(dtype)
        if found is None:
            graph, wide = Graph(), widened(dtype)
            w, g = (graph.input(name, ("n",), dtype).astype(wide) for name in ("w", "g"))
            slots = [graph.input(slot, ("n",), wide) for slot in self._slots[: self._slot_count]]
            numbers = [graph.input(f"number{index}", (), wide) for index in range(count)]
            new, *slots = self._update(w, g, slots, numbers)
            for index, y in enumerate([new.astype(dtype), *slots]):
                graph.output(f"next{index}", y)
            found = self._programs.put(dtype, program_for(graph, Request()))
        return found


def _runner_to_update(model: Model, grads: Mapping[str, Any]) -> Runner:
    if not isinstance(model, Model) or not isinstance(grads, Mapping):
        raise InputError("step takes a Model and its gradients by name: the second result of grad.")
    return runner_of(model)


def nonnegative(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, not {value!r}.")
    return float(value)


def _count(array: Array, kind: str) -> int:
    if array.size != 1 or array.dtype.kind not in "iu" or array.item() < 0:
        raise InputError(f"{kind}: the state has {array!r} where it should have a count.")
    return int(array.item())
