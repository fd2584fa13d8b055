"""A formula as the kernels of every device see it: evenly spaced rows of its operands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import INT64, DType, is_float
from serrano_py.core.layout import SHORT, collapse
from serrano_py.core.sizes import Dim, Dims
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import FUNCTIONS, ROW_REDUCTIONS, Scalar, node, ordered, rewrite

_WORTH_KEEPING = 3  # instructions that cost more than a store and a load


class Fixed(int):
    """A stride or a length that is written into a kernel's code, and is no argument of it."""


def fixed(stride: Dim, longest: int = SHORT) -> Dim:
    """`stride`, as a `Fixed` one if it is small enough to be worth a kernel of its own."""
    return Fixed(stride) if isinstance(stride, int) and abs(stride) <= longest else stride


def is_fixed(stride: Any, value: int) -> bool:
    return isinstance(stride, Fixed) and stride == value


def size(dim: Dim) -> Scalar:
    """A length or a stride in a formula. It is hoisted to an argument of the kernel."""
    return node("size", (), INT64, dim)


class RowOperand(NamedTuple):
    """An operand: its first element, its strides from row to row, and its step along a row."""

    data: Any
    strides: tuple[Any, ...]
    step: Any


@dataclass(frozen=True)
class Block:
    """An operand that is the block of rows which the calling kernel has just computed."""

    dtype: DType


@dataclass(frozen=True)
class Template:
    """A formula whose floats, seeds and sizes are hoisted out, so that calls share a kernel."""

    roots: tuple[Scalar, ...]
    #: The arguments that change along a row.
    moving: frozenset[int]

    @cached_property
    def parts(self) -> list[Scalar]:
        return ordered(self.roots)

    @cached_property
    def varying(self) -> set[Scalar]:
        found: set[Scalar] = set()
        for part in self.parts:
            if part.primitive == "argument":
                varies = part.detail in self.moving
            else:
                inherits = part.primitive not in ROW_REDUCTIONS and not found.isdisjoint(part.args)
                varies = inherits or part.primitive == "position"
            if varies:
                found.add(part)
        return found

    def following(self, arguments: Collection[int]) -> set[Scalar]:
        """The parts that are computed from any of these arguments."""
        found = {p for p in self.parts if p.primitive == "argument" and p.detail in arguments}
        for part in self.parts:
            if not found.isdisjoint(part.args):
                found.add(part)
        return found

    @cached_property
    def reductions(self) -> list[Scalar]:
        return [part for part in self.parts if part.primitive in ROW_REDUCTIONS]

    @cached_property
    def kept(self) -> list[Scalar]:
        """The values that one pass leaves in scratch memory for a later one."""
        costs: dict[Scalar, int] = {}
        kept: dict[Scalar, None] = {}
        for roots in [*(reduction.args for reduction in self.reductions), self.roots]:
            earlier, stack, seen = set(costs), list(roots), set()
            while stack:
                part = stack.pop()
                if part in earlier and costs[part] >= _WORTH_KEEPING:
                    kept[part] = None
                elif part in self.varying and part not in seen:
                    seen.add(part)
                    stack += part.args
            for part in filter(seen.__contains__, self.parts):
                inner = (costs.get(arg, 0) for arg in part.args if arg not in kept)
                costs[part] = _instructions(part) + sum(inner)
        return list(kept)

    @property
    def is_serial(self) -> bool:
        """Whether each element goes through a long chain of dependent instructions."""
        chains = {*FUNCTIONS, "power"}
        return bool(self.reductions) or any(part.primitive in chains for part in self.parts)

    @cached_property
    def instructions(self) -> int:
        return sum(map(_instructions, self.parts)) + 2 * len(self.reductions)


def _instructions(part: Scalar) -> int:
    if part.primitive in ("divide", "sqrt", "load"):
        return 4
    is_long = part.primitive in FUNCTIONS or part.primitive in ("power", "remainder")
    return 20 if is_long else int(bool(part.args))


class Spread(NamedTuple):
    """A formula over rows of `length` elements, which the axes `outer` count."""

    formula: Template
    outer: Dims
    length: Dim
    inputs: tuple[RowOperand | Block, ...]
    outputs: tuple[RowOperand | Block, ...]
    constants: tuple[Any, ...]


def spread(
    roots: Sequence[Scalar],
    dims: Dims,
    inputs: Sequence[View | Block],
    outputs: Sequence[View | Block],
) -> Spread:
    """`roots` over operands that broadcast to `dims`, in as few and as long rows as can be."""
    operands = [*inputs, *outputs]
    views = [operand for operand in operands if isinstance(operand, View)]
    strides = [view.layout.broadcast(dims).strides for view in views]
    by_row = {*ROW_REDUCTIONS, "position"}
    if len(views) == len(operands) and not any(p.primitive in by_row for p in ordered(roots)):
        dims, strides = collapse(dims, strides)
    if not dims:
        dims, strides = (1,), [(1,)] * len(views)
    outer, outer_strides = collapse(dims[:-1], [each[:-1] for each in strides])
    tensors = iter(
        RowOperand(view, between or (0,), fixed(along[-1]))
        for view, between, along in zip(views, outer_strides, strides, strict=True)
    )
    bound = tuple(next(tensors) if isinstance(each, View) else each for each in operands)
    moving = [i for i, x in enumerate(bound) if isinstance(x, Block) or not is_fixed(x.step, 0)]
    roots, constants = without_constants(with_reciprocals(roots))
    formula = Template(roots, frozenset(index for index in moving if index < len(inputs)))
    count = len(inputs)
    return Spread(formula, outer or (1,), dims[-1], bound[:count], bound[count:], constants)


def is_below_row_max(x: Scalar) -> bool:
    """Whether `x` is a value less the maximum of its own row."""
    if x.primitive != "subtract" or x.args[1].primitive != "row_max":
        return False
    return x.args[1].args[0] is x.args[0]


def with_reciprocals(roots: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """`roots` with each softmax's division as a multiplication by the reciprocal of its sum.

    That sum is between 1 and the row's length, so its reciprocal cannot overflow.
    """
    return rewrite(roots, _by_reciprocal)


def _by_reciprocal(part: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
    if part.primitive != "divide" or args[1].primitive != "row_sum":
        return None
    (term,) = args[1].args
    is_softmax = term.primitive.endswith("exp") and is_below_row_max(term.args[0])
    return args[0] * (1 / args[1]) if is_softmax else None


def _is_key(constant: Scalar) -> bool:
    """Whether an integer looks like a seed, which is hoisted so that graphs share the kernel.

    A small one stays a constant: it may be a shift or a divisor, which LLVM can then optimize.
    """
    return constant.dtype.kind == "u" and int(constant.detail) >> 32 != 0


def without_constants(roots: Sequence[Scalar]) -> tuple[tuple[Scalar, ...], tuple[Any, ...]]:
    constants: list[Any] = []

    def hoist(part: Scalar, _: tuple[Scalar, ...]) -> Scalar | None:
        is_open = part.primitive == "constant" and (is_float(part.dtype) or _is_key(part))
        if not is_open and part.primitive != "size":
            return None
        constants.append(part.detail)
        return node("hoisted", (), part.dtype, len(constants) - 1)

    return rewrite(roots, hoist), tuple(constants)
