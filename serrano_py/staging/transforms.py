"""`grad`, `jacobian` and `vmap`.

Each works on handles, inside the trace of its call, so they compose in any order. The function is
given copies, and never writes the caller's arrays.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from serrano_py.core import trees
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.graph.autodiff import weighted_gradients
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.usage import Usage
from serrano_py.graph.vectorizing import vectorized
from serrano_py.numpy_api import creation
from serrano_py.numpy_api.complexes.pairs import is_complex
from serrano_py.operators.creation import ones_like
from serrano_py.operators.views import IdentityOperator
from serrano_py.staging.function import Function
from serrano_py.tracing.control import body_of, flat
from serrano_py.tracing.handles import Handle, TracedArray, owning, read
from serrano_py.tracing.tracer import Tracer, current
from serrano_py.tracing.values import is_symbolic, rebuilt

P = ParamSpec("P")
R = TypeVar("R")
Positions = int | Sequence[int]
#: An axis, None for an argument that is not mapped, or a nest of those.
Axes = int | None | Sequence[Any] | dict[Any, Any]


def grad(function: Callable[P, Any], argnums: Positions = 0) -> Function[P, Any]:
    """The gradient of the sum of a function's result, for the argument at `argnums`.

    It is nested as that argument is. Several positions give a tuple of gradients.
    """
    return _transformed(_gradient, function, _positions(argnums))


def value_and_grad(function: Callable[P, R], argnums: Positions = 0) -> Function[P, tuple[R, Any]]:
    """The pair of a function's result and its `grad`, from one pass."""
    return _transformed(_value_and_gradient, function, _positions(argnums))


def jacobian(function: Callable[P, Any], argnums: Positions = 0) -> Function[P, Any]:
    """All the derivatives of a function's result: its axes, and then the argument's."""
    return _transformed(_jacobian, function, _positions(argnums))


def vmap(function: Callable[..., R], in_axes: Axes = 0) -> Function[..., R]:
    """A function of one row, for all rows at once. Its results are stacked along a new first axis.

    `in_axes` is the axis to map over, or one for each argument, where None means not mapped.
    """
    if not all(isinstance(axis, int | np.integer) for axis in trees.flatten(in_axes)[0]):
        raise InputError(f"in_axes holds axes and None, and not {in_axes!r}.")
    return _transformed(_mapped, function, in_axes)


def _transformed(
    transform: Callable[..., Any], function: Callable[P, Any], setting: Any
) -> Function[P, Any]:
    inner = function if isinstance(function, Function) else Function(function)
    outer = functools.update_wrapper(
        functools.partial(transform, inner, setting), inner, updated=()
    )
    return Function(outer, **inner._traces.options)


def _positions(argnums: Any) -> Any:
    try:
        return (
            tuple(map(operator.index, argnums)) if np.iterable(argnums) else operator.index(argnums)
        )
    except TypeError:
        raise InputError(f"argnums is a position or several, and not {argnums!r}.") from None


def _tracer() -> Tracer:
    tracer = current()
    assert tracer is not None
    return tracer


def _copied(x: Any) -> Any:
    """An array with a storage of its own, so that a write does not reach the caller's."""
    if type(x) is not TracedArray:
        return x
    value = x.read()
    return owning(x.tracer, value if is_symbolic(value) else np.copy(value), True, x.is_contiguous)


# Derivatives.


class _Linearization:
    """A function's result, with the symbols that it is to be differentiated by."""

    def __init__(
        self, function: Callable[..., Any], argnums: Any, arguments: Any, keywords: Any
    ) -> None:
        self.tracer = _tracer()
        arguments, keywords = trees.mapped(_copied, [[*arguments], keywords])
        positions = argnums if isinstance(argnums, tuple) else (argnums,)
        if not all(-len(arguments) <= each < len(arguments) for each in positions):
            raise InputError(
                f"argnums is {argnums}, and {len(arguments)} arguments came by position."
            )
        for position in {each % len(arguments) for each in positions}:
            arguments[position] = trees.mapped(self._variable, arguments[position])
        chosen = tuple(arguments[each] for each in positions)
        self.variables, self.structure = trees.flatten(
            chosen if positions is argnums else chosen[0]
        )
        self.xs: list[Symbol] = read(self.variables)
        self.tracer.differentiated.update(self.xs)
        try:
            self.result = function(*arguments, **keywords)
        finally:
            self.tracer.differentiated.difference_update(self.xs)
        leaves, self.result_structure = trees.flatten(self.result)
        self.ys = [self._real(y, "The result") for y in leaves]
        if not self.ys:
            raise InputError("The function returns nothing to differentiate.")

    def _variable(self, x: Any) -> Any:
        """A symbol of its own, so that no other use of the same value adds to its gradient."""
        symbol = IdentityOperator()(self._real(x, "An argument"))
        symbol.is_number = type(x) is float or (isinstance(x, Handle) and x.is_number)
        is_array = type(x) is TracedArray
        return owning(self.tracer, symbol, is_array, is_array and x.is_contiguous)

    def _real(self, x: Any, role: str) -> Symbol:
        if is_complex(x) or isinstance(x, str):
            raise InputError(f"{role} must be real to be differentiated: use .real, .imag or abs.")
        symbol: Any = self.tracer.lift(read(x))
        if not is_float(symbol.dtype):
            raise InputError(f"{role} must be floating to be differentiated, not {symbol.dtype}.")
        return symbol  # type: ignore[no-any-return]

    def like_arguments(self, derivatives: Sequence[Symbol]) -> Any:
        handles = (
            owning(self.tracer, g.astype(g.dtype), type(x) is TracedArray, is_c_ordered=True)
            for x, g in zip(self.variables, derivatives, strict=True)
        )
        return trees.unflatten(self.structure, handles)


