"""Following a token through a mixture of experts, where data decides each expert's tokens.

`NonZero` lists the coordinates at which the router chose an expert. The expert gathers a row for
each entry of that list, works on the rows, and scatters them back to their tokens. So long as no
node mixes two rows, the list's length and order do not matter, and a token's result is a function
of its own entries. A row's term is therefore written in the *coordinates* of its entry, which are
indices like any other, and the scatter substitutes the token's index for its coordinate.

Each list's length is a variable that no other run has, so whatever depends on it is never proved.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.core import settings, sizes
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Atom, Dim, Dims, Size
from serrano_py.core.specs import TensorSpec
from serrano_py.generation import elements, terms
from serrano_py.generation.elements import Elements
from serrano_py.generation.indices import binding, index, indices, variables_of
from serrano_py.generation.terms import Term
from serrano_py.operators.scattering import ScatterElementsOperator, ScatterNDOperator

#: The number of the index for an entry's first coordinate. The others count down from it.
_COORDINATE = -10


class Routes:
    """The lists that `NonZero` has made in one run."""

    def __init__(self) -> None:
        #: The mask that each list was made from, by the variable for the list's length.
        self.masks: dict[Atom, Elements] = {}

    def add(self, mask: Elements) -> Elements:
        """The result of `NonZero`: the list of the coordinates at which `mask` holds."""
        count = sizes.variable()
        assert count.atom is not None
        self.masks[count.atom] = mask
        dims = (len(mask.dims), count)
        rows = [Elements(terms.size(coordinate), (1, count)) for coordinate in _coordinates(mask)]
        return Elements(elements.joined(rows, 0, indices(dims)), dims)

    def has_rows(self, dims: Dims) -> bool:
        return any(not variables_of(dim).isdisjoint(self.masks) for dim in dims)

    def of_node(
        self, op: Operator, inputs: Sequence[Elements], specs: Sequence[TensorSpec]
    ) -> list[Term]:
        """Like `elements.of_node`, for a node that may read rows."""
        if not (self.masks and any(self.has_rows(x.dims) for x in inputs)):
            return elements.of_node(op, inputs, specs)
        if isinstance(op, ScatterElementsOperator | ScatterNDOperator):
            if (term := self._scattered(op, *inputs)) is not None:
                return [term]
        elif self._keeps_rows_apart(op, inputs, specs):
            return elements.of_node(op, inputs, specs)
        return [elements.unknowable(spec.dims, spec.dtype) for spec in specs]

    def _row(self, dims: Dims) -> Dim | None:
        """The index of the one axis that runs over a list, if there is just one."""
        found = [(axis, dim) for axis, dim in enumerate(dims) if self.has_rows((dim,))]
        is_plain = len(found) == 1 and isinstance(dim := found[0][1], Size) and dim.atom
        return index(*found[0]) if is_plain else None

    def _keeps_rows_apart(
        self, op: Operator, inputs: Sequence[Elements], specs: Sequence[TensorSpec]
    ) -> bool:
        """Whether each row of a result is made of the same row of the inputs.

        The inputs are replaced by probes that name their row. A result may then name only its own.
        """
        probes = []
        for number, x in enumerate(inputs):
            row = self._row(x.dims) if self.has_rows(x.dims) else 0
            if row is None:
                return False
            probes.append(Elements(terms.opaque(("probe", number), [row], x.term.dtype), x.dims))
        for term, spec in zip(elements.of_node(op, probes, specs), specs, strict=True):
            if (row := self._row(spec.dims)) is None:
                return False
            named = {x.detail for x in _sizes_in(term) if x.variables}
            others = {coordinate for coordinate in indices(spec.dims) if coordinate != row}
            if row not in named or not all(
                variables_of(x).isdisjoint({*self.masks, *variables_of(row)})
                for x in named - others - {row}
            ):
                return False
        return True

    def _scattered(
        self, op: Operator, base: Elements, targets: Elements, rows: Elements
    ) -> Term | None:
        """The term for scattering `rows` into `base`, if each goes to one of its coordinates."""
        if isinstance(op, ScatterElementsOperator):
            axis, shape = op.axis % len(base.dims), rows.dims
        else:
            axis, shape = 0, (*rows.dims[:1], 1)
        if targets.dims != shape or len(rows.dims) != len(base.dims) or self.has_rows(base.dims):
            return None
        count, length = rows.dims[axis], base.dims[axis]
        mask = self.masks.get(count.atom) if isinstance(count, Size) and count.atom else None
        if mask is None or (*rows.dims[:axis], length, *rows.dims[axis + 1 :]) != base.dims:
            return None
        coordinates = _coordinates(mask)
        for token, (coordinate, extent) in enumerate(zip(coordinates, mask.dims, strict=True)):
            if extent == length and targets.term is terms.size(coordinate):
                to_token = binding([coordinate], [index(axis, length)])
                entry = [terms.substituted(x, to_token) for x in (mask.at(coordinates), rows.term)]
                extents = [terms.size(dim) for n, dim in enumerate(mask.dims) if n != token]
                others = coordinates[:token] + coordinates[token + 1 :]
                parts = (base.term, *entry, *extents)
                return terms.closed(settings.signature_of(op), parts, base.term.dtype, others)
        return None


def _coordinates(mask: Elements) -> list[Dim]:
    return [index(_COORDINATE - axis, length) for axis, length in enumerate(mask.dims)]


def _sizes_in(root: Term) -> set[Term]:
    if root.primitive in ("size", "test"):
        return {root}
    return {x for part in root.args for x in _sizes_in(part)}
