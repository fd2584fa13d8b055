"""Shape inference for composite operators, done once for all the layers that repeat them.

A composite is inferred by building its parts, which can be hundreds of nodes. Its inputs in two
layers seldom have the very same shapes, because each length that inference cannot tell is a
variable of its own. But an unnamed variable means nothing except where else it occurs. So shapes
are compared up to a renaming of those variables, and the remembered result is renamed to match.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from serrano_py.core import inference, settings, sizes
from serrano_py.core.assumptions import is_planning
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Atom, Dim, Variable
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.values import is_determined
from serrano_py.operators.composite import Composite

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class InferenceCache:
    """What has been inferred for the composites of one graph."""

    def __init__(self) -> None:
        #: Stand for the first, the second and each further unnamed variable of a node.
        self._canonical: dict[int, Dim] = defaultdict(sizes.variable)
        #: The unnamed variables of the first such node's inputs, and its outputs.
        self._found: dict[Hashable, tuple[list[Atom], list[TensorSpec]]] = {}

    def infer(self, op: Operator, inputs: Sequence[Symbol]) -> list[TensorSpec]:
        specs, values = [x.spec for x in inputs], [x.known for x in inputs]
        if not _can_remember(op, inputs):
            return inference.infer(op, specs, values)
        fed = [x.known for x in settings.data_and_fed(op, inputs)[1]]
        # A fed setting that is known holds numbers or sizes, which are renamed with the shapes.
        rows = [spec.dims for spec in specs] + [() if v is None else tuple(v.flat) for v in fed]
        variables = _unnamed_variables(item for row in rows for item in row)
        names = {atom: self._canonical[index] for index, atom in enumerate(variables)}
        key = (
            settings.signature_of(op),
            *(spec.dtype for spec in specs),
            *(value is None for value in fed),
            *(_renamed(row, names) for row in rows),
        )
        if key not in self._found:
            outputs = inference.infer(op, specs, values)
            if all(spec.dtype != object for spec in outputs):
                self._found[key] = variables, outputs
            return outputs
        earlier, outputs = self._found[key]
        # A variable that inference made up is a length that only a run can tell: each node's own.
        made_up = _unnamed_variables(dim for spec in outputs for dim in spec.dims)
        names = {atom: sizes.variable() for atom in made_up}
        names |= zip(earlier, map(sizes.of_atom, variables), strict=True)
        return [spec.with_dims(_renamed(spec.dims, names)) for spec in outputs]


def _can_remember(op: Operator, inputs: Sequence[Symbol]) -> bool:
    """In a plan every variable has an example, and so no two are alike."""
    return (
        isinstance(op, Composite)
        and settings.is_ours(type(op))
        and is_determined(op)
        and not is_planning()
        and not settings.holds_sizes(op)
        and all(x.dtype != object for x in inputs)
    )


def _unnamed_variables(items: Iterable[object]) -> list[Atom]:
    atoms = (a for item in items if isinstance(item, sizes.Size) for a in sizes.atoms_of(item))
    return list(dict.fromkeys(a for a in atoms if isinstance(a, Variable) and a.name is None))


def _renamed(items: Sequence[Dim], names: Mapping[Atom, Dim]) -> tuple[Dim, ...]:
    return tuple(sizes.substitute(x, names) if isinstance(x, sizes.Size) else x for x in items)
