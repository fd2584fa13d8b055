"""Calling an operator's `infer` and `forward`, with the checks that every caller needs."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import fits, show
from serrano_py.core.device_arrays import Data, DeviceArray, on_host
from serrano_py.core.dtypes import Array, is_float, is_string, read_only
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_array

if TYPE_CHECKING:
    from serrano_py.core.operator import Operator
    from serrano_py.core.protocols import ComputableOperator

#: The bytes that results may take, for the parts of a composite as for the whole.
_room: ContextVar[int | None] = ContextVar("room", default=None)


def title(op: ComputableOperator) -> str:
    """How a message names `op`."""
    kind, label = getattr(op, "_operator_kind", type(op).__name__), op.operator_label
    return kind if label == kind else f"{kind} {label!r}"


class blaming:
    """Put the culprit's name before any `InputError`, in place of that of a part of it.

    It is entered several times for each node, and a class costs a third of what a generator does.
    """

    __slots__ = ("_culprit", "_node")

    def __init__(self, culprit: Operator | str, node: str = "") -> None:
        """The name of its `node` goes in a note. In a traced function that has the user's line."""
        self._culprit, self._node = culprit, node

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InputError):
            name = self._culprit if isinstance(self._culprit, str) else title(self._culprit)
            error.args = (f"{name}: {vars(error).setdefault('problem', str(error))}",)
            if self._node and self._node not in name:
                error.add_note(f"The node is {self._node!r}.")


def spec_of(array: Data) -> TensorSpec:
    if isinstance(array, DeviceArray) or array.dtype != object:
        return TensorSpec(array.shape, array.dtype)
    spec: TensorSpec = array.item().spec
    return spec


def infer(
    op: Operator, specs: Sequence[TensorSpec], values: Sequence[Data | None]
) -> list[TensorSpec]:
    """The outputs of `op` on inputs with these `specs`, some of whose `values` may be known."""
    with blaming(op):
        method, count = op.infer, len(specs) - len(settings.fed_names(op))
        if count < len(specs):
            pairs = zip(specs[count:], values[count:], strict=True)
            fed = [s if v is None else on_host(v) for s, v in pairs]
            op = settings.fill(op, fed)
            method = op._infer_open if any(isinstance(v, TensorSpec) for v in fed) else op.infer
        check_count(method, count)
        check_input_type(op, specs[:count])
        if not (op._takes_strings or op._moves_elements) and settings.is_builtin(op):
            refuse_strings(specs)
        outputs = _call_infer(method, specs[:count])
        if not isinstance(outputs, list | tuple) or not all(
            isinstance(output, TensorSpec) for output in outputs
        ):
            raise InputError(f"infer must return a list of TensorSpec, not {outputs!r}.")
    if op.output_type is None:
        return list(outputs)
    return [TensorSpec(output.dims, op.output_type) for output in outputs]


def check_input_type(op: Operator, specs: Sequence[TensorSpec]) -> None:
    for index, spec in enumerate(specs if op.input_type is not None else ()):
        if spec.dtype != op.input_type:
            raise InputError(f"input {index} is {spec.dtype}, not {op.input_type}.")


def refuse_strings(specs: Sequence[TensorSpec]) -> None:
    for spec in specs:
        if is_string(spec.dtype):
            raise InputError("takes numbers, not strings.")


def _call_infer(method: Callable[..., Any], specs: Sequence[TensorSpec]) -> Any:
    try:
        return method(*specs)
    except TypeError as error:
        if not all(isinstance(dim, int) for spec in specs for dim in spec.dims):
            error.add_note(
                f"infer got the shapes {[spec.shape for spec in specs]}. An axis may be a name or"
                " None, and a length that follows from such an axis is None."
            )
        raise


def forward_within(room: int, op: Operator, arrays: Sequence[Array]) -> list[Array]:
    """Like `forward`, but results of more than `room` bytes are refused before they are made."""
    token = _room.set(room)
    try:
        return forward(op, arrays)
    finally:
        _room.reset(token)


def is_async(method: Callable[..., Any]) -> bool:
    """Whether it is an `async def`, perhaps behind decorators."""
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(
        inspect.unwrap(method)
    )