def _value_and_gradient(function: Any, argnums: Any, /, *arguments: Any, **keywords: Any) -> Any:
    at = _Linearization(function, argnums, arguments, keywords)
    with at.tracer.recording():
        gradients = weighted_gradients([(y, ones_like(y)) for y in at.ys], at.xs)
    return at.result, at.like_arguments(gradients)


def _gradient(function: Any, argnums: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _value_and_gradient(function, argnums, *arguments, **keywords)[1]


def _jacobian(function: Any, argnums: Any, /, *arguments: Any, **keywords: Any) -> Any:
    at = _Linearization(function, argnums, arguments, keywords)
    with at.tracer.recording():
        blocks = [_derivatives(y, at.xs) for y in at.ys]
    return trees.unflatten(at.result_structure, map(at.like_arguments, blocks))


def _derivatives(y: Symbol, xs: list[Symbol]) -> list[Symbol]:
    """A gradient gives one row of a Jacobian, so a tall one is better taken by columns.

    The gradient is linear in the weights that it gives the elements of `y`. Its own gradient by
    those weights is therefore a column: forward mode, from two passes of reverse mode.
    """
    columns, rows = sum(x.spec.size for x in xs), y.spec.size
    if isinstance(columns, int) and (not isinstance(rows, int) or 4 * columns < rows):
        with contextlib.suppress(ModelError):  # a user's `backward` has no second derivative
            weights = IdentityOperator()(ones_like(y))
            slopes = weighted_gradients([(y, weights)], xs, Usage.UNKNOWN)
            turned = (_by_rows(slope, [weights])[0] for slope in slopes)
            return [
                block.transpose([*range(x.ndim, block.ndim), *range(x.ndim)]).astype(x.dtype)
                for x, block in zip(xs, turned, strict=True)
            ]
    return _by_rows(y, xs)


def _by_rows(y: Symbol, xs: list[Symbol]) -> list[Symbol]:
    def row(basis: Symbol) -> list[Symbol]:
        return weighted_gradients([(y, basis.reshape(y.lengths))], xs, Usage.UNKNOWN)

    stacks = vectorized(row, [creation.eye(y.size, dtype=y.dtype, like=y)])
    return [each.reshape([*y.lengths, *x.lengths]) for x, each in zip(xs, stacks, strict=True)]


# Mapping.


def _mapped(function: Any, in_axes: Any, /, *arguments: Any, **keywords: Any) -> Any:
    tracer, (leaves, structure) = _tracer(), trees.flatten((arguments, keywords))
    for_each = in_axes if isinstance(in_axes, Sequence | dict) else [in_axes] * len(arguments)
    axes = [*_axes_of(arguments, for_each)]
    if isinstance(in_axes, Sequence) and TracedArray in map(type, leaves[len(axes) :]):
        raise InputError("in_axes goes by position, so pass the arrays by position too.")
    axes += [in_axes] * (len(leaves) - len(axes))
    mapped = {
        index: tracer.lift(read(np.moveaxis(x, axis, 0) if x.ndim else x))
        for index, (x, axis) in enumerate(zip(leaves, axes, strict=True))
        if axis is not None and isinstance(x, np.ndarray)
    }
    if not mapped:
        raise InputError("vmap needs an array to map over.")
    ys: list[Any] = []
    shape: list[trees.Structure] = []

    def one_row(*formals: Symbol) -> list[Symbol]:
        parts = iter(formals)
        with body_of(tracer):
            rows = {i: owning(tracer, rebuilt(x, parts), False, True) for i, x in mapped.items()}
            given = [rows[i] if i in rows else _copied(x) for i, x in enumerate(leaves)]
            arguments, keywords = trees.unflatten(structure, given)
            results, outline = trees.flatten(function(*arguments, **keywords))
            ys[:], shape[:] = [tracer.lift(read(y)) for y in results], [outline]
        return flat(ys)

    with tracer.surroundings.around_body(function._function), tracer.recording():
        stacks = iter(vectorized(one_row, flat([*mapped.values()])))
    return trees.unflatten(shape[0], [owning(tracer, rebuilt(y, stacks), True, True) for y in ys])


def _axes_of(tree: Any, axes: Any) -> Iterator[int | None]:
    """The axis for each leaf of `tree`. `axes` is nested as it is, but may stop at any level."""
    if axes is None or not trees.is_container(axes):
        leaves = trees.flatten(tree)[0]
        if axes is not None and type(tree) is list and leaves and all(map(np.isscalar, leaves)):
            raise InputError("vmap maps over arrays: pass np.array(numbers), or None in in_axes.")
        yield from (axes for _ in leaves)
        return
    items, chosen = _by_key(tree) if trees.is_container(tree) else None, _by_key(axes)
    if items is None or items.keys() != chosen.keys():
        raise InputError(f"in_axes has {axes!r} for {trees.outline(trees.flatten(tree)[1])}.")
    for key, item in items.items():
        yield from _axes_of(item, chosen[key])


def _by_key(container: Any) -> dict[Any, Any]:
    keys, items = trees.contents(container)
    return dict(enumerate(items) if keys is None else zip(keys, items, strict=True))
