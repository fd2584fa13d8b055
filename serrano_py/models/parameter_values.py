"""What `Model.parameters` returns."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from serrano_py.core.dtypes import read_only
from serrano_py.core.stored_arrays import Weight


class ParameterValues(dict[str, Any]):
    """A dictionary of one version of the parameters, which unpacks each when it is first read.

    It is a `dict`, since functions such as `np.testing.assert_equal` ask for one. An entry is a
    `Weight` until it is read, so every method that hands out a value is overridden.

    From then on the entry is the array. Callers rely on a dictionary to keep its values alive:
    safetensors notes the address of each, and reads the memory afterwards.
    """

    def __getitem__(self, name: str) -> Any:
        self[name] = value = _unpacked(super().__getitem__(name))
        return value

    def __iter__(self) -> Iterator[str]:
        """With this overridden, CPython's `dict()`, `copy`, `|` and `**` call `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return _Items(self)

    def values(self) -> Any:
        return _Values(self)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        super().setdefault(name, default)
        return self[name]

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


class _Items(ItemsView[str, Any]):
    _mapping: ParameterValues

    def __reversed__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping[name]) for name in reversed(self._mapping))


class _Values(ValuesView[Any]):
    _mapping: ParameterValues

    def __reversed__(self) -> Iterator[Any]:
        return (self._mapping[name] for name in reversed(self._mapping))


def _unpacked(value: Any) -> Any:
    return read_only(value.array) if isinstance(value, Weight) else value
