"""What is asked of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from serrano_py.core.array_keys import array_key
from serrano_py.core.dtypes import Array, DType
from serrano_py.core.modes import Precision
from serrano_py.core.sizes import Dim, Size, Variable, variable
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.operators.rounding import INT8_LIMIT
from serrano_py.plan.constants import ConstantExpr
from serrano_py.plan.strides import Pattern

#: The hidden input of a segment with random nodes: the run's three draws (`graph/draws.py`).
DRAW = Graph(seed=0).input("draw", (3,), "uint64")


@dataclass(frozen=True)
class Rounding:
    """What the factors of a product with a weight are rounded to."""

    precision: Precision = "float32"
    #: For int8. A processor may have a faster instruction for weights that leave one bit unused.
    largest_weight: int = INT8_LIMIT


@dataclass(frozen=True)
class CompileOptions:
    """The choices that give one graph different plans."""

    optimize: bool = True
    fast_math: bool = False
    training: bool = False
    #: The parameters that change so often that nothing derived from them is worth keeping.
    volatile: frozenset[str] = frozenset()
    #: The outputs that are gradients, by the name of what each is the gradient for.
    gradients: Mapping[str, Symbol] = field(default_factory=dict)
    #: The inputs that a state holds, each with the output that takes its place there.
    carried: Mapping[Symbol, Symbol] = field(default_factory=dict)
    #: As the caller asks, and then as the back end grants.
    rounding: Rounding = Rounding()
    #: As the back end says.
    narrow_factors: frozenset[DType] = frozenset()
    #: Whether the rewrites may make the primitives that only the CPU has kernels for.
    is_for_cpu: bool = False
    #: Whether Python interprets each branch and loop of the graph, so that delegates see inside.
    interprets: bool = False
    #: Whether this is a side of a branch, which is compiled before it is known to be taken.
    is_speculative: bool = False


@dataclass(frozen=True, eq=False)
class Segment:
    """A part of a graph whose inputs' shapes are all expressions over `variables`.

    A graph is one segment, unless a shape in it depends on data. Then whatever needs that shape
    is left for a further segment, which is planned once the data exists.
    """

    operations: Sequence[Operation]
    inputs: Mapping[Symbol, TensorSpec]
    outputs: Sequence[Symbol]
    variables: Sequence[Size]
    #: The axes, as (input, axis), that the last of the variables stand for. Those before them
    #: keep the values that they had in the segment before.
    axes: Sequence[tuple[Symbol, int]]
    #: Shape arithmetic that an earlier segment has done.
    known: Mapping[Symbol, Array] = field(default_factory=dict)
    #: Pairs of axes that share a name, and so are worth a plan in which they are equal.
    namesakes: Sequence[tuple[Size, Size]] = ()
    #: Inputs that are not fed, because they are the same in every run.
    fixed: Mapping[Symbol, ConstantExpr] = field(default_factory=dict)
    #: The inputs that are not dense. The variables of their strides are the first of all.
    patterns: Mapping[Symbol, Pattern] = field(default_factory=dict)

    def is_equivalent(self, other: Segment) -> bool:
        """Whether two remainders of one segment differ only in the names of their new variables."""
        axes, others = ([(id(x), axis) for x, axis in each.axes] for each in (self, other))
        if self.operations != other.operations or axes != others:
            return False
        names: dict[Dim, Size] = dict(zip(self.variables, other.variables, strict=True))
        return self._description(names) == other._description({})

    def _description(self, names: Mapping[Dim, Size]) -> tuple[object, ...]:
        # A symbol's == builds a node, so symbols are compared as the keys of dictionaries.
        return (
            {x: ([names.get(d, d) for d in s.dims], s.dtype) for x, s in self.inputs.items()},
            {x: array_key(array) for x, array in self.known.items()},
            dict.fromkeys(self.outputs),
            self.fixed,
        )


def whole(outputs: Sequence[Symbol], known: Sequence[Symbol] = ()) -> Segment:
    """The first segment of all that a graph's `outputs` need, which is fed any `known` values."""
    operations = ancestors(outputs, set(known))
    read = {*outputs, *(x for operation in operations for x in operation.inputs)}
    fed = [x for x in (*outputs[0].graph.inputs.values(), *known) if x in read] if outputs else []
    return _first(operations, fed, outputs)


def of_body(body: Body, fixed: Mapping[Symbol, ConstantExpr]) -> Segment:
    """The first segment of a body, some of whose inputs are the model's own weights."""
    fed = [x for x in body.inputs if x not in fixed]
    return replace(_first(body.operations, fed, body.outputs), fixed=fixed)


def _first(operations: list[Operation], fed: list[Symbol], outputs: Sequence[Symbol]) -> Segment:
    """Each open axis of each input gets a variable of its own."""
    inputs: dict[Symbol, TensorSpec] = {}
    axes: dict[Size, tuple[Symbol, int]] = {}
    first: dict[Size, Size] = {}
    namesakes = []
    for x in [*fed, DRAW] if any(each.operator._is_random for each in operations) else fed:
        dims = list(x.spec.dims)
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size):
                is_new = dim not in first and isinstance(dim.atom, Variable)
                own = dims[axis] = dim if is_new else variable()
                axes[own] = x, axis
                if first.setdefault(dim, own) is not own:
                    namesakes.append((first[dim], own))
        inputs[x] = x.spec.with_dims(dims)
    return Segment(operations, inputs, outputs, [*axes], [*axes.values()], namesakes=namesakes)
