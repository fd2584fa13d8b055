"""The operators of linear algebra as composites, for where LAPACK cannot be used or is too slow.

A call to LAPACK is a Python step. That costs more than factoring a small matrix does, and takes the
GIL in each iteration of a loop. ONNX has no factorizations either, so a saved file must spell them
out. The forms here are scans over the columns. They are never differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from serrano_py.core import inference
from serrano_py.core.assumptions import is_less, minimum
from serrano_py.graph.bodies import Body
from serrano_py.graph.factorizations import elimination, householder, jacobi
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.linalg import determinants, qr, spectra, systems
from serrano_py.operators.linalg.base import MatrixOperator, wide

#: The number of operations up to which elimination by kernels is quicker than a Python step.
_SMALL_WORK = 1 << 17
#: Up to this side, elimination on a stack of any length keeps up with LAPACK on two threads.
_TINY_SIDE = 4
#: Up to this side, the matrices of all lanes together stay in the cache.
_LONGEST_IN_LANES = 32
_IN_LANES = (
    systems.SolveOperator,
    systems.SubstitutionOperator,
    systems.CholeskyOperator,
    determinants.DetOperator,
    determinants.LogDetOperator,
)


class _Form(NamedTuple):
    #: Takes the operator and its inputs in float64.
    build: Callable[..., Sequence[Symbol]]
    #: Its time for a matrix, as a multiple of elimination's.
    cost: int = 1


_FORMS: dict[type[MatrixOperator], _Form] = {
    systems.SolveOperator: _Form(elimination.solve),
    systems.SubstitutionOperator: _Form(elimination.substitute),
    systems.CholeskyOperator: _Form(elimination.cholesky),
    determinants.DetOperator: _Form(elimination.det),
    determinants.LogDetOperator: _Form(elimination.log_det),
    determinants.CofactorsOperator: _Form(elimination.cofactors),
    qr.QROperator: _Form(householder.qr, cost=2),
    spectra.EighOperator: _Form(jacobi.eigh, cost=64),
    spectra.SVDOperator: _Form(jacobi.svd, cost=64),
}


def fits_in_lanes(op: MatrixOperator, inputs: Sequence[Symbol]) -> bool:
    """Whether the CPU's kernel for small matrices takes `op`. A plan guards the answer."""
    return type(op) in _IN_LANES and all(
        is_less(0, x.spec.dims[-1]) and is_less(x.spec.dims[-1], _LONGEST_IN_LANES + 1)
        for x in inputs
    )


def suits_kernels(op: MatrixOperator, inputs: Sequence[Symbol]) -> bool:
    """Whether the composite is the better way to run `op`. A plan guards the answer."""
    if isinstance(op, spectra.Spectrum) and not op.in_loop:
        return False
    side, cost = minimum(*inputs[0].spec.dims[-2:]), _FORMS[type(op)].cost
    elements: Any = sum(x.spec.size for x in inputs)
    if not is_less(0, elements) or not is_less(0, side):
        return False
    if cost == 1 and is_less(side, _TINY_SIDE + 1):
        return True
    return bool(is_less(cost * side * elements, _SMALL_WORK + 1))


def composed(op: MatrixOperator, graph: Graph, *inputs: Symbol) -> list[Symbol]:
    """The results of `op`, in nodes that have kernels and ONNX forms."""
    specs = inference.infer(op, [x.spec for x in inputs], [None] * len(inputs))

    def build(own: Graph, *matrices: Symbol) -> list[Symbol]:
        results = _FORMS[type(op)].build(op, *map(wide, matrices))
        return [y.astype(spec.dtype) for y, spec in zip(results, specs, strict=True)]

    # In a graph of its own, since `graph` may be a trace, which cannot build the body of a scan.
    return Body.of(build, inputs).inline(graph, inputs)
