"""A model's structure and its tensors, from a path, from bytes or from a `ModelProto`."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import STRING, SUPPORTED, Array, DType, frozen, is_string
from serrano_py.core.errors import ModelError
from serrano_py.core.overwriting import backup_of
from serrano_py.core.specs import MAX_RANK, TensorSpec
from serrano_py.core.text import printable
from serrano_py.onnx_io.snapshots import Snapshot
from serrano_py.onnx_io.wire import Span, without_weights
from serrano_py.operators.small_types import bits_in

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the model: run `git lfs pull`",
    b"<!doctype html": "an HTML page, and not the model: download the raw file",
    b"<html": "an HTML page, and not the model: download the raw file",
    b"<?xml": "an XML document, and not an ONNX model",
    b"pk\x03\x04": "a zip archive, such as a PyTorch checkpoint, and not an ONNX model",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"gguf": "a GGUF file, and not an ONNX model",
    b'{"': "JSON, and not an ONNX model",
}
_MOST_SHARED_BYTES = 256
_CHUNK = 1 << 24  # bytes read between two looks for a cancellation


class ModelFile:
    """`proto` is the structure. `array` reads any tensor in it, wherever its data is."""

    def __init__(
        self, proto: onnx.ModelProto, file: BinaryIO | None, snapshot: Snapshot | None
    ) -> None:
        self.proto, self._file, self._snapshot = proto, file, snapshot
        self._spans: list[Span | None] = []
        self._shared: dict[bytes, Array] = {}
        self._reading = threading.Lock()

    def initializer(self, index: int) -> Array:
        """Read an initializer. It is safe to call from any thread."""
        return self.array(self.proto.graph.initializer[index], self._span(index))

    def postponed(self, index: int) -> Array | Callable[[], Array]:
        """A function that reads an initializer later, or the array if its length is in doubt."""
        tensor, span = self.proto.graph.initializer[index], self._span(index)
        lengths = [entry.value for entry in tensor.external_data if entry.key == "length"]
        lengths += [] if span is None else [str(span.length)]
        read = functools.partial(self.initializer, index)
        dtype = spec_in(tensor).dtype
        is_whole = not is_string(dtype) and lengths == [str(stored_bytes(tensor.dims, dtype))]
        return read if is_whole else read()

    def _span(self, index: int) -> Span | None:
        return self._spans[index] if self._spans else None

    def array(self, tensor: onnx.TensorProto, span: Span | None = None) -> Array:
        dtype = spec_in(tensor).dtype
        try:
            if is_string(dtype):
                texts = [each.decode() for each in tensor.string_data]
                return frozen(np.array(texts, STRING).reshape(tuple(tensor.dims)))
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            if span is not None and self._file is not None:
                with self._reading:
                    return _read_array(self._file, span, tensor, dtype)
            return frozen(onnx.numpy_helper.to_array(tensor))
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from None

    def shared_array(self, tensor: onnx.TensorProto) -> Array:
        """`array`, decoded once for all small tensors alike: exporters write thousands of those."""
        if tensor.ByteSize() > _MOST_SHARED_BYTES:
            return self.array(tensor)
        if (key := tensor.SerializeToString()) not in self._shared:
            self._shared[key] = self.array(tensor)
        return self._shared[key]

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries, location = _entries(tensor), _location(tensor)
        if self._snapshot is None:
            raise ModelError(f"its weights are in the file {location!r}: load it by its path.")
        with self._snapshot.data_file(location) as file:
            size, offset = file.seek(0, io.SEEK_END), int(entries.get("offset", 0))
            length = int(entries.get("length", stored_bytes(tensor.dims, dtype)))
            if min(offset, length) < 0 or offset + length > size:
                raise ModelError(
                    f"its data file {location!r} is truncated: it has {size:,} bytes,"
                    f" and {tensor.name!r} ends at {offset + length:,}."
                )
            return _read_array(file, Span(offset, length), tensor, dtype)


@contextlib.contextmanager
def opened(source: Source) -> Iterator[ModelFile]:
    """The block reads one version of the model, or ends in a `ModelError`.

    Any `ModelError` in the block gets the file's name.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        if path is not None:
            with _opened_at(path) as model:
                yield model
        elif isinstance(source, onnx.ModelProto):
            yield ModelFile(source, None, None)
        elif isinstance(source, bytes | bytearray | memoryview):
            with io.BytesIO(source) as file:
                yield _parse(file, None)
        else:
            raise ModelError(
                f"expected a path, bytes or a ModelProto, not a {type(source).__name__}."
            )
    except ModelError as error:
        name = "the model" if path is None else printable(str(path))
        error.args = (f"Cannot load {name}: {error}",)
        raise


