"""Splitting a model's protobuf wire format, so that protobuf handles only the structure.

The weights are read and written directly, as raw bytes. Having protobuf parse them would hold the
GIL for most of a second, and keep a second copy. Having it write them would take three copies.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from serrano_py.core.errors import ModelError

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 2_000_000


class Span(NamedTuple):
    offset: int
    length: int


class _Field(NamedTuple):
    #: The field's number if it holds bytes or a message, and else 0.
    number: int
    start: int
    payload: int
    end: int


def without_weights(file: BinaryIO) -> tuple[bytes, list[Span | None]]:
    """The model without its initializers' raw data, and where in `file` that of each one is."""
    return _Lifter(file).lift()


def graph_prefix(length: int) -> bytes:
    """What goes between a model's other fields and the `length` bytes of its graph."""
    return _prefix(_GRAPH, length)


def initializer_prefix(tensor: bytes, raw_length: int | None) -> bytes:
    """All of a graph's initializer but the `raw_length` bytes of its data, which come last."""
    if raw_length is None:
        return _prefix(_INITIALIZER, len(tensor)) + tensor
    fields = tensor + _prefix(_RAW_DATA, raw_length)
    return _prefix(_INITIALIZER, len(fields) + raw_length) + fields


class _Lifter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._spans: list[Span | None] = []
        self._fields_left = _MOST_FIELDS

    def lift(self) -> tuple[bytes, list[Span | None]]:
        return self._copy(0, self._size, (_GRAPH, _INITIALIZER, _RAW_DATA)), self._spans

    def _copy(self, start: int, end: int, path: tuple[int, ...]) -> bytes:
        """A message, less the field at the end of `path`."""
        parts, copied = [], start
        for field in self._fields(start, end):
            if field.number != path[0]:
                continue
            parts.append(self._read(copied, field.start))
            copied = field.end
            if len(path) == 1:
                self._spans[-1] = Span(field.payload, field.end - field.payload)
                continue
            if len(path) == 2:
                self._spans.append(None)
            inner = self._copy(field.payload, field.end, path[1:])
            parts += [_prefix(field.number, len(inner)), inner]
        return b"".join([*parts, self._read(copied, end)])

    def _fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            self._fields_left -= 1
            if self._fields_left < 0:
                raise ModelError(
                    f"it has more than {_MOST_FIELDS:,} nodes, weights and other parts."
                )
            self._file.seek(start)
            number, kind = divmod(self._varint(), 8)
            if not number or kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
                raise ModelError(f"it is not an ONNX model, or is damaged at byte {start:,}.")
            length = _FIXED_SIZES.get(kind) or self._varint()
            payload = self._file.tell()
            stop = payload + (0 if kind == _VARINT else length)
            if stop > self._size:
                raise ModelError(
                    f"it is truncated: it has {self._size:,} of at least {stop:,} bytes."
                )
            if stop > end:
                raise ModelError(f"it is damaged at byte {start:,}.")
            yield _Field(number if kind == _LENGTH_DELIMITED else 0, start, payload, stop)
            start = stop

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._file.read(1)
            if not byte:
                raise ModelError(f"it is truncated: it ends in mid-field at {self._size:,} bytes.")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ModelError(f"it is not an ONNX model, or is damaged at byte {self._file.tell():,}.")

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _prefix(number: int, length: int) -> bytes:
    return _encoded(number << 3 | _LENGTH_DELIMITED) + _encoded(length)


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
