"""Putting a model on disk, with a file of their own for weights that protobuf cannot hold.

The weights are unpacked and written one at a time, so a save holds no more than the largest.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import onnx
from onnx.numpy_helper import from_array

from serrano_py import onnx_io
from serrano_py.core.dtypes import Array, is_string
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.files import StrPath, naming, replacing
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.data_files import renewing_data
from serrano_py.onnx_io.files import stored_bytes
from serrano_py.onnx_io.wire import graph_prefix, initializer_prefix
from serrano_py.onnx_io.writer import tensor_proto, type_code

#: Protobuf holds at most 2 GiB. Weights beyond this many bytes go to a file of their own.
INLINE_BYTES = 2**31 - 2**26
_SMALLEST_EXTERNAL, _ALIGNMENT = 1024, 4096
#: The elements that are written at once: a multiple of 8, so that narrow ones fill whole bytes.
_CHUNK = 1 << 18


class _Initializer:
    def __init__(self, name: str, symbol: Symbol) -> None:
        assert symbol.stored is not None
        self._stored = symbol.stored
        # A symbol that can be fed may have open axes, which its array has not.
        shape = cast(Sequence[int], symbol.shape if callable(self._stored) else self._stored.shape)
        self.nbytes = stored_bytes(shape, symbol.dtype)
        #: All but its data.
        self.tensor = onnx.TensorProto(name=name, dims=shape, data_type=type_code(symbol.dtype))

    @property
    def inline_bytes(self) -> int | None:
        """None once its data is in another file."""
        return None if self.tensor.external_data else self.nbytes

    def write_data(self, file: IO[bytes]) -> None:
        array = self._stored() if callable(self._stored) else self._stored
        for chunk in _chunks(array):
            file.write(from_array(chunk).raw_data)

    def write_apart(self, file: IO[bytes], location: str) -> None:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        self.tensor.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": location, "offset": file.tell(), "length": self.nbytes}
        for key, value in entries.items():
            self.tensor.external_data.add(key=key, value=str(value))
        self.write_data(file)


def _chunks(array: Array) -> Iterator[Array]:
    """The elements in C's order. An array that was just unpacked may have any strides."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + _CHUNK] for start in range(0, array.size, _CHUNK))


def save(graph: Graph, path: StrPath) -> None:
    try:
        model, symbols = onnx_io.exporting.export(graph)
    except (InputError, ModelError) as error:
        raise ModelError(f"Cannot save {path}: {error}") from None
    initializers = []
    for name, symbol in symbols.items():
        if is_string(symbol.dtype) and symbol.array is not None:  # strings have no raw data
            model.graph.initializer.append(tensor_proto(symbol.array, name))
        else:
            initializers.append(_Initializer(name, symbol))
    target = Path(os.path.realpath(path))
    is_large = sum(each.nbytes for each in initializers) + model.ByteSize() > INLINE_BYTES
    if is_large and os.path.exists(path) and not target.is_file():
        raise ModelError(f"Cannot save {path}: a model this large needs a folder for its data.")
    with naming(path), renewing_data(target, is_large) as data, replacing(path) as file:
        if is_large:
            _write_data_file(data, initializers, like=target if target.exists() else None)
        _write_model(file, model, initializers)


def _write_data_file(path: Path, initializers: Sequence[_Initializer], like: Path | None) -> None:
    with replacing(path, like) as file:
        for each in initializers:
            if each.nbytes >= _SMALLEST_EXTERNAL:
                each.write_apart(file, path.name)


def _write_model(
    file: IO[bytes], model: onnx.ModelProto, initializers: Sequence[_Initializer]
) -> None:
    """The graph is the last field of the model, and the initializers are the last of the graph."""
    nodes = model.graph.SerializeToString()
    model.ClearField("graph")
    prefixes = [
        initializer_prefix(each.tensor.SerializeToString(), each.inline_bytes)
        for each in initializers
    ]
    weights = sum(map(len, prefixes)) + sum(each.inline_bytes or 0 for each in initializers)
    file.write(model.SerializeToString() + graph_prefix(len(nodes) + weights))
    file.write(nodes)
    for prefix, each in zip(prefixes, initializers, strict=True):
        file.write(prefix)
        if each.inline_bytes:
            each.write_data(file)
