"""NumPy's calls that write to an operand, as a call that does not and then an assignment."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api import table
from serrano_py.numpy_api.complexes.pairs import is_weak
from serrano_py.operators.scattering import ScatterElementsOperator
from serrano_py.tracing import calls, handles
from serrano_py.tracing.storage import OUTSIDE

_SCATTERS = {np.add: "add", np.multiply: "mul", np.maximum: "max", np.minimum: "min"}


def call(function: calls.Callee, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """What `function` gives if this call of it writes, and else `NotImplemented`."""
    name = function.__name__
    if name in _FUNCTIONS or (name in _METHODS and calls.is_member(function)):
        target, *others = arguments
        return (_FUNCTIONS | _METHODS)[name](_writable(target), *others, **options)
    if name == "at":
        return _at(function.__self__, *arguments)  # type: ignore[attr-defined]
    if name == "nan_to_num" and not options.get("copy", True):
        return store(arguments[0], calls.call(function, arguments, {**options, "copy": True}))
    start, count = _position_of_out(function), getattr(function, "nout", 1)
    if start is not None and start < len(arguments) <= start + count:
        options = {**options, "out": (*arguments[start:], *[None] * count)[:count]}
        arguments = arguments[:start]
    return NotImplemented if options.get("out") is None else _into(function, arguments, {**options})


@functools.lru_cache(maxsize=1024)
def _position_of_out(function: calls.Callee) -> int | None:
    if isinstance(function, np.ufunc):
        return int(function.nin)
    ours = table.TABLE.get(function)
    parameters = {} if ours is None else inspect.signature(ours).parameters
    is_positional = "out" in parameters and parameters["out"].kind.name == "POSITIONAL_OR_KEYWORD"
    return [*parameters].index("out") if is_positional else None


def _into(function: calls.Callee, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    out, casting = options.pop("out"), options.pop("casting", "same_kind")
    # A reduction's `where` is another thing: it chooses among the operand's elements.
    chosen = options.pop("where", True) if isinstance(function, np.ufunc) else True
    results = calls.call(function, arguments, options)
    results = results if isinstance(results, tuple) else (results,)
    stored = tuple(
        new if target is None else store(target, new, casting, chosen)
        for target, new in zip(out if isinstance(out, tuple) else (out,), results, strict=True)
    )
    return stored[0] if len(stored) == 1 else stored


def store(target: Any, new: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """Put a ufunc's result in `target`, by NumPy's rules, and return that."""
    if new is NotImplemented:
        return new
    if not np.can_cast(new.dtype, _writable(target).dtype, casting):
        raise InputError(
            f"Cannot store {new.dtype} in an array of {target.dtype} by the rule {casting!r}."
        )
    if new.ndim > target.ndim:
        raise InputError(f"Cannot store the shape {new.shape} in an array of {target.shape}.")
    if where is not True:
        new = _numpy(np.where, where, new.astype(target.dtype), target)
    target[...] = new
    return target


def _writable(target: Any) -> Any:
    if type(target) is not handles.TracedArray:
        raise InputError(OUTSIDE)
    return target


def _numpy(function: calls.Callee, *arguments: Any, **options: Any) -> Any:
    """A call that gives a handle even if no operand is one."""
    return calls.call(function, arguments, options)


def _offsets(x: Any) -> Any:
    return _numpy(np.arange, x.size).reshape(x.shape)


def _at(ufunc: np.ufunc, target: Any, index: Any, operand: Any = None) -> None:
    """`ufunc.at`, which counts an index as often as it is given."""
    if ufunc is np.subtract:
        return _at(np.add, target, index, _numpy(np.negative, operand))
    if ufunc not in _SCATTERS:
        raise table.unsupported(f"np.{ufunc.__name__}.at")
    offsets = _numpy(np.asarray, _offsets(_writable(target))[index])
    updates = _numpy(np.broadcast_to, _beside(target, operand), offsets.shape)
    dtype = np.result_type(target.dtype, updates.dtype)
    scatter = ScatterElementsOperator(0, _SCATTERS[ufunc])
    flat = scatter(target.ravel().astype(dtype), offsets.ravel(), updates.ravel().astype(dtype))
    target[...] = flat.reshape(target.shape)
    return None


def _beside(target: Any, operand: Any) -> Any:
    """`operand` as an array. A Python number gets the dtype that it has in a sum with `target`."""
    dtype = np.result_type(target.dtype, operand.__class__()) if is_weak(operand) else None
    return _numpy(np.asarray, operand, dtype)


def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    flat, offsets = a.flatten(), _numpy(np.ravel, _offsets(a).take(ind, mode=mode))
    flat[offsets] = _repeated(v, offsets.size)
    a[...] = flat.reshape(a.shape)


def _repeated(values: Any, count: Any) -> Any:
    """The first `count` of `values`, which start again when they run out."""
    flat = _numpy(np.ravel, values)
    return flat[_numpy(np.arange, count) % flat.size]


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if wrap or a.ndim < 2:
        raise InputError("np.fill_diagonal takes at least two axes here, and does not wrap.")
    count = functools.reduce(np.minimum, a.shape)
    a[(_numpy(np.arange, count),) * a.ndim] = _repeated(val, count)


def _putmask(a: Any, mask: Any, values: Any) -> None:
    chosen = _numpy(np.reshape, mask, a.shape).astype(bool)
    store(a, _repeated(values, a.size).reshape(a.shape), "unsafe", chosen)


def _place(arr: Any, mask: Any, vals: Any) -> None:
    chosen, flat = _numpy(np.reshape, mask, arr.shape).astype(bool), _numpy(np.ravel, vals)
    store(arr, flat[(chosen.cumsum() - 1) % flat.size].reshape(arr.shape), "unsafe", chosen)


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    flat = arr.flatten()
    flat[_numpy(np.take_along_axis, _offsets(arr), indices, axis)] = values
    arr[...] = flat.reshape(arr.shape)


def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    store(dst, _beside(dst, src), casting, where)


def _replacing(function: calls.Callee) -> Callable[..., None]:
    """A method that leaves in its array what the function of its name gives."""
    return lambda x, *others, **options: x.__setitem__(..., function(x, *others, **options))


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "put": _put,
    "put_along_axis": _put_along_axis,
    "putmask": _putmask,
    "place": _place,
    "fill_diagonal": _fill_diagonal,
    "copyto": _copyto,
}
_METHODS: dict[str, Callable[..., None]] = {
    "fill": lambda x, value: x.__setitem__(..., value),
    "sort": _replacing(np.sort),
    "partition": _replacing(np.partition),
}