@contextlib.contextmanager
def _opened_at(path: Path) -> Iterator[ModelFile]:
    snapshot = Snapshot(path)
    with snapshot.file:
        try:
            model = _parse(snapshot.file, snapshot)
            snapshot.include(data_locations(model.proto))
            snapshot.verify()  # before the long work, which may take the structure to be whole
            yield model
        except ModelError:
            snapshot.verify()  # a file that is being written looks damaged, and is not
            if backup := backup_of(path):
                raise ModelError(
                    "a save over it has not ended. If that was killed, copy the model that it was"
                    f" replacing back from {str(backup)!r}, or save again."
                ) from None
            raise
        snapshot.verify()


def data_files_of(path: Path) -> set[str]:
    """The data files that the model file at `path` names, whether or not they exist."""
    with path.open("rb") as file:
        return data_locations(_parse(file, None).proto)


def data_locations(model: onnx.ModelProto) -> set[str]:
    """The data files that a model names, in its branches and functions too."""
    tensors = list(model.graph.initializer)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += (each for node in nodes for each in node.attribute)
    while attributes:
        attribute = attributes.pop()
        # Most have none of these fields, and protobuf would make an object for each absent one.
        for field, value in attribute.ListFields():
            if field.name in ("t", "tensors"):
                tensors += [value] if field.name == "t" else value
            elif field.name in ("g", "graphs"):
                for graph in [value] if field.name == "g" else value:
                    tensors += graph.initializer
                    attributes += (each for node in graph.node for each in node.attribute)
    return {_location(x) for x in tensors if x.data_location == onnx.TensorProto.EXTERNAL}


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode(_entries(tensor).get("location", ""))  # protobuf gives bad UTF-8 as bytes


def _parse(file: BinaryIO, snapshot: Snapshot | None) -> ModelFile:
    head = file.read(256)
    if not head:
        raise ModelError("it is empty.")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for start, what in _IMPOSTORS.items():
        if text.startswith(start):
            raise ModelError(f"it is {what}.")
    if head[8:10] == b'{"':
        raise ModelError("it is a safetensors file, which has weights and no graph.")
    structure, spans = without_weights(file)
    try:
        model = ModelFile(onnx.ModelProto.FromString(structure), file, snapshot)
    except DecodeError as error:
        raise ModelError(
            f"it is damaged, nested too deeply or not an ONNX model: {error}"
        ) from None
    model._spans = spans
    return model


def spec_in(tensor: onnx.TensorProto) -> TensorSpec:
    dtype = dtype_of(tensor.data_type, f"the tensor {tensor.name!r}")
    if len(tensor.dims) > MAX_RANK or min(tensor.dims, default=0) < 0:
        raise ModelError(f"the tensor {tensor.name!r} has the shape {tuple(tensor.dims)[:40]}.")
    return TensorSpec(tensor.dims, dtype)


def dtype_of(code: int, what: str) -> DType:
    if code == onnx.TensorProto.STRING:
        return STRING
    known = code in onnx.helper.get_all_tensor_dtypes()
    if not known or (dtype := onnx.helper.tensor_dtype_to_np_dtype(code)) not in SUPPORTED:
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise ModelError(f"{what} has the element type {name}, which is not supported.")
    return dtype


def stored_bytes(shape: Iterable[int], dtype: DType) -> int:
    """Types narrower than a byte are packed in a file."""
    return -(-math.prod(shape) * bits_in(dtype) // 8)


def _read_array(file: Any, span: Span, tensor: onnx.TensorProto, dtype: DType) -> Array:
    if span.length != stored_bytes(tensor.dims, dtype):
        raise ModelError(
            f"the tensor {tensor.name!r} is {dtype} {tuple(tensor.dims)}, which takes"
            f" {stored_bytes(tensor.dims, dtype):,} bytes, but it has {span.length:,}."
        )
    file.seek(span.offset)
    if bits_in(dtype) < 8 or sys.byteorder != "little":
        whole = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        whole.raw_data = file.read(span.length)
        return frozen(onnx.numpy_helper.to_array(whole))
    array = np.empty(tuple(tensor.dims), dtype)
    memory = array.reshape(-1).view(np.uint8)
    for start in range(0, span.length, _CHUNK):
        check_cancelled()
        if file.readinto(part := memory[start : start + _CHUNK]) != part.size:
            raise ModelError("it became shorter while it was being read.")
    array.flags.writeable = False
    return array
