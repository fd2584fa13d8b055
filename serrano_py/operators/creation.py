"""Tensors made from shapes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import numpy as np

from serrano_py.core import inference
from serrano_py.core.assumptions import is_equal, is_less, maximum, show
from serrano_py.core.dtypes import FLOAT32, INT64, Array, as_dtype, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import Traced, integer, is_pending, length_of, number
from serrano_py.core.sizes import Dim, Dims, Size, ceil_divide
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import BroadcastOperator, checked_shape, required
from serrano_py.scalar.expression import position

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


class Measure(Operator):
    """An operator whose result depends on its input's shape alone."""

    _takes_strings = True

    def measure(self, dims: Dims) -> Any:
        raise NotImplementedError

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(np.array(self.measure(x.dims), object).shape, INT64)]

    def _infer_values(
        self, specs: Sequence[TensorSpec], values: Sequence[Array | None]
    ) -> list[Array]:
        return [np.array(self.measure(specs[0].dims), object)]

    def forward(self, x: Array) -> list[Array]:
        return [np.array(self.measure(x.shape), INT64)]


class ShapeOperator(Measure):
    """The lengths of the axes `start:end` of x, as int64."""

    def __init__(self, start: int = 0, end: int | None = None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.start = integer(start, "start")
        self.end = None if end is None else integer(end, "end")

    def measure(self, dims: Dims) -> Dims:
        return dims[self.start : self.end]


class SizeOperator(Measure):
    """The number of elements of x, as int64."""

    def measure(self, dims: Dims) -> Dim:
        return math.prod(dims)


class RankOperator(Measure):
    """The number of axes of x, as int64."""

    def measure(self, dims: Dims) -> int:
        return len(dims)


class SizesOperator(Operator):
    """Symbolic sizes as a tensor, for the kernels that need them as data."""

    def __init__(
        self, values: Dims, shape: tuple[int, ...], dtype: Any, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.values, self.shape, self.dtype = values, shape, as_dtype(dtype)

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec(self.shape, self.dtype)]

    def _infer_values(
        self, specs: Sequence[TensorSpec], values: Sequence[Array | None]
    ) -> list[Array]:
        return [np.array(self.values, object).reshape(self.shape)]

    def forward(self) -> list[Array]:
        return [np.array(self.values, INT64).reshape(self.shape)]


class FillOperator(Composite):
    """A tensor of the given shape that is `value` throughout.

    Without a `dtype`, a Python float gives float32 and a Python int gives int64.
    """

    _symbolic_settings = ("shape",)

    def __init__(
        self, shape: Any, value: Any = 0.0, dtype: Any = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.shape, self.value = required(shape, "shape"), _typed_scalar(value, dtype)
        self.dtype = self.value.dtype

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec(checked_shape(self.shape), self.dtype)]

    def _infer_open(self) -> list[TensorSpec]:
        return [unknown(length_of(self.shape), self.dtype)]

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        return [BroadcastOperator(self.shape)(graph.constant(self.value))]


class ZerosOperator(FillOperator):
    """Zeros of the given shape."""

    def __init__(self, shape: Any, dtype: Any = "float32", **options: Unpack[Options]) -> None:
        super().__init__(shape, 0, as_dtype(dtype), **options)


class OnesOperator(FillOperator):
    """Ones of the given shape."""

    def __init__(self, shape: Any, dtype: Any = "float32", **options: Unpack[Options]) -> None:
        super().__init__(shape, 1, as_dtype(dtype), **options)


class FillLike(Composite):
    """One number throughout the shape of x, in its dtype unless another is given."""

    value: ClassVar[int]

    def __init__(self, dtype: Any = None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.dtype = None if dtype is None else as_dtype(dtype)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.dims, x.dtype if self.dtype is None else self.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        return list(x.record(FillOperator(x.lengths, self.value, self.infer(x.spec)[0].dtype), []))


class ZerosLikeOperator(FillLike):
    """Zeros in the shape of x, and in its dtype unless another is given."""

    value = 0


class OnesLikeOperator(FillLike):
    """Ones in the shape of x, and in its dtype unless another is given."""

    value = 1


class EyeOperator(Composite):
    """A matrix, by default square, with ones on the diagonal `k` columns right of the main one."""

    _symbolic_settings = ("num_rows", "num_columns")

    def __init__(
        self,
        num_rows: Any,
        num_columns: Any = None,
        k: int = 0,
        dtype: Any = "float32",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.num_rows = integer(num_rows, "num_rows")
        self.num_columns = integer(num_rows if num_columns is None else num_columns, "num_columns")
        self.k, self.dtype = integer(k, "k"), as_dtype(dtype)

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec(checked_shape((self.num_rows, self.num_columns)), self.dtype)]

    def _infer_open(self) -> list[TensorSpec]:
        lengths = (self.num_rows, self.num_columns)
        return [TensorSpec([None if is_pending(n) else n for n in lengths], self.dtype)]

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        rows, columns = (
            graph.apply(RangeOperator(length, dtype=INT64), [])[0]
            for length in (self.num_rows, self.num_columns)
        )
        return [(rows[:, None] + self.k == columns).astype(self.dtype)]


class ConstantOfShapeOperator(Composite):
    """A tensor that is `value` throughout, whose shape is the input: a vector of integers."""

    _index_inputs = (0,)

    def __init__(self, value: Any = 0.0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.value = _typed_scalar(value, None)

    def infer(self, shape: TensorSpec) -> list[TensorSpec]:
        _check_is_shape(shape)
        return [unknown(length_of(shape), self.value.dtype)]

    def forward(self, shape: Array) -> list[Array]:
        """A fed shape is data, so plans call this, and it is worth not building a graph for."""
        return inference.forward(BroadcastOperator(shape.tolist()), [np.asarray(self.value)])

    def compose(self, shape: Symbol) -> list[Symbol]:
        _check_is_shape(shape.spec)
        return [FillOperator(shape, self.value)()]


def _check_is_shape(shape: TensorSpec) -> None:
    if shape.ndim != 1 or shape.dtype.kind not in "iu":
        raise InputError(f"a shape is a vector of integers, not {shape.dtype} {show(shape.dims)}.")


class RangeOperator(Composite):
    """start, start + delta, ... up to but without `limit`. One number alone is the limit.

    Without a `dtype`, integers give int64 and floats give float32.
    """

    _symbolic_settings = ("start", "limit", "delta")

    def __init__(
        self,
        start: Any,
        limit: Any = None,
        delta: Any = 1,
        dtype: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        bounds = (0, start, delta) if limit is None else (start, limit, delta)
        self.start, self.limit, self.delta = map(number, bounds, self._symbolic_settings)
        if dtype is None:
            numbers = [
                b.dtype.type().item() if isinstance(b, Traced) and b.is_number else b
                for b in bounds
            ]
            typed = [bound.dtype for bound in numbers if hasattr(bound, "dtype")]
            fractional = any(type(bound) is float for bound in numbers)
            floats = [each for each in typed if each.kind == "f"] or [FLOAT32] * fractional
            dtype = np.result_type(*(floats or typed or [INT64]))
        self.dtype = as_dtype(dtype)

    def _count(self) -> Dim | None:
        span, delta = self.limit - self.start, self.delta
        if delta == 0 or (not isinstance(delta, float) and is_equal(delta, 0)):
            raise InputError("delta cannot be 0.")
        if isinstance(span, float) or isinstance(delta, float):
            if isinstance(span, Size) or isinstance(delta, Size):
                raise InputError("a range to an open length needs integers: scale it afterwards.")
            if not math.isfinite(count := span / delta):
                raise InputError(f"the range from {self.start} to {self.limit} has no end.")
            return max(math.ceil(count), 0)
        if (falling := is_less(delta, 0)) is None:
            return None
        return ceil_divide(maximum(-span if falling else span, 0), -delta if falling else delta)

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec([self._count()], self.dtype)]

    def _infer_open(self) -> list[TensorSpec]:
        return [unknown(1, self.dtype)]

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        (steps,) = graph.apply(FormulaOperator([position()], self.infer()[0].dims), [])
        if (self.start, self.delta) == (0, 1):
            return [steps.astype(self.dtype)]
        start, delta, steps = (
            graph.lift(value).astype(widened(self.dtype))
            for value in (self.start, self.delta, steps)
        )
        return [(start + steps * delta).astype(self.dtype)]


def _typed_scalar(value: Any, dtype: Any) -> Any:
    if is_pending(value) or np.size(value) != 1:
        raise InputError(f"value must be one number, not {value!r}.")
    if dtype is None:
        dtype = FLOAT32 if type(value) is float else np.asarray(value).dtype
    try:
        return np.array(value, as_dtype(dtype)).reshape(())[()]
    except (OverflowError, ValueError):
        raise InputError(f"{value!r} does not fit in {dtype}.") from None


def zeros_like(x: Symbol) -> Symbol:
    return x.record(FillOperator(ShapeOperator()(x), 0, x.dtype), [])[0]


def is_zeros(x: Symbol) -> bool:
    op = x.operation and x.operation.operator
    return isinstance(op, FillOperator) and bool(op.value == 0)


def ones_like(x: Symbol) -> Symbol:
    return x.record(FillOperator(ShapeOperator()(x), 1, x.dtype), [])[0]
