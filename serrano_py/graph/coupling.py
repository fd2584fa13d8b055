"""Which eigenvalues and eigenvectors (or singular ones) an objective combines with one another.

Where two eigenvalues are equal, the gradient of V f(w) V' has a term in f'(w) that cannot be
recovered from the gradients of w and V, so the result must be NaN. Those gradients may even both be
0, as for one off-diagonal element of the logarithm of the identity. But the same zeros arrive where
the tied vectors were sliced away, and there the term really is 0. Numbers cannot tell the two cases
apart, and this taint analysis of the graph does.

It finds the nodes where something computed from the values alone, or from the vectors alone, meets
the other kind. There it replaces each nonzero gradient by NaN, which no factor of 0 can hide, and
propagates that marker back to the decomposition by the ordinary gradient rules. Slices and masks
stop it, and so does a function that is flat there, such as a ReLU of negative eigenvalues.

An objective can also recompute the values from the vectors and the matrix, as `v @ a @ v` does. So
where a function of the vectors alone meets anything else that varies, the gradient is trusted only
if that function is the same for every choice of tied vectors, as a projector is. That is tested
numerically. The function is given an arbitrary upstream gradient, a *probe*, which is propagated
back to the vectors. The probe's term for a tied pair vanishes only if the choice does not matter.
"""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from serrano_py.core import settings
from serrano_py.core.dtypes import FLOAT64, is_float
from serrano_py.core.operator import Gradients
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors, floats_following
from serrano_py.graph.values import is_determined
from serrano_py.operators.arithmetic import AddOperator, CastOperator, SubtractOperator
from serrano_py.operators.creation import ones_like, zeros_like
from serrano_py.operators.linalg.base import where
from serrano_py.operators.linalg.spectra import Coupling, Spectrum

#: The gradients for a node's inputs, each in its shape, given those of its outputs.
Rule = Callable[[Operation, list[Symbol]], Gradients]


class _Source(enum.Flag):
    NEITHER = 0
    VALUES = 1
    VECTORS = 2
    BOTH = 3


def with_coupling(
    spectrum: Operation,
    path: Sequence[Operation],
    totals: Mapping[Symbol, Symbol],
    exits: Collection[Symbol],
    active: Collection[Symbol],
    rule: Rule,
) -> Operation:
    """The node itself, or for a `Spectrum` a copy that carries the `Coupling` its rule needs.

    `totals` holds the gradients of all the nodes after it on the `path`. The `exits` are values
    whose readers are outside this pass, as those of the results of a loop's body are. The
    `active` values are those that vary.
    """
    op = spectrum.operator
    if not isinstance(op, Spectrum) or not op.vectors:
        return spectrum
    # A second call on the same matrix gives the same values, as does the one inside a gradient.
    values = [
        op.values_among(each.outputs) for each in path if _decompose_same_matrix(each, spectrum)
    ]
    vectors = [y for y in spectrum.outputs if y is not op.values_among(spectrum.outputs)]
    origins = dict.fromkeys(values, _Source.VALUES) | dict.fromkeys(vectors, _Source.VECTORS)
    sources = _spread(origins, path)
    marks: dict[Symbol, Symbol] = {}

    def mark(x: Symbol, g: Symbol | None) -> None:
        if g is not None and sources.get(x) in (_Source.VALUES, _Source.VECTORS):
            marks[x] = marks[x] | (g != 0) if x in marks else g != 0

    for y in exits:
        mark(y, ones_like(y))
    for operation in reversed(path):
        pure = [x for x in operation.inputs if sources.get(x, _Source.BOTH) != _Source.BOTH]
        if not pure or not any(y in totals for y in operation.outputs):
            continue
        if any(sources.get(y) == _Source.BOTH for y in operation.outputs):
            if not exits and _only_adds_up(operation, totals, origins):
                continue
            read, marker = {y: totals[y] != 0 for y in operation.outputs if y in totals}, math.nan
        else:  # in the chain rule a slope of 0 stops an infinity, though not a NaN
            read, marker = {y: marks[y] for y in operation.outputs if y in marks}, math.inf
        if read:
            for x, g in zip(operation.inputs, _back(operation, read, marker, rule), strict=True):
                mark(x, g)
    coupled = [marks[y] for y in values if y in marks]

    # Probe the functions of the vectors alone, where they meet any other value that varies.
    others = {x for each in path for x in each.inputs if x in active and x not in sources}
    after = [each for each in path if not any(y in origins for y in each.outputs)]
    mixed = floats_following(after, others)
    meetings = {
        each
        for each in after
        if any(y in mixed and y in totals and y in sources for y in each.outputs)
        and (exits or not _only_adds_up(each, totals, origins))
    }
    alone = {x for x, source in sources.items() if source is _Source.VECTORS and x not in mixed}
    probes = _probe(alone, after, meetings, totals, exits, rule)

    node = copy.copy(spectrum)
    probed = [probes[y] if y in probes else zeros_like(y) for y in vectors if probes]
    coupling = Coupling(coupled, [*map(marks.get, vectors)], probed)
    node.operator = settings.replace(op, _coupling=coupling)
    return node


