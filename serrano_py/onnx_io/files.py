"""A model's structure and its tensors, from a path, from bytes or from a `ModelProto`."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import SUPPORTED, Array, DType, frozen
from serrano_py.core.errors import ModelError
from serrano_py.core.specs import MAX_RANK, TensorSpec
from serrano_py.onnx_io.wire import Span, without_weights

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
_CHUNK = 1 << 24  # bytes read between two looks for a cancellation


class ModelFile:
    """`proto` is the structure. `array` reads any tensor in it, wherever its data is."""

    def __init__(self, proto: onnx.ModelProto, file: BinaryIO | None, path: Path | None) -> None:
        self.proto, self._file, self._path = proto, file, path
        self._spans: list[Span | None] = []
        self._reading = threading.Lock()

    def initializer(self, index: int) -> Array:
        """Any thread may ask."""
        return self.array(self.proto.graph.initializer[index], self._span(index))

    def postponed(self, index: int) -> Array | Callable[[], Array]:
        """What reads an initializer later. One whose length is in doubt is read now."""
        tensor, span = self.proto.graph.initializer[index], self._span(index)
        lengths = [entry.value for entry in tensor.external_data if entry.key == "length"]
        lengths += [] if span is None else [str(span.length)]
        read = functools.partial(self.initializer, index)
        return read if lengths == [str(_stored_bytes(tensor, spec_in(tensor).dtype))] else read()

    def _span(self, index: int) -> Span | None:
        return self._spans[index] if self._spans else None

    def array(self, tensor: onnx.TensorProto, span: Span | None = None) -> Array:
        dtype = spec_in(tensor).dtype
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            if span is not None and self._file is not None:
                with self._reading:
                    return _read_array(self._file, span, tensor, dtype)
            return frozen(onnx.numpy_helper.to_array(tensor))
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from None

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            with self._data_path(location).open("rb") as file:
                size, offset = file.seek(0, io.SEEK_END), int(entries.get("offset", 0))
                length = int(entries.get("length", _stored_bytes(tensor, dtype)))
                if min(offset, length) < 0 or offset + length > size:
                    raise ModelError(
                        f"its data file {location!r} is truncated: it has {size:,} bytes,"
                        f" and {tensor.name!r} ends at {offset + length:,}."
                    )
                return _read_array(file, Span(offset, length), tensor, dtype)
        except OSError as error:
            raise ModelError(f"cannot read its data file {location!r}: {error.strerror}.") from None

    def _data_path(self, location: str) -> Path:
        """A model names its own data files, so it must not be able to name any other file."""
        if self._path is None:
            raise ModelError(f"its weights are in the file {location!r}: load it by its path.")
        written = PureWindowsPath(os.path.normpath(location))  # either kind of slash divides
        if written.anchor or ".." in written.parts:
            raise ModelError(f"its data file {location!r} is outside the model's folder.")
        # In the hub's cache both the model and its data are links into one folder of blobs.
        folders = [self._path.parent.resolve(), self._path.resolve().parent]
        candidates = [Path(os.path.realpath(folder / location)) for folder in folders]
        found = next((path for path in candidates if path.is_file()), None)
        if found is None:
            raise ModelError(f"its data file {location!r} is missing from {self._path.parent}.")
        if not any(map(found.is_relative_to, folders)):
            raise ModelError(f"its data file {location!r} is a link to outside the model's folder.")
        return found


@contextlib.contextmanager
def opened(source: Source) -> Iterator[ModelFile]:
    """Any `ModelError` in the block gets the file's name."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        if isinstance(source, onnx.ModelProto):
            yield ModelFile(source, None, None)
        else:
            with _open(source, path) as file:
                yield _parse(file, path)
    except ModelError as error:
        error.args = (f"Cannot load {'the model' if path is None else path}: {error}",)
        raise


def _open(source: Any, path: Path | None) -> BinaryIO:
    if path is None:
        if not isinstance(source, bytes | bytearray | memoryview):
            raise ModelError(
                f"expected a path, bytes or a ModelProto, not a {type(source).__name__}."
            )
        return io.BytesIO(source)
    try:
        if not path.is_file():
            raise ModelError("it is not a file." if path.exists() else "there is no such file.")
        return path.open("rb")
    except OSError as error:
        raise ModelError(f"{error.strerror}.") from None


def _parse(file: BinaryIO, path: Path | None) -> ModelFile:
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
        model = ModelFile(onnx.ModelProto.FromString(structure), file, path)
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
    known = code in onnx.helper.get_all_tensor_dtypes()
    if not known or (dtype := onnx.helper.tensor_dtype_to_np_dtype(code)) not in SUPPORTED:
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise ModelError(f"{what} has the element type {name}, which is not supported.")
    return dtype


def _bits(dtype: DType) -> int:
    """Types narrower than a byte are packed in a file."""
    width = dtype.name.removeprefix("u").removeprefix("int").removeprefix("float").partition("_")[0]
    return int(width) if width in ("1", "2", "4", "6") else 8 * dtype.itemsize


def _stored_bytes(tensor: onnx.TensorProto, dtype: DType) -> int:
    return -(-math.prod(tensor.dims) * _bits(dtype) // 8)


def _read_array(file: Any, span: Span, tensor: onnx.TensorProto, dtype: DType) -> Array:
    if span.length != _stored_bytes(tensor, dtype):
        raise ModelError(
            f"the tensor {tensor.name!r} is {dtype} {tuple(tensor.dims)}, which takes"
            f" {_stored_bytes(tensor, dtype):,} bytes, but it has {span.length:,}."
        )
    file.seek(span.offset)
    if _bits(dtype) < 8 or sys.byteorder != "little":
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
