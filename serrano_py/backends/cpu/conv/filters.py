"""The filters of a convolution as B: for each group, a matrix of (taps * channels, filters)."""

from __future__ import annotations

from typing import Any

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.gemm import packing
from serrano_py.backends.cpu.gemm.narrow_weights import narrow_weight
from serrano_py.backends.cpu.gemm.operands import RegisterTile, Stack
from serrano_py.backends.cpu.gemm.packing import Panels
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import Dim, Dims, product, round_up
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import ReshapeOperator, TransposeOperator
from serrano_py.plan.constants import ConstantExpr, Derived
from serrano_py.plan.steps import View

#: From (groups, filters, channels, taps), as they are stored, to (groups, taps, channels, filters).
_AS_B = (0, 3, 2, 1)
#: The part of the L1 cache where a KC block of one panel stays, while the patches stream by.
_L1_SHARE = 5 / 8


class Convolution(Product):
    """The product of the patches of the image `a` and the filters `b`, with a batch of groups."""

    @staticmethod
    def of(x: View, w: View, groups: int, step: Emitter, prefers_floats: bool) -> Convolution:
        if (weight := step.expression_of(w)) is not None:
            narrow = _decoded_as_matrix(weight) if groups == 1 else weight
            is_narrow = narrow is not weight and narrow_weight(narrow)
            weight = narrow if is_narrow else _as_matrices(weight, groups)
        depth, columns = product(w.dims[1:]), w.dims[0] // groups
        return Convolution(x, w, weight, (groups,), depth, columns, prefers_floats)

    def register_tile(self, step: Emitter) -> RegisterTile:
        """Filters mostly come in powers of two, which four vectors divide and three do not.

        Such a tile has fewer rows. That slows a product of eight rows, but pixels are many.
        """
        return RegisterTile.best(step.target, self.a.dtype, self.columns, most_vectors=4)

    def kc(self, tile: RegisterTile, preferred: Dim, step: Emitter) -> Dim:
        most = int(_L1_SHARE * step.target.l1_bytes) // (tile.nr * tile.dtype.itemsize)
        return tiling.block_length(self.depth, most, tile.lanes)

    def panels(self, nr: int, group: int, routine: Call, step: Emitter) -> Stack:
        if self.weight is not None:
            return packing.constant_panels(self.weight, self.batch, nr, group)
        if group > 1:  # which would straddle the taps, so those are first copied to one matrix
            w = step.dense(self.b)
            stored = Layout.dense(_stored(w.dims, 1))._replace(offset=w.layout.offset)
            matrix = step.dense(w.laid_out(stored.permute(_AS_B)))
            upright = Layout.dense((1, self.depth, self.columns))
            matrix = matrix.laid_out(upright._replace(offset=matrix.layout.offset))
            return packing.panels_of(matrix, self.batch, nr, group, routine, step)
        return _packed_in_run(self.b, nr, self.batch[0], routine, step)


def packed(w: View, nr: int, groups: int, step: Emitter) -> Stack:
    """The panels of `w` in its own type: packed once if it is constant, and else in each run."""
    if (weight := step.expression_of(w)) is not None:
        return packing.constant_panels(_as_matrices(weight, groups), (groups,), nr)
    return _packed_in_run(w, nr, groups, Call(packing.pack, dtype=w.dtype), step)


def _stored(dims: Dims, groups: Dim) -> Any:
    return groups, dims[0] // groups, dims[1], product(dims[2:])


def _as_matrices(w: ConstantExpr, groups: int) -> ConstantExpr:
    """Views of `w`, which can be undone, so that a model keeps only the packed form."""
    _, filters, channels, taps = stored = _stored(w.spec.dims, groups)
    upright = Derived(TransposeOperator(_AS_B), [Derived(ReshapeOperator(stored), [w])])
    matrix = (taps * channels, filters)
    return Derived(ReshapeOperator(matrix if groups == 1 else (groups, *matrix)), [upright])


def _decoded_as_matrix(w: ConstantExpr) -> ConstantExpr:
    """`w` as a matrix, with the reshapes moved onto the operands of the formula that decodes it.

    A format finds the quantized values and their scales only in a formula whose result is the
    matrix. This returns `w` itself if it is no formula, or if a scale varies within a filter.
    """
    if not isinstance(w, Derived) or not isinstance(op := w.operator, FormulaOperator):
        return w
    dims, operands = w.spec.dims, []
    for x in w.inputs:
        if x.spec.dims == dims:
            decoded = _decoded_as_matrix(x)
            operands.append(_as_matrices(x, 1) if decoded is x else decoded)
        elif x.spec.size == 1 or x.spec.dims == (dims[0], *[1] * (len(dims) - 1)):
            operands.append(Derived(ReshapeOperator((1, x.spec.size)), [x]))
        else:
            return w
    return Derived(FormulaOperator([op.roots[w.output]], (product(dims[1:]), dims[0])), operands)


def _packed_in_run(w: View, nr: int, groups: Dim, routine: Call, step: Emitter) -> Stack:
    if w.buffer.expr is not None:
        step.missed("packed weights", packing.NOT_CONSTANT)
    depth, padded = product(w.dims[1:]), round_up(w.dims[0] // groups, nr)
    w, panels = step.dense(w), step.allocate((groups, depth, padded), w.dtype)
    # Each tap is packed as a matrix of its own, into its rows of the panels.
    stored = Layout.dense(_stored(w.dims, groups))._replace(offset=w.layout.offset)
    source = w.laid_out(stored.permute(_AS_B))
    target = panels.laid_out(Layout(source.dims, (depth * padded, w.dims[1] * nr, nr, 1), 0))
    packing.launch(source, target, Panels(nr, depth * nr, nr, padded), routine, step)
    return Stack(panels, (depth * padded,), nr, depth)
