"""What is asked of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from serrano_py.core.dtypes import Array
from serrano_py.core.sizes import Size, variable
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors


@dataclass(frozen=True)
class Settings:
    """The choices that give one graph different plans."""

    optimize: bool = True
    fast_math: bool = False
    training: bool = False
    #: The parameters that change so often that nothing derived from them is worth keeping.
    volatile: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Section:
    """A part of a graph whose inputs' shapes are all expressions over `variables`.

    A graph is one section, unless a shape in it depends on data. Then whatever needs that shape
    is left for a further section, which is planned once the data exists.
    """

    operations: Sequence[Operation]
    inputs: Mapping[Symbol, TensorSpec]
    outputs: Sequence[Symbol]
    variables: Sequence[Size]
    #: The axes, as (input, axis), that the last of the variables stand for. Those before them
    #: keep the values that they had in the section before.
    axes: Sequence[tuple[Symbol, int]]
    #: Shape arithmetic that an earlier section has done.
    known: Mapping[Symbol, Array] = field(default_factory=dict)
    #: Pairs of axes that share a name, and so are worth a plan in which they are equal.
    namesakes: Sequence[tuple[Size, Size]] = ()


def whole(outputs: Sequence[Symbol]) -> Section:
    """The first section of all that `outputs` need, with a variable for each open input axis."""
    operations = ancestors(outputs)
    read = {*outputs, *(x for operation in operations for x in operation.inputs)}
    fed = [x for x in outputs[0].graph.inputs.values() if x in read] if outputs else []
    inputs, axes, namesakes = {}, {}, []
    for x in fed:
        dims = list(x.spec.dims)
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size):
                own = dims[axis] = variable() if dim in axes else dim
                axes[own] = x, axis
                namesakes += [(dim, own)] if own is not dim else []
        inputs[x] = TensorSpec(dims, x.dtype)
    return Section(operations, inputs, outputs, [*axes], [*axes.values()], namesakes=namesakes)
