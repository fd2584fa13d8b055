"""Shape arithmetic that takes a way round through floats, as in `int(height * 0.5)`.

No polynomial rounds as floats do, so such a length is an atom that evaluates the very formula.
It still needs only the shapes, and so it does not end a segment.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.compiler.rewrites.matching import reads_rows
from serrano_py.core import settings, sizes
from serrano_py.core.dtypes import INT64, Array, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim, Size
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_small
from serrano_py.operators.elementwise import FormulaOperator, renumbered
from serrano_py.scalar import numpy_form
from serrano_py.scalar.expression import Scalar, argument, constant, ordered


class _Length:
    """A formula as a function of integers. Equal formulas make equal atoms."""

    __name__ = "rounded"

    def __init__(self, root: Scalar) -> None:
        self.root = root

    def __call__(self, *lengths: int) -> int:
        with np.errstate(all="ignore"):
            return int(numpy_form.evaluate([self.root], [*np.array(lengths, INT64)], ())[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Length) and other.root is self.root

    def __hash__(self) -> int:
        return hash(self.root)


class Measures:
    """The small tensors of a trace that are made of its sizes, as a formula for each element."""

    def __init__(self) -> None:
        self._formulas: dict[Symbol, Array] = {}
        self._arguments: dict[Size, int] = {}

    def follow(self, op: Operator, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        """Take note of a primitive node."""
        if all(map(_is_constant, inputs)) or not all(map(self._is_followed, inputs)):
            return
        y = outputs[0]
        if len(outputs) > 1 or not is_small(y.spec) or settings.holds_sizes(op):
            return
        if isinstance(op, FormulaOperator) and _cannot_fail(op) and not reads_rows(op):
            shape: Any = y.spec.shape
            result = self._formulas[y] = np.empty(shape, object)
            operands = [np.broadcast_to(self._of(x), result.shape) for x in inputs]
            for index in np.ndindex(result.shape):
                (result[index],) = op._on_elements([each[index] for each in operands])
        elif op._moves_elements and not op._index_inputs:
            self._move(op, [self._of(x) for x in inputs], y)
        elif op._moves_elements and op._index_inputs == (1,) and _is_constant(inputs[1]):
            self._move(op, [self._of(inputs[0]), inputs[1].known], y)

    def lengths(self, y: Symbol) -> Array | None:
        """The sizes that `y` holds, if it is integers that come of sizes alone."""
        if y not in self._formulas or y.dtype.kind != "i":
            return None
        formulas = self._formulas[y]
        found = np.array([self._length(root) for root in formulas.flat], object)
        is_open = any(isinstance(length, Size) for length in found)
        return found.reshape(formulas.shape).astype(object if is_open else y.dtype)

    def _is_followed(self, x: Symbol) -> bool:
        return x in self._formulas or (x.known is not None and is_small(x.spec))

    def _length(self, root: Scalar) -> Dim:
        (root,), used = renumbered([root])
        known = list(self._arguments)
        return sizes.apply(_Length(root), *(known[index] for index in used))

    def _move(self, op: Operator, operands: list[Array | None], y: Symbol) -> None:
        # A bad index is the run's error, if the run gets here.
        with contextlib.suppress(InputError):
            self._formulas[y] = np.asarray(op.forward(*operands)[0], object)

    def _of(self, x: Symbol) -> Array:
        if x.known is None:
            return self._formulas[x]
        result = np.empty(x.known.shape, object)
        for index, value in np.ndenumerate(x.known):
            if isinstance(value, Size):
                number = self._arguments.setdefault(value, len(self._arguments))
                result[index] = argument(number, INT64).astype(x.dtype)
            else:
                result[index] = constant(value, x.dtype)
        return result


def _is_constant(x: Symbol) -> bool:
    return x.known is not None and x.known.dtype != object


def _cannot_fail(op: FormulaOperator) -> bool:
    """Guards are evaluated for any sizes, so a zero divisor or a bad index must not be in one."""
    return all(
        is_float(part.dtype) or part.primitive in ("argument", "constant", "cast")
        for part in ordered(op.roots)
    )
