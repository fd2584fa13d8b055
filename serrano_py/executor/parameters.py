"""Parameters in immutable sets, with what is derived from each set."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeAlias, cast

import numpy as np

from serrano_py.compiler.backend import Backend
from serrano_py.core import inference
from serrano_py.core.cancellation import check_cancelled, current_run
from serrano_py.core.dtypes import Array, dense
from serrano_py.core.progress import Stage, through
from serrano_py.core.stored_arrays import Weight
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.integer_products import with_top_bit_flipped
from serrano_py.operators.quantization import UINT8
from serrano_py.operators.views import ReshapeOperator, SliceOperator, TransposeOperator
from serrano_py.plan.constants import ConstantExpr, Derived, Literal, Parameter, Repacking
from serrano_py.plan.plan import Plan

#: The bytes that repay a thread of their own. Each holds one more weight, with all made from it.
_BYTES_PER_THREAD, _MOST_THREADS = 8 << 20, 8

#: The weights that have been read, and by `Derived.call` the results of the NumPy forms.
_Done: TypeAlias = dict[Hashable, list[Array]]


class ParameterSet:
    """A value for every parameter. A run takes one set, and keeps it to its end."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.weights = weights
        #: What each plan reads, by expression. This is what keeps derived arrays alive.
        self._tables: weakref.WeakKeyDictionary[Plan, dict[ConstantExpr, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self._ready: weakref.WeakKeyDictionary[Plan, list[Any]] = weakref.WeakKeyDictionary()

    def updated(self, arrays: Mapping[str, Array]) -> ParameterSet:
        """The next set, which inherits whatever does not depend on the new `arrays`."""
        updated = ParameterSet(
            {**self.weights, **{name: Weight(array) for name, array in arrays.items()}}
        )
        changed = set(arrays)
        for plan, table in self._all_tables():
            items = table.copy().items()  # a run may be adding to it
            updated._tables[plan] = {e: a for e, a in items if changed.isdisjoint(e.parameters)}
        return updated

    def ready(self, plan: Plan) -> list[Any] | None:
        """What the plan's back end keeps for its constants, if that has been made."""
        return self._ready.get(plan) if plan.constants else []

    def prepare(self, plan: Plan, workers: int) -> None:
        table = self._tables.setdefault(plan, {})
        # What another plan has made is shared.
        for other, kept in self._all_tables():
            if other.backend == plan.backend:
                table.update({x: kept[x] for x in plan.constants if x in kept})
        # The largest go first, while a load has little else in memory.
        missing = sorted((x for x in plan.constants if x not in table), key=_nbytes, reverse=True)
        threads = min(workers, _MOST_THREADS, sum(map(_nbytes, missing)) // _BYTES_PER_THREAD)
        # What comes from one weight, such as its rounded values and their sums, shares the work.
        families = defaultdict(list)
        for expr in missing:
            families[_largest_source(expr)].append(expr)
        keep, groups = functools.partial(self._kept, backend=plan.backend), [*families.values()]
        with _mapped(keep, groups, threads if plan.backend.queue is None else 1) as made:
            for group, arrays in zip(through(groups, Stage.PACKING), made, strict=True):
                table.update(zip(group, arrays, strict=True))
        self._ready[plan] = [table[expr] for expr in plan.constants]

    def _kept(self, exprs: Sequence[ConstantExpr], backend: Backend) -> list[Any]:
        done: _Done = {}
        kept = []
        for expr in exprs:
            check_cancelled()
            kept.append(backend.keep(self._derive(expr, done)))
        return kept

    def _all_tables(self) -> list[tuple[Plan, dict[ConstantExpr, Any]]]:
        plans = (reference() for reference in self._tables.keyrefs())
        return [(plan, self._tables[plan]) for plan in plans if plan is not None]

    def _derive(self, expr: ConstantExpr, done: _Done) -> Array:
        array = dense(self._evaluate(expr, done))
        if isinstance(expr, Derived) and isinstance(packing := expr.operator, Repacking):
            specs = [source.spec for source in expr.inputs]
            for index, source in enumerate(expr.inputs):
                origin, steps = _behind_reversible(source)
                if (weight := self._weight_of(origin)) and packing.can_restore(specs, index):
                    restore = functools.partial(packing.restore, array, specs[index], index)
                    weight.keep_only(functools.partial(_undo, steps, restore))
        return array

    def _weight_of(self, expr: ConstantExpr) -> Weight | None:
        if isinstance(expr, Parameter):
            return self.weights[expr.name]
        return expr.weight if isinstance(expr, Literal) else None

    def _evaluate(self, expr: ConstantExpr, done: _Done) -> Array:
        if not isinstance(expr, Derived):
            if expr not in done:  # once it is packed, reading it again would unpack it
                stored = expr if isinstance(expr, Literal) else self.weights[expr.name]
                done[expr] = [stored.array]
            return done[expr][0]
        if expr.call not in done:
            inputs = [self._evaluate(each, done) for each in expr.inputs]
            done[expr.call] = inference.forward(expr.operator, inputs)
        return done[expr.call][expr.output]


#: For graphs without parameters. It keeps what is derived from their constants.
NO_PARAMETERS = ParameterSet({})


def _largest_source(expr: ConstantExpr) -> ConstantExpr:
    """The weight that `expr` is mostly made from. Each slice of a stack counts as one."""
    while isinstance(expr, Derived) and expr.inputs and type(expr.operator) is not SliceOperator:
        expr = max(expr.inputs, key=_nbytes)
    return expr


def _nbytes(expr: ConstantExpr) -> int:
    return cast(int, expr.spec.size) * expr.spec.dtype.itemsize


@contextlib.contextmanager
def _mapped(
    function: Callable[[Any], Any], items: Sequence[Any], threads: int
) -> Iterator[Iterator[Any]]:
    """`map`, on threads that have all ended when the block has. NumPy copies without the GIL."""
    results: Iterator[Any] = map(function, items)
    with contextlib.ExitStack() as stack:
        if threads > 1:
            # An executor refuses work once the main thread has ended, which a server may outlive.
            with contextlib.suppress(RuntimeError):
                pool = futures.ThreadPoolExecutor(
                    threads, "serrano-packing", current_run.set, (current_run.get(),)
                )
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(function, items)
        yield results


def _behind_reversible(expr: ConstantExpr) -> tuple[ConstantExpr, list[Derived]]:
    """What `expr` is made from by steps that lose nothing, and those steps, the last first."""
    steps = []
    while isinstance(expr, Derived) and (
        type(expr.operator) in (ReshapeOperator, TransposeOperator) or _is_uint8_as_int8(expr)
    ):
        steps.append(expr)
        (expr,) = expr.inputs
    return expr, steps


def _is_uint8_as_int8(expr: Derived) -> bool:
    op = expr.operator
    return (
        isinstance(op, FormulaOperator)
        and op.roots[expr.output] is with_top_bit_flipped(UINT8)
        and [x.spec.dims for x in expr.inputs] == [expr.spec.dims]
    )


def _undo(steps: list[Derived], restore: Callable[[], Array]) -> Array:
    array = restore()
    for step in steps:
        if isinstance(step.operator, TransposeOperator):
            array = array.transpose(np.argsort(step.operator.order(array.ndim)))
        elif isinstance(step.operator, ReshapeOperator):
            shape: Any = step.inputs[0].spec.dims
            array = array.reshape(shape)
        else:
            array = array.view(UINT8) ^ 128
    return array
