"""Putting a model on disk, with a file of their own for weights that protobuf cannot hold."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from pathlib import Path

import onnx
from onnx.numpy_helper import from_array

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.files import create_like, replacing
from serrano_py.core.host import flush_to_disk
from serrano_py.graph.graph import Graph
from serrano_py.onnx_io.exporting import export
from serrano_py.onnx_io.files import opened

#: Protobuf holds at most 2 GiB. Weights beyond this many bytes go to a file of their own.
INLINE_BYTES = 2**31 - 2**26
_SMALLEST_EXTERNAL, _ALIGNMENT = 1024, 4096
_DATA_FILE = re.compile(r"[^/\\]+\.[0-9a-f]{8}\.data")


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    try:
        model, arrays = export(graph)
    except (InputError, ModelError) as error:
        raise ModelError(f"Cannot save {path}: {error}") from None
    target = Path(os.path.realpath(path))
    # Under a new name, so that the old model keeps its own data until it is replaced.
    data = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
    is_large = sum(array.nbytes for array in arrays.values()) + model.ByteSize() > INLINE_BYTES
    if is_large and os.path.exists(path) and not target.is_file():
        raise ModelError(f"Cannot save {path}: a model this large needs a folder for its data.")
    replaced = _data_files_of(target)
    try:
        with replacing(path) as file:
            if is_large:
                _write_data(model, arrays, data, like=target)
            else:
                model.graph.initializer.extend(from_array(x, name) for name, x in arrays.items())
            file.write(model.SerializeToString())
    except BaseException:
        # An interruption may follow the replacement.
        if is_large and data.exists() and data not in _data_files_of(target):
            data.unlink()
        raise
    if replaced:
        _remove_unless_named(replaced, target.parent)


def _write_data(model: onnx.ModelProto, arrays: dict[str, Array], path: Path, like: Path) -> None:
    with create_like(path, like) as file:
        for name, array in arrays.items():
            tensor = from_array(array[:0] if array.nbytes >= _SMALLEST_EXTERNAL else array, name)
            if array.nbytes >= _SMALLEST_EXTERNAL:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset, flat = file.tell(), array.reshape(-1)
                for start in range(0, flat.size, 1 << 24):
                    file.write(from_array(flat[start : start + (1 << 24)]).raw_data)
                tensor.dims[:] = array.shape
                onnx.external_data_helper.set_external_data(
                    tensor, path.name, offset, file.tell() - offset
                )
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
        flush_to_disk(file)


def _data_files_of(path: Path) -> set[Path]:
    """Those that a save of ours wrote, and that the model at `path` names. It may be no model."""
    with contextlib.suppress(ModelError, OSError), opened(path) as file:
        entries = (e for tensor in file.proto.graph.initializer for e in tensor.external_data)
        names = {os.path.normpath(str(e.value)) for e in entries if e.key == "location"}
        return {path.with_name(name) for name in names if _DATA_FILE.fullmatch(name)}
    return set()


def _remove_unless_named(unused: set[Path], folder: Path) -> None:
    """A copy of a model, under any name, reads the same data file as the original did."""
    with contextlib.suppress(OSError):  # the save has succeeded, and in doubt the data stays
        for other in filter(Path.is_file, folder.iterdir()):
            if not os.access(other, os.R_OK):
                return
            unused = unused - _data_files_of(other)
        for data in unused:
            data.unlink(missing_ok=True)
