"""Checking what a model is fed, and converting it where nothing is lost."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np

from serrano_py.backends.devices import DeviceIndex, readable_on
from serrano_py.core import inference
from serrano_py.core.containers import ContainerSpec, Maps, MapSpec, boxed
from serrano_py.core.device_arrays import Data, DeviceArray
from serrano_py.core.dtypes import STRING, Array, DType, dense, is_float, is_string
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim
from serrano_py.core.tensor import as_array, as_data, claim
from serrano_py.executor.growing import GrowingArray
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.small_types import limits_of
from serrano_py.plan.strides import is_read_in_place


def as_dictionary(feeds: Any, inputs: Collection[str], needed: Collection[str]) -> dict[str, Any]:
    """`feeds` as a plain dictionary. A lazy mapping is asked once, for the `needed` values only."""
    if not isinstance(feeds, Mapping):
        example = next(iter(inputs), "x")
        raise InputError(f"Feeds are a dictionary by name, such as {{{example!r}: array}}.")
    return {name: feeds[name] if name in needed else None for name in feeds}


def checked_feeds(
    feeds: Mapping[str, Any],
    inputs: Mapping[str, Symbol],
    needed: Collection[str],
    device: DeviceIndex,
    takes_strides: bool,
) -> dict[Symbol, Data]:
    """The `needed` inputs, of their own dtypes, as a run on `device` reads them."""
    check_names(feeds, inputs, needed)
    values: dict[Symbol, Any] = {}
    for name in needed:
        x, value = inputs[name], feeds[name]
        is_ready = type(value) is GrowingArray
        values[x] = value if is_ready else fitted_on(device, value, x, "Input", takes_strides)
    return values


def check_names(fed: Collection[str], inputs: Collection[str], needed: Collection[str]) -> None:
    for name in fed:
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}. Its inputs are {list(inputs)}.")
    for name in needed:
        if name not in fed:
            missing = ", ".join(repr(each) for each in needed if each not in fed)
            raise InputError(f"Nothing was fed for the input {missing}.")


def claim_named(values: Mapping[str, Any], role: str) -> list[int]:
    """Take over any of `values` that are on a GPU, and return those GPUs. Errors name the value."""
    gpus = []
    for name in values:
        if type(value := values[name]) not in (np.ndarray, GrowingArray):
            with inference.blaming(f"{role} {name!r}"):
                gpus += claim([value])
    return gpus


def fitted(value: Any, symbol: Symbol, role: str) -> Array:
    """`value` as a dense NumPy array that `symbol` can stand for."""
    return cast(Array, fitted_on(None, value, symbol, role))


def fitted_on(
    device: DeviceIndex, value: Any, symbol: Symbol, role: str, takes_strides: bool = False
) -> Data:
    try:
        if isinstance(symbol.spec, ContainerSpec):
            return _container(value, symbol.spec)
        if type(value) is np.ndarray and value.dtype is symbol.spec.dtype:
            array: Data = value if takes_strides and is_read_in_place(value) else dense(value)
        elif is_string(symbol.dtype):
            array = as_strings(value)
        else:
            array = converted_on(device, as_data(value), symbol.dtype)
        if not inference.has_shape(array, symbol.spec):
            raise InputError(f"the shape must be {symbol.shape}, not {array.shape}.")
    except InputError:
        with inference.blaming(f"{role} {symbol.name!r}"):
            raise
    return array


def _container(value: Any, spec: ContainerSpec) -> Array:
    if value is None and spec.is_optional:
        return boxed(None, spec)
    if isinstance(spec, MapSpec):
        return boxed(_map(value, spec), spec)
    if not spec.is_sequence:
        return boxed(_tensor(value, spec.element), spec)
    if not isinstance(value, list | tuple):
        raise InputError(f"a sequence is fed as a list of arrays, not as a {type(value).__name__}.")
    return boxed(tuple(_tensor(item, spec.element) for item in value), spec)


def _map(value: Any, spec: MapSpec) -> Maps:
    if isinstance(value, list | tuple | np.ndarray) and np.shape(value) == (1,):
        (value,) = value  # ONNX Runtime takes that too
    if not isinstance(value, Mapping):
        raise InputError(f"a map is fed as one dictionary, not as a {type(value).__name__}.")
    keys, values = _tensor([*value], spec.key), _tensor([[*value.values()]], spec.element)
    if keys.ndim != 1 or values.ndim != 2:
        raise InputError("each key and each value of a map is one number or one string.")
    return Maps(tuple(keys.tolist()), values)


def _tensor(value: Any, dtype: DType) -> Array:
    return as_strings(value) if is_string(dtype) else converted(as_array(value), dtype)


def as_strings(value: Any) -> Array:
    """Nested lists of strings, or an array of any of NumPy's types for them. Bytes are UTF-8.

    As in ONNX Runtime, anything else in an array of objects stands for its `str`, so that the
    missing value of a pandas column is "nan".
    """
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind not in "OUST" and array.size:
            raise InputError(f"it must hold strings, not {array.dtype}.")
    else:
        array = np.array(value, object)
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise InputError(f"it must hold strings, not a {type(item).__name__}.")
    try:
        text = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else dense(array)
        return np.asarray(text, STRING, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"it holds something that is not Unicode text: {error}") from None


def converted_on(device: DeviceIndex, data: Data, dtype: DType) -> Data:
    """`data` as `dtype`.

    On a GPU it is converted by way of the host, where values can be checked.
    """
    if not isinstance(data, DeviceArray):
        return converted(data, dtype)
    if data.dtype == dtype:
        return readable_on(device, data)
    array = converted(data.numpy(), dtype)
    return array if device is None else data.beside(array)


def converted(array: Array, dtype: DType) -> Array:
    """Floats convert to any float with the range for them, and integers and bools only exactly."""
    array = dense(array)
    if array.dtype == dtype:
        return array
    if is_float(array.dtype) and not is_float(dtype) and array.size:
        raise InputError(f"the dtype must be {dtype}, and {array.dtype} would be truncated.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if is_float(array.dtype):
            lost = _overflowed(array, result)
        else:
            lost = array[(result != array) | (result.astype(array.dtype) != array)]
    if lost.size:
        raise InputError(f"the dtype must be {dtype}, which cannot hold {lost[0]}.")
    return result


def _overflowed(floats: Array, result: Array) -> Array:
    """The finite numbers that overflowed. Overflow to -inf is allowed, as masks mean just that."""
    if not floats.size:
        return floats
    limits = limits_of(result.dtype)
    halfway = np.float64(limits.max) + 2.0 ** (limits.maxexp - limits.nmant - 2)
    beyond = np.abs(floats) >= halfway
    if beyond.any():
        beyond &= np.isfinite(floats) & (result != -np.inf)
    lost: Array = floats[beyond]
    return lost


def axis_conflict(values: Mapping[Symbol, Data]) -> str | None:
    """How the feeds disagree about the length of a named axis, if they do."""
    seen: dict[Dim, tuple[Symbol, int]] = {}
    for symbol, array in values.items():
        for dim, length in zip(symbol.spec.dims, array.shape, strict=True):
            first, expected = seen.setdefault(dim, (symbol, length))
            if length != expected:
                return (
                    f"The axis {str(dim)!r} has the length {expected} in the input {first.name!r},"
                    f" and {length} in {symbol.name!r}."
                )
    return None