def _probe(
    alone: Collection[Symbol],
    path: Sequence[Operation],
    meetings: Collection[Operation],
    totals: Mapping[Symbol, Symbol],
    exits: Collection[Symbol],
    rule: Rule,
) -> dict[Symbol, Symbol]:
    """Propagate probes back from the `meetings` and the `exits`, through the values in `alone`."""
    probes = {y: _arbitrary(y) for y in exits if y in alone}
    for operation in reversed(path):
        inputs, outputs = operation.inputs, operation.outputs
        if not any(x in alone for x in inputs):
            continue
        if operation in meetings or (_is_opaque(operation) and probes.keys() & outputs):
            read = {y: totals[y] != 0 for y in outputs if y in totals}
            reached = zip(inputs, _back(operation, read, math.nan, rule), strict=True)
            grads = [
                where(g != 0, _arbitrary(x), 0) if g is not None and x in alone else None
                for x, g in reached
            ]
        elif probes.keys() & outputs:
            grads = [
                *rule(operation, [probes[y] if y in probes else zeros_like(y) for y in outputs])
            ]
        else:
            continue
        for x, g in zip(inputs, grads, strict=True):
            if g is not None and x in alone:
                probes[x] = probes[x] + g if x in probes else g
    return probes


def _arbitrary(x: Symbol) -> Symbol:
    """A tensor like `x`, of numbers between 0 and 1 that have no symmetry: a Weyl sequence."""
    start = len(x.graph.operations)  # so that no two probes are alike, and could cancel
    k: Any = start + np.cumsum(ones_like(x), dtype=FLOAT64)
    y: Symbol = (k * k * math.sqrt(2) % 1).reshape(x.shape).astype(x.dtype)
    return y


def _decompose_same_matrix(a: Operation, b: Operation) -> bool:
    """Whether both decompose one matrix, which may have been written out twice, as `x.T @ x`."""
    if type(a.operator) is not type(b.operator):
        return False
    pending, seen = [(a.inputs[0], b.inputs[0])], set[tuple[int, int]]()
    while pending:
        x, y = map(_uncast, pending.pop())
        if x is y or (id(x), id(y)) in seen:
            continue
        seen.add((id(x), id(y)))
        if x.role is y.role is Role.CONSTANT and np.array_equal(x.array, y.array):  # type: ignore[arg-type]
            continue
        first, second = x.operation, y.operation
        if first is None or second is None or len({_node_key(x, first), _node_key(y, second)}) > 1:
            return False
        pending += zip(first.inputs, second.inputs, strict=True)
    return True


def _node_key(y: Symbol, operation: Operation) -> tuple[object, ...]:
    """A key that two values share if they are the same function of their nodes' inputs.

    Compare keys by putting them in a set. They may hold formulas, whose `==` builds another
    formula.
    """
    op, which_output = operation.operator, tuple(each is y for each in operation.outputs)
    if not is_determined(op):
        return id(operation), which_output
    return settings.signature_of(op), len(operation.inputs), which_output


def _uncast(x: Symbol) -> Symbol:
    while x.operation is not None and isinstance(x.operation.operator, CastOperator):
        x = x.operation.inputs[0]
    return x


def _spread(origins: Mapping[Symbol, _Source], path: Sequence[Operation]) -> dict[Symbol, _Source]:
    """What each float that follows from the `origins` is computed from."""
    sources = dict(origins)
    for operation in path:
        found = _Source.NEITHER
        for x in operation.inputs:
            found |= sources.get(x, _Source.NEITHER)
        if found:
            sources |= {y: found for y in operation.outputs if is_float(y.dtype)}
    return sources


def _only_adds_up(
    operation: Operation, totals: Mapping[Symbol, Symbol], origins: Mapping[Symbol, _Source]
) -> bool:
    """Whether it adds separate terms of the objective: a sum whose gradient depends on neither."""
    if not isinstance(operation.operator, AddOperator | SubtractOperator):
        return False
    g = totals[operation.outputs[0]]
    return g not in floats_following(ancestors([g]), origins)


def _is_opaque(operation: Operation) -> bool:
    """Whether markers must stay out of its rule: a user's code would see them, or a loop rerun."""
    op = operation.operator
    is_ours = settings.has_our_gradient(op)
    return bool(
        not is_ours or op._holds_graphs or op.computation_delegate or isinstance(op, Spectrum)
    )


def _back(operation: Operation, read: dict[Symbol, Symbol], marker: float, rule: Rule) -> Gradients:
    """Propagate `marker` back through a node, from the output elements that `read` selects.

    The result for an input is nonzero at the elements that influence any of those.
    """
    if _is_opaque(operation):  # assume that every element of every input is read
        return [ones_like(x) if is_float(x.dtype) else None for x in operation.inputs]
    upstream = [
        where(read[y], marker, zeros_like(y)) if y in read else zeros_like(y)
        for y in operation.outputs
    ]
    return rule(operation, upstream)
