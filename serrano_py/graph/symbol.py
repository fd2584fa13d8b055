"""A value in a graph, which behaves like a NumPy array."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from serrano_py.core.annotations import Integers, TensorLike
from serrano_py.core.dtypes import INT64, Array, as_dtype, frozen
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.core.stored_arrays import Weight
from serrano_py.graph.printing import to_math
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret, is_determined
from serrano_py.numpy_api import (
    elementwise,
    indexing,
    joining,
    products,
    reductions,
    shapes,
    sorting,
    statistics,
    table,
    ufuncs,
)
from serrano_py.numpy_api.complexes import formulas
from serrano_py.numpy_api.complexes.pairs import as_complex
from serrano_py.numpy_api.lengths import OpenAxis, is_number, may_be_negative, shape_of
from serrano_py.numpy_api.namespace import Namespace
from serrano_py.numpy_api.operands import is_complex, is_complex_dtype
from serrano_py.numpy_api.subscripts import subscript
from serrano_py.operators import arithmetic, linear, views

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
        #: The array, or a function that loads it on demand: from a model's file, or from its packed
        #: form.
        self.stored: Array | Callable[[], Array] | None = None
        #: The value, if constant folding has found it (`graph/values.py`).
        self.known: Array | None = None
        self.trainable = False

    @property
    def array(self) -> Array | None:
        """The value of a constant, or the initial one of a parameter."""
        if isinstance(self.stored, Weight):
            return self.stored.array
        if callable(self.stored):
            self.stored = frozen(self.stored())
        return self.stored

    @array.setter
    def array(self, value: Array | None) -> None:
        self.stored = value

    @property
    def shape(self) -> tuple[int | OpenAxis | MaybeNone, ...]:
        """An int for a fixed axis. An open one equals its name or None, and acts as its length."""
        return shape_of(self)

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

    def _operate(self, ufunc: np.ufunc, *inputs: Any) -> Symbol:
        """Apply one of Python's operators.

        If all operands act as Python numbers, so does the result.
        """
        if any(map(is_complex, inputs)):
            return cast(Symbol, formulas.operate(ufunc, inputs))
        if not all(map(is_number, inputs)):
            return cast(Symbol, ufuncs.applied(ufunc, inputs))
        result: Symbol = ufuncs.UFUNCS[ufunc](*inputs)
        result.is_number = True
        return result

    def _power(self, base: Any, exponent: Any) -> Symbol:
        if is_number(base) and is_number(exponent) and may_be_negative(exponent):
            exponent = exponent * 1.0  # as in Python, where a tensor of integers would truncate
        return self._operate(np.power, base, exponent)

    def _whole(self, rounding: Operator) -> Symbol:
        """`round`, `math.floor` or `math.ceil`, which make an int of a number."""
        result = self._apply(rounding, self)
        if self.is_number:
            result = result.astype(INT64)
            result.is_number = True
        return result

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Symbol:
        if is_complex_dtype(dtype):
            return cast(Symbol, as_complex(self.graph, self, dtype))
        same = as_dtype(dtype) == self.dtype and not self.is_number
        return self if same else self._apply(arithmetic.CastOperator(dtype), self)

    def reshape(self, *shape: Integers[Symbol] | str, order: Literal["C", "F"] = "C") -> Symbol:
        if order != "C":
            return shapes.reshape(self, _unpacked(shape), order)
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

    # As in NumPy, a method is the function of its name.
    all, any = reductions.all, reductions.any
    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    cumsum, cumprod = reductions.cumsum, reductions.cumprod
    var, std = statistics.var, statistics.std
    argsort, argpartition = sorting.argsort, sorting.argpartition
    clip, round = elementwise.clip, elementwise.round
    conj = conjugate = elementwise.real
    copy, squeeze, swapaxes = shapes.copy, shapes.squeeze, shapes.swapaxes
    ravel = flatten = shapes.ravel
    choose, diagonal, nonzero = indexing.choose, indexing.diagonal, indexing.nonzero
    repeat, trace = joining.repeat, products.trace

    def dot(self, b: TensorLike[Symbol]) -> Symbol:
        return products.dot(self, cast(Symbol, b))

    def take(self, indices: TensorLike[Symbol], axis: int | None = None, **options: Any) -> Symbol:
        return indexing.take(self, self.graph.lift(indices), axis, **options)

    def compress(self, condition: TensorLike[Symbol], axis: int | None = None) -> Symbol:
        return indexing.compress(self.graph.lift(condition), self, axis)

    def searchsorted(
        self, v: TensorLike[Symbol], side: Literal["left", "right"] = "left", **options: Any
    ) -> Symbol:
        return sorting.searchsorted(self, self.graph.lift(v), side, **options)

    @property
    def real(self) -> Symbol:
        return self

    @property
    def imag(self) -> Symbol:
        return elementwise.imag(self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> None:
        """None, which the array API takes for the default: a model decides where it runs."""

    def sort(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"The symbol {self.name!r} cannot be sorted in place: use np.sort.")

    def item(self) -> NoReturn:
        raise InputError(f"The symbol {self.name!r} has no values yet: call eval, or run a Model.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InputError(
            f"The symbol {self.name!r} cannot be assigned to. Make a new one: np.where(mask, value,"
            " x) for x[mask] = value, and np.concatenate, np.stack or np.pad for slices."
        )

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
        return self._operate(np.add, self, other)

    def __radd__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.add, other, self)

    def __sub__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.subtract, self, other)

    def __rsub__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.subtract, other, self)

    def __mul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.multiply, self, other)

    def __rmul__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.multiply, other, self)

    def __truediv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.divide, self, other)

    def __rtruediv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.divide, other, self)

    def __floordiv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.floor_divide, self, other)

    def __rfloordiv__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.floor_divide, other, self)

    def __mod__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.remainder, self, other)

    def __rmod__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.remainder, other, self)

    def __pow__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._power(self, other)

    def __rpow__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._power(other, self)

    def __matmul__(self, other: TensorLike[Symbol]) -> Symbol:
        if is_complex(other):
            return self._operate(np.matmul, self, other)
        return self._apply(linear.MatMulOperator(), self, other)

    def __rmatmul__(self, other: TensorLike[Symbol]) -> Symbol:
        if is_complex(other):
            return self._operate(np.matmul, other, self)
        return self._apply(linear.MatMulOperator(), other, self)

    def __and__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.bitwise_and, self, other)

    def __or__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.bitwise_or, self, other)

    def __xor__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.bitwise_xor, self, other)

    def __lshift__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.left_shift, self, other)

    def __rlshift__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.left_shift, other, self)

    def __rshift__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.right_shift, self, other)

    def __rrshift__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.right_shift, other, self)

    def __divmod__(self, other: TensorLike[Symbol]) -> tuple[Symbol, Symbol]:
        return self // other, self % other

    def __rdivmod__(self, other: TensorLike[Symbol]) -> tuple[Symbol, Symbol]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Symbol:
        return self._operate(np.invert, self)

    def __neg__(self) -> Symbol:
        return self._operate(np.negative, self)

    def __pos__(self) -> Symbol:
        return self._operate(np.positive, self) if self.dtype == bool else self

    def __abs__(self) -> Symbol:
        return self._operate(np.absolute, self)

    def __round__(self, ndigits: int | None = None) -> Symbol:
        return self._whole(arithmetic.RoundOperator()) if ndigits is None else self.round(ndigits)

    def __floor__(self) -> Symbol:
        return self._whole(arithmetic.FloorOperator())

    def __ceil__(self) -> Symbol:
        return self._whole(arithmetic.CeilOperator())

    def __lt__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.less, self, other)

    def __le__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.less_equal, self, other)

    def __gt__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.greater, self, other)

    def __ge__(self, other: TensorLike[Symbol]) -> Symbol:
        return self._operate(np.greater_equal, self, other)

    def __eq__(self, other: TensorLike[Symbol]) -> Symbol:  # type: ignore[override]
        return self._operate(np.equal, self, other)

    def __ne__(self, other: TensorLike[Symbol]) -> Symbol:  # type: ignore[override]
        return self._operate(np.not_equal, self, other)

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if is_complex(inputs) or is_complex_dtype(options.get("dtype")):
            return formulas.call(ufunc, method, inputs, options)
        return ufuncs.call(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return table.call(function, self, arguments, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return Namespace(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise InputError(
            f"The symbol {self.name!r} has no values yet: call eval, or run a Model. In a graph,"
            " write np.stack([x, y]) for np.array([x, y]), np.asarray(x, like=x) for np.asarray(x),"
            " and np.asarray(array, like=x)[x] for array[x]."
        )

    def __bool__(self) -> bool:
        raise InputError(
            f"The symbol {self.name!r} has no value for `if` to test: use F.cond or F.where."
        )

    def __index__(self) -> NoReturn:
        raise InputError(
            f"The symbol {self.name!r} has no value until a run, so Python cannot count with it:"
            " use NumPy or serrano_py.functions, such as F.range and F.sqrt. For a new array,"
            " write np.zeros_like(x, shape=...), or pass like=x to np.ones, np.eye or np.arange."
        )

    def __repr__(self) -> str:
        return f"<Symbol {self.name!r}: {self.dtype} {self.shape}>"


def _unpacked(items: tuple[Any, ...]) -> Any:
    """The sequence in either `f(2, 3)` or `f((2, 3))`."""
    return items[0] if len(items) == 1 else items
