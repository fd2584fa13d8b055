"""What `symbol.__array_namespace__()` gives to code that follows the array API standard."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.numpy_api.table import TABLE, creates

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class Namespace:
    """NumPy, but its functions that make an array from no other make a symbol of one graph."""

    def __init__(self, like: Symbol, module: ModuleType = np) -> None:
        self._like, self._module = like, module

    def __getattr__(self, name: str) -> Any:
        theirs = getattr(self._module, name)
        if theirs is np.fft:
            return Namespace(self._like, np.fft)
        ours = TABLE.get(theirs) if callable(theirs) else None
        return functools.partial(ours, like=self._like) if ours and creates(ours) else theirs
