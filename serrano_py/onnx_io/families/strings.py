"""Operators on strings."""

from typing import Any

from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import writes_alike
from serrano_py.onnx_io.writer import Writer, type_code, writes
from serrano_py.operators import strings

writes_alike("Equal", strings.StringEqualOperator)
writes_alike("Where", strings.StringWhereOperator)


@writes(strings.StringCastOperator)
def _write_cast(w: Writer, op: strings.StringCastOperator, x: Symbol) -> Any:
    return w.node("Cast", x, to=type_code(op.to))
