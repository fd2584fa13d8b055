"""A complex array is a pair of real symbols, so nothing below NumPy's functions knows of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT32, FLOAT64, DType, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size
from serrano_py.numpy_api import table
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import Operand, holds_symbols, is_complex_dtype, lift, spread
from serrano_py.numpy_api.operands import is_complex as is_complex
from serrano_py.operators.joining import StackOperator

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
#: NumPy, for calls on symbols, which its annotations would take for arrays.
xp: Any = np


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Complex, *others: Operand) -> Any:
        return self.real._operate(ufunc, *((*others, self) if reflected else (self, *others)))

    return method


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in NumPy, a method is the function of its name."""
    return lambda self, *arguments, **options: table.call(
        function, self.real, (self, *arguments), options
    )


class Complex(Traced["Symbol"]):
    """A complex tensor in a graph. Its parts have one shape, and are both float32 or float64."""

    def __init__(self, real: Symbol, imag: Symbol) -> None:
        if real.dtype not in (FLOAT32, FLOAT64) or (real.dtype, real.ndim) != (imag.dtype, imag.ndim):
            raise InputError(f"{real!r} and {imag!r} are not the parts of a complex array.")
        self.real, self.imag = real, imag
        self.dtype = COMPLEX64 if real.dtype == FLOAT32 else COMPLEX128
        self.is_number = real.is_number and imag.is_number

    @property
    def graph(self) -> Graph:
        return self.real.graph

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def size(self) -> Any:
        return self.real.size

    @property
    def lengths(self) -> tuple[Any, ...]:
        return self.real.lengths

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> None:
        """None, as for a symbol."""

    @property
    def T(self) -> Complex:
        return self.transpose()

    @property
    def mT(self) -> Complex:
        return self.map(lambda part: part.mT)

    def map(self, function: Callable[[Symbol], Symbol]) -> Complex:
        """The same function of each part."""
        return Complex(function(self.real), function(self.imag))

    def eval(self, feeds: Mapping[str, Any] | None = None) -> Any:
        """The value for these feeds, with parameters as the graph has them."""
        parts = StackOperator(-1)(self.real, self.imag).eval(feeds)
        return np.ascontiguousarray(parts).view(self.dtype)[..., 0]

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self != 0 if np.dtype(dtype) == BOOL else as_complex(self.graph, self, np.dtype(dtype))

    def reshape(self, *shape: Any, **options: Any) -> Complex:
        return self.map(lambda part: part.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> Complex:
        return self.map(lambda part: part.transpose(*axes))

    def compress(self, condition: Operand, axis: int | None = None) -> Any:
        return table.call(np.compress, self.real, (condition, self, axis), {})

    all, any, nonzero = _method(np.all), _method(np.any), _method(np.nonzero)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    var, std, round = _method(np.var), _method(np.std), _method(np.round)
    copy, squeeze, swapaxes = _method(np.copy), _method(np.squeeze), _method(np.swapaxes)
    ravel = flatten = _method(np.ravel)
    diagonal, trace, dot = _method(np.diagonal), _method(np.trace), _method(np.dot)
    repeat, take = _method(np.repeat), _method(np.take)
    conj = conjugate = _operator(np.conjugate)
    # These have no rule, and say so.
    max, min, clip, sort = _method(np.max), _method(np.min), _method(np.clip), _method(np.sort)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    argpartition, choose = _method(np.argpartition), _method(np.choose)
    searchsorted = _method(np.searchsorted)

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __pow__, __rpow__ = _both_ways(np.power)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __neg__, __pos__, __abs__ = (_operator(f) for f in (np.negative, np.positive, np.absolute))
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)

    def __eq__(self, other: Operand) -> Symbol:  # type: ignore[override]
        return self.real._operate(np.equal, self, other)

    def __ne__(self, other: Operand) -> Symbol:  # type: ignore[override]
        return self.real._operate(np.not_equal, self, other)

    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Complex:
        return self.map(lambda part: part[index])

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.real.__setitem__(index, value)

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Complex]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.real)

    def item(self) -> NoReturn:
        self.real.item()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.real.__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return table.call(function, self.real, arguments, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.real.__array_namespace__()

    def record(self, op: Operator, inputs: Sequence[Any]) -> NoReturn:
        self.__array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InputError(
            "A complex array in a graph is a pair of symbols, which only NumPy's functions and"
            " Python's operators take: use its .real and .imag."
        )

    def __repr__(self) -> str:
        return f"<Complex {self.real.name!r}, {self.imag.name!r}: {self.dtype} {self.shape}>"


def result_type(*operands: Operand) -> DType:
    """NumPy's common type, to which a number, or what stands for one, contributes only its kind."""
    return promoted(*map(_stand_in, operands))


def _stand_in(x: Operand) -> Any:
    if isinstance(x, Traced):
        return x.dtype.type().item() if x.is_number else _promotable(x.dtype)
    if is_weak(x):
        return 0 if isinstance(x, Size) else x
    if isinstance(x, list | tuple) and holds_symbols(x):
        return promoted(*(np.result_type(_stand_in(item)) for item in x))
    return _promotable(np.asarray(x).dtype)


def _promotable(dtype: DType) -> DType:
    """NumPy cannot promote every narrow float, such as bfloat16, to a complex type."""
    return dtype if issubclass(dtype.type, np.floating) else widened(dtype)


def is_weak(x: Operand) -> bool:
    """Whether it is a Python number, which may be complex, or stands for one."""
    return is_number(x) or type(x) is complex


def part_type(dtype: Any) -> DType:
    """The type of the parts of a complex `dtype`."""
    if not is_complex_dtype(dtype):
        raise InputError(f"cannot cast complex numbers to {np.dtype(dtype)}: take .real first.")
    if np.dtype(dtype) not in (COMPLEX64, COMPLEX128):
        raise InputError(f"the dtype {np.dtype(dtype)} is not supported: use complex64 or complex128.")
    return FLOAT32 if np.dtype(dtype) == COMPLEX64 else FLOAT64


def as_complex(graph: Graph, value: Operand, dtype: Any = None) -> Complex:
    """`value` in a complex `dtype`. The default is its own, or the least one that holds it."""
    if dtype is None:
        dtype = promoted(np.result_type(_stand_in(value)), COMPLEX64)
    x = in_precision(graph, value, dtype)
    if isinstance(x, Complex):
        return x
    return Complex(x, spread(graph.constant(x.dtype.type(0)), x.lengths))


def in_precision(graph: Graph, value: Operand, dtype: Any) -> Any:
    """`value` with the precision of a complex `dtype`. A real one stays a single symbol."""
    part = part_type(dtype)
    if isinstance(value, Complex):
        return value.map(lambda x: graph.lift(x).astype(part))
    if not holds_symbols(value) and not isinstance(value, Size):
        if (array := np.asarray(value)).dtype.kind == "c":
            return Complex(*(graph.constant(x.astype(part)) for x in (array.real, array.imag)))
        if is_number(value):
            return graph.constant(part.type(value))
    elif is_complex(value):
        items = [as_complex(graph, item, dtype) for item in value]
        return Complex(lift(graph, [z.real for z in items]), lift(graph, [z.imag for z in items]))
    return lift(graph, value).astype(part)
