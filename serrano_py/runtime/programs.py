"""Running a program on arrays: the one path of operators, gradients and models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.compiler.plan import Plan
from serrano_py.compiler.program import Program
from serrano_py.compiler.section import DRAW, of_body
from serrano_py.compiler.steps import PythonLaunch
from serrano_py.core import inference
from serrano_py.core.errors import InputError
from serrano_py.core.residents import Data, made_dense
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.random import digest
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.pool_walk import PoolWalk
from serrano_py.runtime.queue_walk import QueueWalk
from serrano_py.runtime.resources import usable_memory
from serrano_py.runtime.run import Ledger
from serrano_py.runtime.walk import Account
from serrano_py.runtime.weights import Version
from serrano_py.runtime.wiring import Watch, wiring_of


def execute(
    execution: Execution,
    program: Program,
    values: dict[Symbol, Any],
    version: Version,
    watch: Watch = Watch.NONE,
    account: Account | None = None,
    before: Callable[[], Fiber[None]] | None = None,
) -> Fiber[None]:
    """Add the program's outputs to `values`, which hold its inputs: dense, and where it can read.

    `account` gets a ledger for each section, and `before` runs just before the work begins.
    """
    sizes: tuple[int, ...] = ()
    rest: Program | None = program
    left = 1.0
    while rest is not None:
        section, current = rest.section, rest
        for x, axis in section.axes:
            sizes += (values[x].shape[axis],)
        while (found := rest.find(sizes, execution.capacity.workers)) is None:
            yield from execution.off_loop()
            execution.call(rest.plan, sizes)
        binding, rest = found
        plan = binding.plan
        on_pool = plan.backend.queue is None
        if on_pool and binding.nbytes > usable_memory():
            raise InputError(
                f"These inputs need {binding.nbytes / 2**30:,.1f} GiB of memory,"
                f" and this process can have {usable_memory() / 2**30:,.1f} GiB."
            )
        if (fixed := version.ready(plan)) is None:
            yield from execution.off_loop()
            fixed = execution.call(version.prepare, plan)
        at_once = binding.cost < plan.backend.brief and execution.may_block
        if at_once:
            execution.begin()
        else:
            yield from execution.admit(binding.nbytes)
        if before is not None:
            if not at_once and not execution.on_pool:
                yield from execution.to_pool()
            yield from before()
            before = None

        wiring, nesting, enter = wiring_of(plan, watch), None, None
        if wiring.calls_python:
            nesting = _Nesting(execution, current, plan, version, values.get(DRAW))
        if account is not None:
            later = len(rest.section.operations) / max(len(section.operations), 1) if rest else 0
            enter, left = functools.partial(_enter, account, left * (1 - later)), left * later
        walk = (PoolWalk if on_pool else QueueWalk)(execution, binding, wiring, nesting)
        yield from walk.run(values, fixed, at_once, enter)


def _enter(account: Account, share: float, ledger: Ledger) -> None:
    ledger.share = share
    account(ledger)


class _Nesting(NamedTuple):
    execution: Execution
    program: Program
    plan: Plan
    version: Version
    draw: Any

    def steer(self, launch: PythonLaunch, op: ControlFlow, inputs: list[Data]) -> Fiber[list[Data]]:
        steering = op.steer(*inputs)
        results = None
        while True:
            try:
                with inference.blaming(op):
                    body, arguments, turn = (
                        next(steering) if results is None else steering.send(results)
                    )
            except StopIteration as stop:
                outputs: list[Data] = stop.value
                return outputs
            program = self._program_of(body, launch, op)
            values = dict(zip(body.inputs, map(made_dense, arguments), strict=True))
            if DRAW in program.section.inputs:
                values[DRAW] = np.array(
                    digest(int(self.draw), turn) if turn else self.draw, np.uint64
                )
            self.execution.check()
            yield from execute(self.execution, program, values, self.version, Watch.OWN)
            results = own_arrays(body.outputs, values)

    def _program_of(self, body: Body, launch: PythonLaunch, op: ControlFlow) -> Program:
        """Weights that a body reads from outside stay fixed in it, and so are packed only once."""
        program: Program | None = self.plan.prepared.get((launch, body))
        if program is None:
            options, count = self.program.options, op.captured_count
            pairs = zip(body.inputs[::-1][:count], launch.inputs[::-1], strict=False)
            fixed = {
                x: recipe
                for x, view in pairs
                if (recipe := view.buffer.recipe) is not None
                and view.is_as_derived
                and view.dims == x.spec.dims
                and recipe.parameters.isdisjoint(options.volatile)
            }
            program = Program(of_body(body, fixed), options, self.program.backend)
            program = self.plan.prepared.setdefault((launch, body), program)
        return program


def own_arrays(symbols: Sequence[Symbol], values: Mapping[Symbol, Any]) -> list[Any]:
    """The values of `symbols`, no two of which share memory even if a symbol comes twice."""
    seen: set[Symbol] = set()
    arrays = []
    for symbol in symbols:
        arrays.append(values[symbol].copy() if symbol in seen else values[symbol])
        seen.add(symbol)
    return arrays
