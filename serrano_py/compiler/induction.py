"""Induction variables, and the slices in a loop whose lengths they show to be constant.

A slice is clamped to its axis, so the length of `x[i : i + 3]` or of `x[i * n : (i + 1) * n]`
depends on `i`, and Python would have to interpret a loop that holds one. But a carried integer that
grows by a constant is a polynomial in the iteration's number, and so is what is computed from it.
If a slice's bounds are linear in that number, a constant distance apart, and within the axis in the
first and the last iteration, then none is ever clamped. Such a slice is a gather of a fixed shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import INT64, Array
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Application, Atom, Dim, atoms_of, of_atom, substitute, variable
from serrano_py.graph.graph import Graph
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_small, known_outputs
from serrano_py.operators.arithmetic import AddOperator
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.operators.updates import PutOperator, UpdateSliceOperator
from serrano_py.operators.views import SliceOperator, Slicing, UnsliceOperator


@dataclass
class Inductions:
    """The integers that follow from the iteration numbers of the loops around a body."""

    #: For the variable that stands for each loop's iteration number, how many iterations there are.
    counts: dict[Atom, Dim] = field(default_factory=dict)
    #: Arrays of sizes in those variables.
    values: dict[Symbol, Array] = field(default_factory=dict)

    def renamed(self, symbols: Mapping[Symbol, Symbol]) -> Inductions:
        """The same for the keys of `symbols`, each of which stands for its value there."""
        values = {new: self.values[old] for new, old in symbols.items() if old in self.values}
        return Inductions(dict(self.counts), values)

    def add_counters(self, op: ScanOperator, inputs: Sequence[Symbol]) -> None:
        """Enter the inputs of the body that begin at a known integer and grow by a constant.

        The reverse scan of a gradient has them as the rows of the forward scan's history.
        """
        iteration, row = variable(), variable()
        assert iteration.atom is not None and row.atom is not None
        count = inputs[op.carried].spec.dims[0]
        self.counts |= {iteration.atom: count, row.atom: count}
        self.values |= _counters(op, inputs, iteration)
        for x, stack in zip(op.split(op.body.inputs)[1], op.split(inputs)[1], strict=True):
            made = stack.operation
            if made and isinstance(maker := made.operator, ScanOperator) and not maker.reverse:
                index = next(i for i, y in enumerate(made.outputs) if y is stack)
                counters = _counters(maker, made.inputs, row)
                if index >= maker.carried and maker.body.outputs[index] in counters:
                    self.values[x] = counters[maker.body.outputs[index]]

    def follow(self, op: Operator, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        """Enter the outputs of a node, if it does arithmetic on induction variables."""
        if not any(x in self.values for x in inputs):
            return
        if not all(y.dtype == INT64 and is_small(y.spec) for y in outputs):
            return
        graph = Graph()
        stand_ins = [graph.placeholder(x.spec) for x in inputs]
        for own, x in zip(stand_ins, inputs, strict=True):
            own.known = self.values.get(x, x.known)
        found = known_outputs(op, stand_ins, [y.spec for y in outputs])
        self.values.update(zip(outputs, found or (), strict=False))

    def as_gathers(self, op: Operator, inputs: Sequence[Symbol]) -> Symbol | None:
        """The result of an operator on a slice, if that moves with a loop and is not clamped."""
        if not isinstance(op, Slicing) or op.output_type is not None:
            return None
        (x, *new), fed = settings.data_and_fed(op, inputs)
        bounds = [found for y in fed if (found := self.values.get(y, y.known)) is not None]
        if len(bounds) < len(fed) or all(y.known is not None for y in fed):
            return None
        starts = dict(zip(settings.fed_names(op), fed, strict=True)).get("starts")
        op = settings.fill(op, bounds)
        if starts is None or op.axes is None or op.steps is None:
            return None
        fixed, moving = [], {}
        dims = op.shape if isinstance(op, UnsliceOperator) else x.spec.dims
        if any(map(self._varies, dims)):
            return None
        cuts = zip(op.starts, op.ends, op.axes, op.steps, strict=True)
        for number, (start, end, axis, step) in enumerate(cuts):
            if not any(map(self._varies, (start, end, axis, step))):
                fixed.append((start, end, axis, step))
            elif (
                type(axis) is type(step) is int
                and step > 0
                and self._slides(start, end, dims[axis])
            ):
                (offsets,) = x.graph.add(RangeOperator(0, end - start, step, INT64), [])
                moving[axis] = starts.reshape(-1)[number] + offsets
            else:
                return None
        window = [*zip(*fixed, strict=True)]
        if isinstance(op, UnsliceOperator):
            return _unsliced(x, dims, moving, window)
        if new:
            return _updated(x, [*moving.items()], window, *new)
        x = SliceOperator(*window)(x) if window else x
        for axis, indices in moving.items():
            x = GatherOperator(axis)(x, indices)
        return x

    def _varies(self, dim: Dim) -> bool:
        return any(atom in self.counts for atom in atoms_of(dim))

    def _slides(self, start: Dim, end: Dim, length: Dim) -> bool:
        """Whether these bounds keep their distance, and stay within the axis in every iteration."""
        width = end - start
        if self._varies(width) or is_less(width, 0) is not False:
            return False
        if any(type(a) is Application and self._varies(of_atom(a)) for a in atoms_of(start)):
            return False
        # What is linear in each variable has its extremes where each is at an end of its range.
        corners = {start}
        for atom, count in self.counts.items():
            at_0, at_1 = (substitute(start, {atom: number}) for number in (0, 1))
            if start != at_0 + of_atom(atom) * (at_1 - at_0):
                return False
            corners = {substitute(each, {atom: n}) for each in corners for n in (0, count - 1)}
        last = length - width
        return all(is_less(each, 0) is False and is_less(last, each) is False for each in corners)


def _counters(op: ScanOperator, inputs: Sequence[Symbol], number: Dim) -> dict[Symbol, Array]:
    """The carried integers of a body that grow by a constant, in the iteration of this `number`."""
    found = {}
    for first, x, y in zip(inputs[: op.carried], op.body.inputs, op.body.outputs, strict=False):
        made = y.operation
        if first.known is None or x.ndim or x.dtype != INT64 or made is None:
            continue
        if type(made.operator) is AddOperator and made.inputs[0] is x:
            step = made.inputs[1].known
            if step is not None and step.dtype == INT64:
                found[x] = np.array(first.known.item() + number * step.item(), object)
    return found


def _unsliced(
    x: Symbol, dims: Sequence[Dim], moving: Mapping[int, Symbol], window: Sequence[Sequence[Dim]]
) -> Symbol:
    """Zeros of these `dims`, with `x` at the `moving` indices, and in a `window` of other axes."""
    shape = [*dims]
    for axis, indices in moving.items():
        shape[axis] = indices.spec.dims[0]
    x = UnsliceOperator(shape, *window)(x) if window else x
    for axis, indices in reversed([*moving.items()]):
        shape[axis] = dims[axis]
        x = ScatterAddOperator(shape, axis)(x, indices)
    return x


def _updated(
    x: Symbol, moving: Sequence[tuple[int, Symbol]], window: Sequence[Sequence[Dim]], new: Symbol
) -> Symbol:
    """`x` with `new` at the `moving` indices of some axes, and in a `window` of the others."""
    if not moving:
        return UpdateSliceOperator(*window or ((), ()))(x, new)
    (axis, indices), *others = moving
    if others or window:
        new = _updated(GatherOperator(axis)(x, indices), others, window, new)
    return PutOperator(axis)(x, indices, new)
