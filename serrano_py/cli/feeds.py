"""Feeds for a model that is only to be timed: from a file, and made up where that has none."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from serrano_py.cli.tables import shape_text
from serrano_py.core.containers import ContainerSpec
from serrano_py.core.dtypes import Array, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.host import usable_memory
from serrano_py.core.specs import TensorSpec


def read_feeds(path: str) -> dict[str, Array]:
    with open(path, "rb") as file:
        try:
            return {name: np.asarray(array) for name, array in np.lib.npyio.NpzFile(file).items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from None


def generated_feeds(
    inputs: Mapping[str, TensorSpec], given: Mapping[str, Array], dims: Mapping[str, int]
) -> dict[str, Array]:
    """An array for each input that is not `given`. An axis that nothing fixes has the length 1."""
    axes = {axis for spec in inputs.values() for axis in spec.shape if isinstance(axis, str)}
    if unknown := dims.keys() - axes:
        raise InputError(f"No input has an axis {min(unknown)!r}. The named axes: {sorted(axes)}.")
    lengths = dict(dims)
    for name in [name for name in inputs if name in given]:
        for axis, length in zip(inputs[name].shape, given[name].shape, strict=False):
            if isinstance(axis, str):
                lengths.setdefault(axis, length)
                if dims.get(axis, length) != length:
                    raise InputError(f"The feed {name!r} has {axis}={length}, and --dim disagrees.")
    rng = np.random.default_rng(0)
    return {
        name: _generated(name, spec, lengths, rng)
        for name, spec in inputs.items()
        if name not in given
    }


def _generated(
    name: str, spec: TensorSpec, lengths: Mapping[str, int], rng: np.random.Generator
) -> Array:
    if isinstance(spec, ContainerSpec):
        raise InputError(f"The input {name!r} is not a tensor: profile this model from Python.")
    shape = [axis if isinstance(axis, int) else lengths.get(axis or "", 1) for axis in spec.shape]
    if math.prod(max(length, 1) for length in shape) * spec.dtype.itemsize > usable_memory():
        raise InputError(f"The input {name!r} would be {shape_text(shape)}: too large for memory.")
    if is_float(spec.dtype):
        return rng.random(shape, np.float32).astype(spec.dtype, copy=False)
    # Ones are valid as token ids, as token types and as a mask that hides nothing.
    return np.ones(shape, spec.dtype)
