"""A value in a graph, which behaves like a NumPy array."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from serrano_py.core.annotations import Integers, TensorLike
from serrano_py.core.dtypes import FLOAT64, INT64, Array, as_dtype, is_float
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.array_functions import ARRAY_FUNCTIONS
from serrano_py.graph.lengths import NamedAxis, is_number, may_be_negative
from serrano_py.graph.printing import to_math
from serrano_py.graph.subscripts import subscript
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.ufuncs import UFUNCS
from serrano_py.graph.values import interpret, is_determined
from serrano_py.operators import arithmetic, linear, logic, reductions, views

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.operation import Operation


#: As in typeshed: a None that a caller need not rule out before each use.
MaybeNone: TypeAlias = Any


class Role(enum.Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    CONSTANT = "constant"
    #: A constant that a run may feed. Nothing is known of its value until a plan is made.
    DEFAULT = "default"
    RESULT = "result"


class Symbol(Traced["Symbol"]):
    """A tensor in a graph. Arithmetic, indexing and NumPy's functions on it add nodes."""

    def __init__(self, graph: Graph, name: str, spec: TensorSpec, role: Role) -> None:
        self.graph, self.name, self.spec, self.role = graph, name, spec, role
        self.dtype = spec.dtype
        #: The node that computes this value; None for an input, a parameter or a constant.
        self.operation: Operation | None = None
        self.readers: dict[Operation, None] = {}
        #: The value of a constant, or the initial one of a parameter.
        self.array: Array | None = None
        #: The value, where constants and shapes decide it.
        self.known: Array | None = None
        self.trainable = False

    @property
    def shape(self) -> tuple[int | NamedAxis | MaybeNone, ...]:
        """For each axis an int, a name or None. In arithmetic a name acts as the axis's length."""
        return tuple(
            NamedAxis(each, self, axis) if isinstance(each, str) else each
            for axis, each in enumerate(self.spec.shape)
        )

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    rank = ndim

    @property
    def size(self) -> Any:
        """The number of elements: an int if every axis is fixed, and else a symbol."""
        return product(self.lengths)

    @property
    def lengths(self) -> tuple[Any, ...]:
        """The shape for use in settings and arithmetic: an axis that is not fixed is a symbol."""
        return tuple(self.graph.length(self, axis) for axis in range(self.ndim))

    @property
    def consumers(self) -> list[Operation]:
        """The operations that read this value."""
        return list(self.readers)

    @property
    def is_const(self) -> bool:
        """Whether it depends on no input, parameter, breakpoint, randomness or side effect."""
        operations = ancestors([self])
        symbols = [self, *(x for operation in operations for x in operation.inputs)]
        return all(x.role in (Role.CONSTANT, Role.RESULT) for x in symbols) and all(
            is_determined(operation.operator) and operation.breakpoint is None
            for operation in operations
        )

    @property
    def const_value(self) -> Array | None:
        """The value if it is constant, and else None."""
        return np.array(interpret([self], {})[0]) if self.is_const else None

    def eval(self, feeds: Mapping[str, Any] | None = None) -> Array:
        """The value for these feeds, with parameters as the graph has them."""
        return engine().evaluate(self, feeds or {})

    def to_math(self, max_depth: int | None = None) -> str:
        """The value as infix text. Names stand for what is more than `max_depth` nodes deep."""
        return to_math(self, max_depth)

    def record(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Symbol]:
        return self.graph.apply(op, inputs)

    def _apply(self, op: Operator, *inputs: Any) -> Symbol:
        return self.graph.apply(op, inputs)[0]

    def _operate(self, op: Operator, *inputs: Any) -> Symbol:
        """One of Python's operators, which give a number where they are given only numbers."""
        result = self._apply(op, *inputs)
        if self.is_number and all(map(is_number, inputs)):
            result.is_number = True
        return result

    def _power(self, base: Any, exponent: Any) -> Symbol:
        if is_number(base) and is_number(exponent) and may_be_negative(exponent):
            exponent = exponent * 1.0  # as in Python, where a tensor of integers would truncate
        return self._operate(arithmetic.PowOperator(), base, exponent)

    def _whole(self, rounding: Operator) -> Symbol:
        """`math.floor` or `math.ceil`, which make an int of a number."""
        result = self._apply(rounding, self)
        if self.is_number:
            result = result.astype(INT64)
            result.is_number = True
        return result

    def astype(self, dtype: DTypeLike) -> Symbol:
        same = as_dtype(dtype) == self.dtype and not self.is_number
        return self if same else self._apply(arithmetic.CastOperator(dtype), self)

    def reshape(self, *shape: Integers[Symbol] | str) -> Symbol:
        return self._apply(views.ReshapeOperator(_unpacked(shape), allowzero=True), self)

    def transpose(self, *axes: Integers[Symbol] | None) -> Symbol:
        return self._apply(views.TransposeOperator(_unpacked(axes) if axes else None), self)

    @property
    def T(self) -> Symbol:
        return self.transpose()

    @property
    def mT(self) -> Symbol:
        """Each matrix on the last two axes, transposed."""
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def sum(self, axis: Integers[Symbol] | None = None, keepdims: bool = False) -> Symbol:
        return self._apply(reductions.ReduceSumOperator(axis, keepdims), self.countable())

    def prod(self, axis: Integers[Symbol] | None = None, keepdims: bool = False) -> Symbol:
        return self._apply(reductions.ReduceProdOperator(axis, keepdims), self.countable())

    def mean(self, axis: Integers[Symbol] | None = None, keepdims: bool = False) -> Symbol:
        values = self if is_float(self.dtype) else self.astype(FLOAT64)
        return self._apply(reductions.ReduceMeanOperator(axis, keepdims), values)

    def max(self, axis: Integers[Symbol] | None = None, keepdims: bool = False) -> Symbol:
        return self._apply(reductions.ReduceMaxOperator(axis, keepdims), self)

    def min(self, axis: Integers[Symbol] | None = None, keepdims: bool = False) -> Symbol:
        return self._apply(reductions.ReduceMinOperator(axis, keepdims), self)

    def countable(self) -> Symbol:
        """In the type that NumPy sums in, where small integers cannot overflow."""
        if is_float(self.dtype):
            return self
        return self.astype(np.uint64 if self.dtype.kind == "u" else INT64)

    def __getitem__(self, index: Any) -> Symbol:
        return subscript(self, index)

    def __len__(self) -> int:
        if not self.ndim or not isinstance(count := self.shape[0], int):
            raise InputError(
                f"Cannot count or iterate over {self.name!r}, whose shape is {self.shape}:"
                " F.shape gives lengths as symbols."
            )
        return count

    def __iter__(self) -> Iterator[Symbol]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.AddOperator(), self, other)

    def __radd__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.AddOperator(), other, self)

    def __sub__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.SubtractOperator(), self, other)

    def __rsub__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.SubtractOperator(), other, self)

    def __mul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.MultiplyOperator(), self, other)

    def __rmul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.MultiplyOperator(), other, self)

    def __truediv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.TrueDivideOperator(), self, other)

    def __rtruediv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.TrueDivideOperator(), other, self)

    def __floordiv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.FloorDivideOperator(), self, other)

    def __rfloordiv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.FloorDivideOperator(), other, self)

    def __mod__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.ModOperator(floored=True), self, other)

    def __rmod__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(arithmetic.ModOperator(floored=True), other, self)

    def __pow__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._power(self, other)

    def __rpow__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._power(other, self)

    def __matmul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._apply(linear.MatMulOperator(), self, other)

    def __rmatmul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._apply(linear.MatMulOperator(), other, self)

    def __and__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.BitwiseAndOperator(), self, other)

    def __or__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.BitwiseOrOperator(), self, other)

    def __xor__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.BitwiseXorOperator(), self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Symbol:
        return self._operate(logic.BitwiseNotOperator(), self)

    def __neg__(self) -> Symbol:
        return self._operate(arithmetic.NegativeOperator(), self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return self._operate(arithmetic.AbsOperator(), self)

    def __floor__(self) -> Symbol:
        return self._whole(arithmetic.FloorOperator())

    def __ceil__(self) -> Symbol:
        return self._whole(arithmetic.CeilOperator())

    def __lt__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.LessOperator(), self, other)

    def __le__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.LessEqualOperator(), self, other)

    def __gt__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.GreaterOperator(), self, other)

    def __ge__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(logic.GreaterEqualOperator(), self, other)

    def __eq__(self, other: TensorLike[Symbol]) -> Symbol:  # type: ignore[override]
        return self._operate(logic.EqualOperator(), self, other)

    def __ne__(self, other: TensorLike[Symbol]) -> Symbol:  # type: ignore[override]
        return self._operate(logic.NotEqualOperator(), self, other)

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in UFUNCS:
            raise _unsupported(ufunc.__name__, ufunc in UFUNCS)
        return self._apply(UFUNCS[ufunc](), *inputs)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        try:
            ours = ARRAY_FUNCTIONS[function]
            inspect.signature(ours).bind(*arguments, **options)
        except (KeyError, TypeError):
            raise _unsupported(function.__name__, function in ARRAY_FUNCTIONS) from None
        return ours(*arguments, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise InputError(f"The symbol {self.name!r} has no values yet: call eval, or run a Model.")

    def __bool__(self) -> bool:
        raise InputError(
            f"The symbol {self.name!r} has no value for `if` to test: use F.cond or F.where."
        )

    def __index__(self) -> NoReturn:
        raise InputError(
            f"The symbol {self.name!r} has no value until a run, so Python cannot count with it:"
            " use serrano_py.functions, such as F.range and F.sqrt."
        )

    def __repr__(self) -> str:
        return f"<Symbol {self.name!r}: {self.dtype} {self.shape}>"


def _unsupported(function: str, is_known: bool) -> InputError:
    how = " in this form" if is_known else ""
    return InputError(f"NumPy's {function} does not take symbols{how}: use serrano_py.functions.")


def _unpacked(items: tuple[Any, ...]) -> Any:
    """The sequence in either `f(2, 3)` or `f((2, 3))`."""
    return items[0] if len(items) == 1 else items
