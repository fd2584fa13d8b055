"""Tables for a terminal. A model chooses its own names, so every cell is made printable."""

from collections.abc import Iterable, Sequence

from serrano_py.core.text import printable

#: A longer cell sticks out of its column, rather than widening it for all rows.
_WIDEST = 48


def print_heading(text: str) -> None:
    print(f"\n{printable(text)}")


def print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """A column of ints is aligned to the right."""
    columns = [_aligned(column) for column in zip(*rows, strict=True)]
    print_heading(title)
    for cells in zip(*columns, strict=True):
        print("  " + "  ".join(cells).rstrip())


def shape_text(shape: Iterable[object]) -> str:
    return f"({', '.join('?' if axis is None else str(axis) for axis in shape)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _aligned(column: Sequence[object]) -> list[str]:
    cells = [f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in column]
    width = max((len(cell) for cell in cells if len(cell) <= _WIDEST), default=0)
    pad = str.rjust if isinstance(column[-1], int) else str.ljust
    return [pad(cell, width) for cell in cells]
