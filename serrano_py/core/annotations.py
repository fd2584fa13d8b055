"""The annotations of what works alike on arrays, on symbols and on a formula's elements."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from serrano_py.core.dtypes import Array
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


#: A symbol or an element if any argument is one. Otherwise nothing binds it, and it is an array.
T = TypeVar("T", default=Array)

TensorLike: TypeAlias = Traced[T] | SupportsDLPack | np.generic | float | Size | Sequence[Any]
#: A setting of one integer, or of several, that a graph may compute.
Integer: TypeAlias = Traced[T] | int | np.integer[Any] | Size
Integers: TypeAlias = Integer[T] | Sequence[Integer[T] | str] | SupportsDLPack
