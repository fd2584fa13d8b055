"""Values that a model carries from one run to the next."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from serrano_py.core import inference
from serrano_py.core.cancellation import current_run
from serrano_py.core.containers import unboxed
from serrano_py.core.device_arrays import DeviceArray, exported
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.tensor import as_data
from serrano_py.executor.feeds import fitted
from serrano_py.executor.growing import GrowingArray, plain
from serrano_py.graph.symbol import Symbol
from serrano_py.models.calls import Call
from serrano_py.models.runner import Runner
from serrano_py.runs.active import ActiveRun, RunScope
from serrano_py.runs.gates import Gate, Ticket

if TYPE_CHECKING:
    from serrano_py.models.model import Model


class State:
    """What `model` remembers of one stream, such as a KV cache or a recurrent state.

    `carry` maps inputs to the outputs that are their next values, and `initial` gives their first.
    A run that is given the state reads those inputs from it, and leaves those outputs in it.
    """

    def __init__(self, model: Model, initial: Mapping[str, Any], carry: Mapping[str, str]) -> None:
        runner = getattr(model, "_runner", None)
        are_mappings = isinstance(initial, Mapping) and isinstance(carry, Mapping)
        if not (isinstance(runner, Runner) and are_mappings):
            raise InputError("State takes a Model, {input: array} and {input: output}.")
        if initial.keys() != carry.keys():
            raise InputError(f"initial has {list(initial)}, and carry has {list(carry)}.")
        graph = runner.graph
        for name, output in carry.items():
            check_pair(graph.inputs, graph.outputs, name, output)
        self._runner, self._carry = runner, tuple(carry.items())
        self._inputs = {name: graph.inputs[name] for name in carry}
        #: A dictionary and its arrays never change, so runs and copies share them with no lock.
        self._values = self._initial = {
            name: copy.deepcopy(unboxed(fitted(initial[name], x, "Input")))
            for name, x in self._inputs.items()
        }
        self._restart()
        restart_after_fork(self)

    def _restart(self) -> None:
        self._gate = Gate()
        #: The runs that hold the state or wait for it, and the thread of each one's caller.
        self._callers: dict[ActiveRun, int] = {}

    def __getitem__(self, name: str) -> Any:
        """A copy, in the host's memory, of what the input `name` gets in the next run."""
        if name not in self._inputs:
            raise InputError(f"The state has no value {name!r}. It has {list(self._inputs)}.")
        return _copied(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def copy(self) -> State:
        """An independent copy. The two share memory until both have written."""
        twin = State.__new__(State)
        vars(twin).update(vars(self))
        twin._restart()
        restart_after_fork(twin)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> State:
        return self.copy()

    def reset(self) -> None:
        """Go back to the initial values. A run that is under way then leaves nothing here."""
        self._values = dict(self._initial)

    def __repr__(self) -> str:
        return f"<State: {list(self._inputs)}>"


def _copied(value: Any, may_be_on_gpu: bool = False) -> Any:
    if value is None or isinstance(value, list):  # an optional or a sequence
        return copy.deepcopy(value)
    data = as_data(plain(value))
    if isinstance(data, DeviceArray):
        return exported(data.copy()) if may_be_on_gpu else data.numpy()
    return data.copy()


def check_pair(
    inputs: Mapping[str, Symbol], outputs: Mapping[str, Symbol], name: str, output: str
) -> None:
    """Refuse an `output` that cannot be the next value of the input `name`."""
    if name not in inputs:
        raise InputError(f"The model has no input {name!r}. Its inputs are {list(inputs)}.")
    if output not in outputs:
        raise InputError(f"The model has no output {output!r}. Its outputs are {list(outputs)}.")
    x, y = inputs[name], outputs[output]
    if (x.dtype, x.ndim) != (y.dtype, y.ndim):
        raise InputError(f"The output {output!r} is {y.spec}, and the input {name!r} is {x.spec}.")


class StateHold:
    """One call's hold on a state, from its arrival until its caller knows how it has ended.

    The caller commits, not the run: a call can still be cancelled when its work is done.
    """

    def __init__(self, state: State, runner: Runner, run: ActiveRun, *, blocks: bool) -> None:
        if not isinstance(state, State) or state._runner is not runner:
            raise InputError(f"state must be a State that was made for this model, not {state!r}.")
        callers, scope = state._callers.copy(), current_run.get()
        if isinstance(scope, RunScope) and callers.keys() & {scope.run, *scope.run.ancestors()}:
            raise InputError("An operator or a delegate cannot use the state that its run holds.")
        if blocks and threading.get_ident() in callers.values():
            raise InputError(
                "This call would block the thread of an earlier call that holds its state:"
                " in an event loop, use run_async."
            )
        self._state, self._run, self._ticket = state, run, Ticket()
        self._before: dict[str, Any] = {}
        self._after: dict[str, Any] | None = None

    def __enter__(self) -> StateHold:
        self._state._callers[self._run] = threading.get_ident()
        self._state._gate.enter(self._ticket)
        return self

    async def compute(self, run: ActiveRun, call: Call) -> dict[str, Any]:
        """The work of a call that has a state: the model's, between reading and keeping it."""
        state, runner = self._state, self._state._runner
        call.carry = state._carry
        runner.accept(call)
        if clashes := [name for name in state._inputs if name in call.feeds]:
            raise InputError(f"The input {clashes[0]!r} comes from the state, and cannot be fed.")
        await run.wait_for(state._gate, self._ticket)
        self._before = state._values
        call.feed_carried(self._before)
        outputs, _ = await runner.answer(run, call)
        await self._keep(outputs, call)
        return outputs

    async def _keep(self, outputs: dict[str, Any], call: Call) -> None:
        """Take the carried outputs out of `outputs`, but leave copies of those that were named."""
        after = {name: outputs[output] for name, output in call.carry}
        for name, output in call.carry:
            if output in (call.outputs or ()):
                await self._run.leave_loop()
                outputs[output] = _copied(after[name], may_be_on_gpu=bool(call.gpus))
            else:
                outputs.pop(output, None)
            if type(after[name]) is GrowingArray:  # only along an axis that the input leaves open
                continue
            x = self._state._inputs[name]
            if x.dtype != object and not inference.has_shape(after[name], x.spec):
                raise InputError(
                    f"The output {output!r} has the shape {after[name].shape},"
                    f" and the input {name!r} must have {x.shape}."
                )
        self._after = after

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        state = self._state
        if kind is None and self._after is not None and state._values is self._before:
            state._values = self._after
        self._before, self._after = {}, None
        state._callers.pop(self._run, None)
        state._gate.leave(self._ticket)
