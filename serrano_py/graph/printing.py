"""Values as infix text, and settings as JSON."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from serrano_py.core import settings
from serrano_py.core.engine import engine
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.text import printable
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator, WithConstant
from serrano_py.scalar.derivatives import unguarded
from serrano_py.scalar.expression import Scalar, ordered

if TYPE_CHECKING:
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol

#: A subexpression with longer text is printed as its name. Text repeats what a graph shares, and so
#: could grow exponentially.
_LONGEST = 2000

# Python's precedences, by an operator's kind or a primitive's name.
_COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = 1, 5, 6, 7, 8, 9
_INFIX = {
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "greater": (">", _COMPARISON),
    "greater_equal": (">=", _COMPARISON),
    "equal": ("==", _COMPARISON),
    "not_equal": ("!=", _COMPARISON),
    **dict.fromkeys(("or", "bitwise_or"), ("|", 2)),
    **dict.fromkeys(("xor", "bitwise_xor"), ("^", 3)),
    **dict.fromkeys(("and", "bitwise_and"), ("&", 4)),
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    **dict.fromkeys(("divide", "true_divide"), ("/", _PRODUCT)),
    "floor_divide": ("//", _PRODUCT),
    "matmul": ("@", _PRODUCT),
    **dict.fromkeys(("pow", "power"), ("**", _POWER)),
}
_PREFIX = {"negative": "-", "bitwise_not": "~"}
_ONE_WORD = re.compile("ReLU|ELU|SiLU|RMS|MatMul|NonZero|ArgM..|CumSum|[123]D")


class _Term(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def to_math(symbol: Symbol, max_depth: int | None) -> str:
    return printable(_term(symbol, max_depth, {}).text)


def function_name(kind: str) -> str:
    """`leaky_relu` for `LeakyReLU`."""
    words = _ONE_WORD.sub(lambda match: match[0].capitalize(), kind)
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()


def as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    if isinstance(value, Scalar):
        count = 1 + max(
            (p.detail for p in ordered([value]) if p.primitive == "argument"), default=0
        )
        return _formula(value, [_Term(f"x{index}") for index in range(count)]).text
    if (
        value is None
        or isinstance(value, int | str)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    return getattr(value, "name", None) or str(value)  # a symbol's or a dtype's


def _term(root: Symbol, max_depth: int | None, given: dict[Symbol, _Term]) -> _Term:
    terms: dict[tuple[Symbol, int | None], _Term] = {}
    stack = [(root, max_depth)]
    while stack:
        symbol, depth = key = stack[-1]
        operation = symbol.operation
        if operation is None or (depth is not None and depth <= 0):
            terms[stack.pop()] = given.get(symbol) or _leaf(symbol)
            continue
        below = [(x, None if depth is None else depth - 1) for x in operation.inputs]
        if missing := [each for each in below if each not in terms]:
            stack += missing
            continue
        args = [
            terms[each] if len(terms[each].text) <= _LONGEST else _Term(each[0].name)
            for each in below
        ]
        terms[key] = _node(operation, symbol, args)
        stack.pop()
    return terms[root, max_depth]


def _leaf(symbol: Symbol) -> _Term:
    array = symbol.array
    if array is None or symbol.name in symbol.graph.parameters or array.size > 8 or array.ndim > 1:
        return _Term(symbol.name)
    if array.ndim:
        return _Term(f"[{', '.join(_number(item).text for item in array)}]")
    return _number(array[()])


def _number(value: Any) -> _Term:
    text = str(value).removesuffix(".0")
    return _Term(text, _SIGN if text.startswith("-") else _ATOM)


def _node(operation: Operation, symbol: Symbol, args: list[_Term]) -> _Term:
    op, dtypes = operation.operator, [x.dtype for x in operation.inputs]
    if isinstance(op, FormulaOperator | WithConstant):
        return _formula(op._expressions(dtypes)[0], args)
    if isinstance(op, ElementwiseOperator) and not settings.is_ours(op.formula):
        return _users_formula(op, operation, args)
    data, fed = settings.data_and_fed(op, args)
    named = dict(zip(settings.fed_names(op), fed, strict=True))
    options = [
        f"{k}={named[k].text if k in named else as_json(v)!s}" for k, v in _chosen(op).items()
    ]
    term = _call(function_name(op._operator_kind), data, options)
    index = next(i for i, y in enumerate(operation.outputs) if y is symbol)
    return term if len(operation.outputs) == 1 else _Term(f"{term.text}[{index}]")


def _users_formula(op: ElementwiseOperator, operation: Operation, args: list[_Term]) -> _Term:
    """On symbols the formula keeps the functions that its author wrote, such as `softplus`."""
    graph = engine().new_graph()
    inputs = [graph.placeholder(x.spec) for x in operation.inputs]
    result: Any = op.formula(*inputs)
    if not isinstance(result, Traced):
        return _number(result)
    return _term(graph.lift(result), None, dict(zip(inputs, args, strict=True)))


def _chosen(op: Operator) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    parameters = inspect.signature(next(filter(settings.is_ours, type(op).__mro__))).parameters
    return {
        name: value
        for name, value in settings.settings_of(op).items()
        if name not in ("allowzero", "stream") and repr(value) != repr(parameters[name].default)
    }


def _formula(root: Scalar, args: Sequence[_Term]) -> _Term:
    root = unguarded(root)
    terms: dict[Scalar, _Term] = {}
    for part in ordered([root]):
        inner = [terms[a] if len(terms[a].text) <= _LONGEST else _Term("...") for a in part.args]
        if part.primitive == "argument":
            terms[part] = args[part.detail]
        elif part.primitive == "constant":
            terms[part] = _number(part.detail)
        elif part.primitive == "guided":
            terms[part] = inner[0]
        else:
            terms[part] = _call(
                part.dtype.name if part.primitive == "cast" else part.primitive, inner
            )
    return terms[root]


def _call(name: str, args: Sequence[_Term], options: Sequence[str] = ()) -> _Term:
    if name in _PREFIX and len(args) == 1:
        return _Term(_PREFIX[name] + args[0].within(_SIGN + 1), _SIGN)
    if name not in _INFIX or len(args) != 2 or options:
        return _Term(f"{name}({', '.join([*(arg.text for arg in args), *options])})")
    sign, precedence = _INFIX[name]
    left = args[0].within(precedence + (precedence in (_POWER, _COMPARISON)))
    right = args[1].within(_SIGN if precedence == _POWER else precedence + 1)
    return _Term(f"{left} {sign} {right}", precedence)
