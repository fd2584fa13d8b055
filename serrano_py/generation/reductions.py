"""The term of a sum, a maximum or another reduction along an axis.

Attention reduces over all the keys of a run, and how many those are depends on where the run ends.
What makes a decoder causal is that the keys after a query's own add nothing. So a reduction is cut
short wherever its tail can be shown to be neutral, and then runs to the query's position, in a
long run as in a run of one token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from serrano_py.core.dtypes import BOOL, DType, is_float
from serrano_py.core.sizes import Atom, Dim, Size, of_atom
from serrano_py.generation import indices, terms
from serrano_py.generation.indices import NEW, PAST, binding, index, variables_of
from serrano_py.generation.terms import Term, closed, combined, size

#: The weakest mask value that exporters write. No score of a usual size can outweigh it.
_HIDING = -1e4
#: The numbers of the indices that are made here. Those of a tensor's axes count from 0.
_HEAD, _TAIL = -2, -3
#: The most keys that belong to no token, as an attention sink does.
_MOST_EXTRA_KEYS = 4


def reduced(kind: str, body: Term, variable: Dim, length: Dim, dtype: DType) -> Term:
    """`body` for each value of the index `variable` below `length`, combined by `kind`.

    The kinds that are understood are the primitives "add", "maximum" and "minimum".
    """
    if length == 1:
        return _at(body, variable, 0)
    if kind in ("add", "maximum", "minimum") and isinstance(variable, Size) and variable.atom:
        if (found := _in_closed_form(kind, body, variable.atom, length, dtype)) is not None:
            return found
        if (found := _in_parts(kind, body, variable, length, dtype)) is not None:
            return found
    return closed(kind, (body, size(length)), dtype, [variable])


def running_sum(body: Term, variable: Dim, length: Dim, dtype: DType) -> Term:
    """The term of a cumulative sum.

    A sum over the new tokens is written as the sum over the text so far, less that over the cached
    tokens. When the graph adds the latter back, what remains is the term of a run over the whole
    text.
    """
    start = next(iter(body.reads)) - variable if len(body.reads) == 1 else 0
    if start != of_atom(PAST) or length == 1:
        return reduced("add", body, variable, length, dtype)

    def total(end: Dim) -> Term:
        position = index(_HEAD, end)
        return reduced("add", _at(body, variable, position - start), position, end, dtype)

    return combined("difference", (total(start + length), total(start)), dtype)


def _in_closed_form(kind: str, body: Term, atom: Atom, length: Dim, dtype: DType) -> Term | None:
    """The sum of a mask of ones is a length, and the greatest position is the last."""
    if kind == "add":
        count = combined("cast", [size(length)], dtype)
        is_uniform = atom not in body.variables or length == 0
        return combined("multiply", (body, count), dtype) if is_uniform else None
    if (rises := _rises(body, atom)) is None or not indices.is_nonnegative(length - 1):
        return None
    return _at(body, of_atom(atom), length - 1 if rises == (kind == "maximum") else 0)


def _rises(x: Term, atom: Atom) -> bool | None:
    """True if `x` never falls as `atom` grows, False if it never rises, and None if unknown."""
    if atom not in x.variables:
        return True
    if x.primitive == "cast" and (is_float(x.dtype) or x.args[0].dtype == BOOL):
        return _rises(x.args[0], atom)
    slope = indices.slope(x.detail, atom) if x.primitive in ("size", "test") else None
    return slope > 0 if isinstance(slope, int) else None


def _in_parts(kind: str, body: Term, variable: Size, length: Dim, dtype: DType) -> Term | None:
    """The reduction with its masked tail cut off, or an extra key split off, if possible."""

    def head(end: Dim) -> Term:
        narrow = index(_HEAD, end)
        return reduced(kind, _at(body, variable, narrow), narrow, end, dtype)

    for end in _edges(body, variable, length):
        tail = _at(body, variable, end + index(_TAIL, length - end), _masked)
        if _is_neutral(kind, tail) and (kind == "add" or _is_seen(body, variable, end - 1)):
            return head(end)
        if kind != "add" and _is_absorbing(kind, body, last := _at(body, variable, end - 1)):
            return last
    extra = length - of_atom(NEW) - (of_atom(PAST) if PAST in variables_of(length) else 0)
    if isinstance(extra, int) and 0 < extra <= _MOST_EXTRA_KEYS and body.has_test:
        return combined(kind, (head(length - 1), _at(body, variable, length - 1)), dtype)
    return None


def _edges(body: Term, variable: Size, length: Dim) -> Iterator[Dim]:
    """The values of `variable` at which a test in `body` changes, within its range."""
    if isinstance(length, int) or variable.atom is None:
        return
    for x in _parts(body, lambda x: x.primitive == "test"):
        if (slope := indices.slope(x.detail, variable.atom)) in (1, -1):
            end = variable - x.detail if slope == 1 else variable + x.detail + 1
            if end != length and indices.is_within(end - 1, length):
                yield end


def _parts(root: Term, is_wanted: Callable[[Term], bool]) -> Iterator[Term]:
    """The largest parts of `root` that are wanted, as far as it is spelt out."""
    seen, pending = {root}, [root]
    while pending:
        if is_wanted(x := pending.pop()):
            yield x
        elif x.primitive != "opaque":
            pending += (fresh := [y for y in dict.fromkeys(x.args) if y not in seen])
            seen.update(fresh)


def _at(body: Term, variable: Dim, value: Dim, combine: terms.Combiner = combined) -> Term:
    return terms.substituted(body, binding([variable], [value]), combine)


def _masked(primitive: str, args: Sequence[Term], dtype: DType) -> Term:
    """Like `combined`, but a mask value absorbs what is added to it or subtracted from it.

    So a masked score stays masked, also after a softmax has subtracted the row's maximum.
    """
    if primitive in ("add", "subtract") and not all(x.is_number for x in args):
        masks = args if primitive == "add" else args[:1]
        if (mask := next(filter(hides, masks), None)) is not None:
            return mask
    return combined(primitive, args, dtype)


def hides(x: Term) -> bool:
    """Whether a softmax gives no weight to this score."""
    return x.is_number and is_float(x.dtype) and float(x.detail) <= _HIDING


def _is_seen(scores: Term, variable: Dim, key: Dim) -> bool:
    """Whether `key` is visible to every query, so that no row of scores is fully masked.

    That matters since the softmax of a fully masked row weighs all keys alike, later ones too.
    """
    conditions = _parts(scores, lambda x: x.dtype == BOOL and not x.has_opaque)
    is_settled = all(
        x.variables <= {PAST, NEW} or _at(x, variable, key).is_number for x in conditions
    )
    return is_settled and not hides(_at(scores, variable, key, _masked))


def _is_neutral(kind: str, x: Term) -> bool:
    return x.equals(0) if kind == "add" else kind == "maximum" and hides(x)


def _is_absorbing(kind: str, body: Term, x: Term) -> bool:
    """Whether `x` settles an `any` or an `all`, as exporters ask of each row of a mask."""
    is_truth = BOOL in (body.dtype, body.args[0].dtype if body.primitive == "cast" else None)
    return is_truth and x.equals(kind == "maximum")
