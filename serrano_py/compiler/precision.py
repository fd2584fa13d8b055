"""Holding narrow floats in float32 from one node to the next.

The square of 400 is no float16, although a norm that is made of it is. So a value that the graph
calls narrow is rounded only where its type is really needed: at an output, at a cast, and for
code that the compiler cannot see into.

It is also rounded where it is tested. If the square is stored as infinity, `isinf` must say so,
or a guard against overflow would let it through. So whatever compares, rounds or ranks a value sees
it as it would be stored, while arithmetic on the same value goes on in float32.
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
from serrano_py.operators.activations import ThresholdedReLUOperator
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.operators.elementwise import (
    ElementwiseOperator,
    FormulaOperator,
    NamedFormulaOperator,
)
from serrano_py.operators.views import ViewOperator
from serrano_py.scalar.derivatives import is_guard
from serrano_py.scalar.expression import (
    COMPARISONS,
    ORDERS,
    ROUNDINGS,
    Scalar,
    argument,
    cast,
    is_test_for_infinity,
    ordered,
    substitute,
)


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
    # An operator that gives indices or flags, such as ArgMax, tests its inputs.
    is_test = not op._is_random and not all(is_float(y.dtype) for y in node.outputs)
    if is_test:
        inputs = [*map(_as_before_widening, inputs, node.inputs)]
    if not any(map(is_narrow, declared)):
        return op, inputs
    if not is_pure(op) or isinstance(op, ControlFlow) or _has_containers(node):
        return op, rounded(node, inputs)
    if isinstance(op, ElementwiseOperator):
        return _formula(op, declared, inputs), inputs
    if (op._moves_elements or op._is_random) and [x.dtype for x in inputs] == declared:
        return op, inputs  # it computes nothing from them
    if is_test:
        inputs = rounded(node, inputs)
    # To any other operator, floats of eight bits and fewer are quantized values.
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


def _as_before_widening(held: Symbol, x: Symbol) -> Symbol:
    """`held`, the trace's value for `x`, rounded if `x` is only a wider copy of a narrow result.

    A cast that loses nothing must not change a test's answer. Comparing with a float64 makes one.
    """
    source = x
    while source.operation and is_float(source.dtype) and not is_narrow(source.dtype):
        if not isinstance(source.operation.operator, CastOperator | ViewOperator):
            return held
        source = source.operation.inputs[0]
    if source is x or source.operation is None or not is_narrow(source.dtype):
        return held
    return held.astype(source.dtype).astype(held.dtype)


def _has_containers(node: Operation) -> bool:
    return any(x.dtype == object for x in (*node.inputs, *node.outputs))


def _formula(op: ElementwiseOperator, declared: list[DType], inputs: Sequence[Symbol]) -> Operator:
    """The formula of `op`, for `inputs` that may be held in float32 although `declared` narrow.

    As written, a formula widens each narrow argument and rounds its result. An argument that is
    held wide needs no widening, and is rounded only where it is tested. The result stays wide.
    """
    stored: dict[Scalar, Scalar] = {}
    held: dict[Scalar, Scalar] = {}
    for index, (dtype, x) in enumerate(zip(declared, inputs, strict=True)):
        if x.dtype != dtype:
            narrow, wide = argument(index, dtype), argument(index, x.dtype)
            stored[narrow], held[cast(narrow, x.dtype)] = cast(wide, dtype), wide
    roots = op._expressions(declared)
    tests = _tests_in(roots, _is_continuous(op))
    rounded_tests = dict(zip(tests, substitute(tests, stored), strict=True))
    roots = substitute(roots, stored | held | rounded_tests)
    if op.output_type is None and not isinstance(op, CastOperator):
        roots = tuple(y.args[0] if _only_rounds(y, declared) else y for y in roots)
    return FormulaOperator(roots, op._result_dims([x.spec.dims for x in inputs]))


def _is_continuous(op: ElementwiseOperator) -> bool:
    """Whether the pieces that its formula chooses between meet, as a ReLU's or a clamp's do."""
    has_jumps = isinstance(op, NamedFormulaOperator | ThresholdedReLUOperator)
    return settings.is_ours(op.formula) and not has_jumps


def _tests_in(roots: Sequence[Scalar], is_continuous: bool) -> list[Scalar]:
    """The parts of a formula whose results jump, and so may differ if an operand is rounded first.

    Rounding is not worth its cost for a choice between pieces that meet, nor for the guards in a
    derivative, which have to see the very numbers that they protect.
    """
    parts = ordered(roots)
    choices = (part for part in parts if part.primitive == "where")
    spared = {
        each
        for choice in choices
        if is_guard(choice) or (is_continuous and _is_a_bound(choice.args[0]))
        for each in ordered(choice.args[:1])
    }
    return [part for part in parts if part not in spared and _jumps(part)]


def _is_a_bound(condition: Scalar) -> bool:
    return condition.primitive in ORDERS and not is_test_for_infinity(condition)


def _jumps(part: Scalar) -> bool:
    is_cast_from_float = part.primitive == "cast" and not is_float(part.dtype)
    return is_cast_from_float or part.primitive in {*COMPARISONS, *ROUNDINGS, "remainder"}


def _only_rounds(y: Scalar, declared: list[DType]) -> bool:
    """Whether `y` only goes back to the narrow type of one of the formula's arguments."""
    is_cast = y.primitive == "cast" and y.args[0].dtype == FLOAT32
    return is_cast and is_narrow(y.dtype) and y.dtype in declared
