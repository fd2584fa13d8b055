"""A formula over a few elements, in the body of a loop, as straight-line code.

The general kernel takes any shape. For a scalar recurrence it spends many times longer on finding
its rows than on the arithmetic. Here the number of elements is fixed in the code, so that the head
of a loop (`control.py`) can write that code into its own, and not even call it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.rows import Fixed, Template, without_constants
from serrano_py.codegen.values import Value
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import ROW_REDUCTIONS, Scalar

_MOST_ELEMENTS = 16
#: A longer formula gains little, and would be compiled twice: alone, and in the head.
_MOST_INSTRUCTIONS = 48


class TinyFormula(NamedTuple):
    """The inputs that are `moving` and all outputs are dense. The other inputs are one element."""

    formula: Template
    size: Fixed
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    constants: tuple[Any, ...]

    def write(self, k: Kernel) -> None:
        formula, size = self.formula, int(self.size)
        lanes = k.target.vector_bytes // max(4, *(part.dtype.itemsize for part in formula.parts))
        for first in range(0, size, lanes):
            count = min(lanes, size - first)
            read = partial(self._read, first, count, lanes)
            values = elements.evaluate(k, formula.parts, read, lanes)
            for root, output in zip(formula.roots, self.outputs, strict=True):
                (output + first).store(values[root].shuffle(values[root], range(count)))

    def _read(self, first: int, count: int, lanes: int, leaf: Scalar) -> Any:
        """Spare lanes repeat the elements, so they can cause no fault of their own."""
        if leaf.primitive == "hoisted":
            return self.constants[leaf.detail].splat(lanes)
        if leaf.detail not in self.formula.moving:
            first, count = 0, 1
        x = (self.inputs[leaf.detail] + first).load(count)
        return x.splat(lanes) if count == 1 else x.shuffle(x, [i % count for i in range(lanes)])


def try_lower(
    op: FormulaOperator, inputs: Sequence[View], outputs: Sequence[View], step: Emitter
) -> bool:
    """Launch `op` this way, if it is that small."""
    size = outputs[0].size
    if not (step.is_in_loop and isinstance(size, int) and 0 < size <= _MOST_ELEMENTS):
        return False
    moving = {index: x for index, x in enumerate(inputs) if x.size != 1}
    if not all(x.size == size and x.layout.is_dense for x in (*moving.values(), *outputs)):
        return False
    roots, constants = without_constants(op.roots)
    formula = Template(roots, frozenset(moving))
    if formula.instructions > _MOST_INSTRUCTIONS or not all(map(_is_by_element, formula.parts)):
        return False
    tiny = TinyFormula(formula, Fixed(size), tuple(inputs), tuple(outputs), constants)
    step.launch(Call(compute, tiny=tiny), tiles=1, cost=formula.instructions + len(inputs))
    step.last.inlined = tiny
    return True


def _is_by_element(part: Scalar) -> bool:
    if part.args:
        return part.primitive not in ROW_REDUCTIONS
    return part.primitive in ("argument", "constant", "hoisted")


def compute(k: Kernel, tile: Value, /, tiny: TinyFormula) -> None:
    tiny.write(k)
