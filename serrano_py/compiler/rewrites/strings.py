"""The few rewrites of nodes on strings. Each saves a call of NumPy, and a copy of every string."""

from collections.abc import Sequence

from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.views import Reshaping, SqueezeOperator


def simplified(op: Operator, inputs: Sequence[Symbol], result: TensorSpec) -> Symbol | None:
    """The node's result in a cheaper way, if there is one."""
    if isinstance(op, Reshaping) and result.dims == inputs[0].spec.dims:
        return inputs[0]
    return _joined_column(op, *inputs) if isinstance(op, GatherOperator) else None


def _joined_column(op: GatherOperator, table: Symbol, index: Symbol) -> Symbol | None:
    """skl2onnx joins the columns of a `ColumnTransformer`, and then gathers each one again."""
    join, axis, known = table.operation, op.axis % table.ndim, index.known
    if join is None or not isinstance(join.operator, ConcatOperator):
        return None
    if join.operator.axis % table.ndim != axis or any(x.spec.dims[axis] != 1 for x in join.inputs):
        return None
    if known is None or known.dtype == object or known.shape not in ((), (1,)):
        return None
    if not 0 <= known.item() < len(join.inputs):
        return None
    column: Symbol = join.inputs[known.item()]
    return column if known.ndim else SqueezeOperator((axis,))(column)
