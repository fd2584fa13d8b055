"""Holding narrow floats in float32 from one node to the next.

The square of 400 is no float16, although a norm that is made of it is. So a value that the graph
calls narrow is rounded only where its type is really needed: at an output, at a cast, and for
code that the compiler cannot see into.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.core import inference, settings
from serrano_py.core.dtypes import FLOAT32, DType, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_pure
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.scalar.expression import Scalar, argument, cast, substitute


def is_narrow(dtype: DType) -> bool:
    return is_float(dtype) and widened(dtype) != dtype


def rounded(node: Operation, inputs: Sequence[Symbol]) -> list[Symbol]:
    """The `inputs` of `node` in the types that its graph gives them."""
    return [
        x if x.dtype == a.dtype else x.astype(a.dtype)
        for x, a in zip(inputs, node.inputs, strict=True)
    ]


def unrounded(
    op: Operator, node: Operation, inputs: Sequence[Symbol]
) -> tuple[Operator, Sequence[Symbol]]:
    """The operator of `node` and its inputs, changed so that its results come out in float32."""
    declared = [x.dtype for x in node.inputs]
    if not any(map(is_narrow, declared)):
        return op, inputs
    if not is_pure(op) or isinstance(op, ControlFlow) or _has_containers(node):
        return op, rounded(node, inputs)
    if isinstance(op, ElementwiseOperator):
        return _formula(op, declared, inputs), inputs
    if (op._moves_elements or op._is_random) and [x.dtype for x in inputs] == declared:
        return op, inputs  # it computes nothing from them
    # To any other operator, floats of eight bits and fewer are quantized levels.
    wide = [
        x.astype(FLOAT32 if dtype.itemsize == 2 else dtype) if is_narrow(dtype) else x
        for x, dtype in zip(inputs, declared, strict=True)
    ]
    untyped = settings.replace(op, _input_type=None)
    try:
        inference.infer(untyped, [x.spec for x in wide], [x.known for x in wide])
    except InputError:  # it needs the very type, as a cast of bits does
        return op, rounded(node, inputs)
    return untyped, wide


def _has_containers(node: Operation) -> bool:
    return any(x.dtype == object for x in (*node.inputs, *node.outputs))


def _formula(op: ElementwiseOperator, declared: list[DType], inputs: Sequence[Symbol]) -> Operator:
    """A formula widens its arguments and rounds its result. This one skips what it can of that."""
    held: dict[Scalar, Scalar] = {}
    for index, (dtype, x) in enumerate(zip(declared, inputs, strict=True)):
        if x.dtype != dtype:
            narrow, wide = argument(index, dtype), argument(index, x.dtype)
            held |= {cast(narrow, x.dtype): wide, narrow: cast(wide, dtype)}
    roots = substitute(op._expressions(declared), held)
    if op.output_type is None and not isinstance(op, CastOperator):
        roots = tuple(y.args[0] if _only_rounds(y, declared) else y for y in roots)
    return FormulaOperator(roots, op._result_dims([x.spec.dims for x in inputs]))


def _only_rounds(y: Scalar, declared: list[DType]) -> bool:
    """Whether `y` only goes back to the narrow type of one of the formula's arguments."""
    is_cast = y.primitive == "cast" and y.args[0].dtype == FLOAT32
    return is_cast and is_narrow(y.dtype) and y.dtype in declared