def forward(op: Operator, arrays: Sequence[Array]) -> list[Array]:
    """The NumPy form of `op`, held to what its `infer` promises."""
    specs = infer(op, [spec_of(array) for array in arrays], arrays)
    if (room := _room.get()) is not None and (needed := sum(map(_known_bytes, specs))) > room:
        raise InputError(
            f"{title(op)}: its results need {needed >> 20:,} MiB of memory,"
            f" and there is room for {room >> 20:,} MiB."
        )
    if fed := len(settings.fed_names(op)):
        op, arrays = settings.fill(op, arrays[-fed:]), arrays[:-fed]
    if settings.is_builtin(op):
        with blaming(op), np.errstate(all="ignore"):
            results = [np.asarray(result) for result in op.forward(*arrays)]
            return [r.astype(s.dtype, copy=False) for r, s in zip(results, specs, strict=True)]
    return as_promised(op, op.forward(*map(read_only, arrays)), specs)


def as_promised(op: Operator, results: Any, specs: Sequence[TensorSpec]) -> list[Array]:
    with blaming(op):
        return conform(results, specs, "forward", cast=op.output_type is not None)


def _known_bytes(spec: TensorSpec) -> int:
    lengths = (dim if isinstance(dim, int) else 0 for dim in spec.dims)
    return math.prod(lengths) * spec.dtype.itemsize


def conform(results: Any, specs: Sequence[TensorSpec], source: str, cast: bool) -> list[Array]:
    """What a user's method returned, as arrays of the promised shapes and types."""
    if inspect.iscoroutine(results):
        results.close()
        raise InputError(
            f"{source} is a plain def that returned a coroutine: make it an async def."
        )
    if not isinstance(results, list | tuple) or len(results) != len(specs):
        came = len(results) if isinstance(results, list | tuple) else type(results).__name__
        raise InputError(f"{source} must return a list of {len(specs)} arrays, not {came}.")
    arrays = [as_array(result) for result in results]
    for index, (array, spec) in enumerate(zip(arrays, specs, strict=True)):
        if not has_shape(array, spec):
            raise InputError(
                f"{source} gave the shape {array.shape} for result {index}, not {show(spec.dims)}."
            )
        rounding = is_float(array.dtype) and is_float(spec.dtype)
        if not (cast or rounding or np.can_cast(array.dtype, spec.dtype)):
            raise InputError(f"{source} gave {array.dtype} for result {index}, not {spec.dtype}.")
    return [a.astype(spec.dtype, copy=False) for a, spec in zip(arrays, specs, strict=True)]


def has_shape(array: Data | TensorSpec, spec: TensorSpec) -> bool:
    """Whether `array` has the rank of `spec`, and each length that `spec` fixes."""
    shape, dims = array.shape, spec.dims
    if len(shape) != len(dims):
        return False
    for dim, length in zip(dims, shape):  # noqa: B905, SIM110  (every feed of every run comes here)
        if type(dim) is int and dim != length:
            return False
    return True


def check_count(method: Callable[..., Any], count: int) -> None:
    """Refuse a number of inputs that the signature of `method` does not take."""
    least, most = _arity(getattr(method, "__func__", method), inspect.ismethod(method))
    if count < least or (most is not None and count > most):
        span = f"at least {least}" if most is None else f"{least} to {most}"
        wanted = str(least) if least == most else span
        raise InputError(f"takes {wanted} input{'s' * ((most or least) != 1)}, not {count}.")


def fewest_inputs(method: Callable[..., Any]) -> int:
    return _arity(getattr(method, "__func__", method), inspect.ismethod(method))[0]


@functools.lru_cache(maxsize=1024)
def _arity(function: Callable[..., Any], is_method: bool) -> tuple[int, int | None]:
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    least = sum(p.default is p.empty for p in positional)
    return least, None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)


def check_outputs(op: Operator, supplied: Sequence[Data], specs: Sequence[TensorSpec]) -> None:
    """Refuse output arrays that cannot hold results of these `specs`."""
    with blaming(op):
        if len(supplied) != len(specs):
            raise InputError(f"has {len(specs)} outputs, but {len(supplied)} were supplied.")
        for index, (array, spec) in enumerate(zip(supplied, specs, strict=True)):
            if not has_shape(array, spec) or array.dtype.newbyteorder("=") != spec.dtype:
                raise InputError(
                    f"output {index} must be {spec.dtype} {show(spec.dims)},"
                    f" but {array.dtype} {array.shape} was supplied."
                )
            if not isinstance(array, DeviceArray) and not array.flags.writeable:
                raise InputError(f"the array supplied for output {index} is read-only.")


def check_shape(x: TensorSpec, name: str, *wanted: Dim | None) -> None:
    """Refuse an input of another shape. None stands for any length."""
    if x.ndim != len(wanted) or not all(
        length is None or fits(dim, length) for dim, length in zip(x.dims, wanted, strict=True)
    ):
        lengths = ", ".join("any" if length is None else show(length) for length in wanted)
        raise InputError(f"{name} must have the shape ({lengths}), not {show(x.dims)}.")
