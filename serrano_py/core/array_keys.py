"""Comparing and hashing arrays by what they hold."""

from collections.abc import Hashable

from serrano_py.core.dtypes import Array


def array_key(array: Array) -> Hashable:
    """A key that two arrays share exactly when they have one dtype, shape and contents.

    Numbers count by their bits, so -0.0 is not 0.0, and a NaN equals itself. The bytes of strings
    and other objects only say where those are stored, so they count by value.
    """
    return array.dtype, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()
