"""What `Model.parameters` returns."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from serrano_py.core.dtypes import read_only
from serrano_py.executor.parameters import Weight


class ParameterValues(dict[str, Any]):
    """A dictionary of one version of the parameters, which unpacks each only when it is read.

    It is a `dict`, since functions such as `np.testing.assert_equal` ask for one. What it really
    holds are `Weight`s, so every method that hands out a value is overridden.
    """

    def __getitem__(self, name: str) -> Any:
        return _unpacked(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        """With this overridden, CPython's `dict()`, `copy`, `|` and `**` call `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def get(self, name: str, default: Any = None, /) -> Any:
        return _unpacked(super().get(name, default))

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        return _unpacked(super().setdefault(name, default))

    def pop(self, name: str, /, *default: Any) -> Any:
        return _unpacked(super().pop(name, *default))

    def popitem(self) -> tuple[str, Any]:
        name, value = super().popitem()
        return name, _unpacked(value)

    def __eq__(self, other: object) -> bool:
        return dict(self) == (dict(other) if isinstance(other, ParameterValues) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _unpacked(value: Any) -> Any:
    return read_only(value.array) if isinstance(value, Weight) else value
