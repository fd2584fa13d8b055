"""The inputs of a decoder that stay the same for a whole conversation."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from serrano_py.core.containers import unboxed
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.sizes import Atom, Dim, Dims, of_atom
from serrano_py.executor.feeds import axis_conflict, claim_named, fitted
from serrano_py.generation.indices import ContextLength
from serrano_py.graph.symbol import Symbol


class Context(NamedTuple):
    """A private copy of those inputs, and their shapes as a proof sees them.

    Each request to a translator has a source of another length. So a proof has variables for the
    open axes, and holds for every context whose `dims` are the same.
    """

    feeds: Mapping[str, Any]
    dims: Mapping[str, Dims]
    #: The value of each variable in `dims`.
    lengths: Mapping[Atom, int]


def context_of(given: Any, inputs: Mapping[str, Symbol], batch: Dim) -> Context:
    """A checked copy of `given`, which must hold exactly the `inputs`.

    `batch` is the first axis of `input_ids`. An axis of that name must have the length 1.
    """
    _check_names(given, inputs)
    values = {name: given[name] for name in inputs}
    claim_named(values, "Context")
    arrays = {x: fitted(values[name], x, "Context") for name, x in inputs.items()}
    _check_axes(arrays, batch)
    # Axes of equal length share a variable, since a file may give one axis several names.
    variables: dict[int, Atom] = {}

    def dim_of(declared: Dim, length: int) -> Dim:
        if isinstance(declared, int) or length < 2:  # an axis of 1 may be broadcast
            return length
        return of_atom(variables.setdefault(length, ContextLength("context", len(variables))))

    return Context(
        {x.name: copy.deepcopy(unboxed(array)) for x, array in arrays.items()},
        {x.name: tuple(map(dim_of, x.spec.dims, array.shape)) for x, array in arrays.items()},
        {atom: length for length, atom in variables.items()},
    )


def _check_names(given: Any, inputs: Mapping[str, Symbol]) -> None:
    if given is None:
        if inputs:
            raise ModelError(
                f"Generator has nothing to feed to the inputs {list(inputs)}. If they stay the same"
                " for a whole conversation, give them as context={name: array}."
            )
        return
    if not isinstance(given, Mapping):
        raise InputError(f"context is a dictionary of inputs, not a {type(given).__name__}.")
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(
            f"context cannot hold {unknown[0]!r}. The model's inputs that Generator does not feed"
            f" itself are {list(inputs)}."
        )
    if missing := [name for name in inputs if name not in given]:
        raise InputError(f"context lacks the inputs {missing}.")


def _check_axes(arrays: Mapping[Symbol, Array], batch: Dim) -> None:
    for x, array in arrays.items():
        pairs = zip(x.spec.dims, array.shape, strict=True)
        if not isinstance(batch, int) and any(dim == batch and n != 1 for dim, n in pairs):
            raise InputError(
                f"Context {x.name!r}: the shape {array.shape} is not that of a batch of one."
                " Make a generator for each row: their steps are batched."
            )
    if conflict := axis_conflict(arrays):
        raise InputError(f"The context's shapes disagree. {conflict}")
