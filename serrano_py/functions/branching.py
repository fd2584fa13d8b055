"""Choices of which only the chosen side runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from serrano_py.core.annotations import T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.functions.logic import logical_or
from serrano_py.graph.control import choose
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.lengths import OpenAxis
from serrano_py.operators.random import drawing_in
from serrano_py.scalar.expression import Scalar
from serrano_py.tracing.control import branched
from serrano_py.tracing.handles import Handle
from serrano_py.tracing.values import is_symbolic

Branch = Callable[[], TensorLike[T]]
BranchOfSeveral = Callable[[], tuple[TensorLike[T], ...]]

#: More branches than this are halved, since files and Python's stack limit how deep conds nest.
_LONGEST_CHAIN = 16


@overload
def cond(
    predicate: TensorLike[T], if_true: BranchOfSeveral[T], if_false: BranchOfSeveral[T]
) -> tuple[T, ...]: ...
@overload
def cond(predicate: TensorLike[T], if_true: Branch[T], if_false: Branch[T]) -> T: ...
def cond(predicate: Any, if_true: Branch[Any], if_false: Branch[Any]) -> Any:
    """What `if_true()` builds if the predicate, one value, is nonzero; else what `if_false()` does.

    Both return a symbol, or a tuple of them, of the same dtypes and ranks. Only the nodes of the
    chosen one run, and gradients flow through it.
    """
    if not callable(if_true) or not callable(if_false):
        raise InputError("cond: each branch is a callable that takes nothing, such as lambda: x.")
    if isinstance(predicate, Scalar):
        raise InputError("A formula cannot use F.cond, which is not elementwise: use F.where.")
    if isinstance(predicate, Handle) and is_symbolic(flag := predicate.read()):
        return branched(predicate.tracer, flag, if_true, if_false)
    if isinstance(predicate, Symbol | OpenAxis):
        flag = predicate.length if isinstance(predicate, OpenAxis) else predicate
        with drawing_in(flag.graph):
            return choose(flag, if_true, if_false)
    if (value := as_array(predicate)).size != 1:
        raise InputError(f"cond: the predicate must be one value, not {value.shape}.")
    return if_true() if value.item() else if_false()


@overload
def case(
    branches: Sequence[tuple[TensorLike[T], BranchOfSeveral[T]]], default: BranchOfSeveral[T]
) -> tuple[T, ...]: ...
@overload
def case(branches: Sequence[tuple[TensorLike[T], Branch[T]]], default: Branch[T]) -> T: ...
def case(branches: Sequence[tuple[Any, Branch[Any]]], default: Branch[Any]) -> Any:
    """The branch of the first pair of (predicate, branch) whose predicate holds, or `default`."""
    if not callable(default):
        raise InputError("case: the default is a callable that takes nothing, such as lambda: x.")
    if not branches:
        return default()
    if len(branches) > _LONGEST_CHAIN:
        early, late = branches[: len(branches) // 2], branches[len(branches) // 2 :]
        is_early = functools.reduce(logical_or, (predicate for predicate, _ in early))
        return cond(is_early, lambda: case(early[:-1], early[-1][1]), lambda: case(late, default))
    (predicate, branch), *others = branches
    return cond(predicate, branch, lambda: case(others, default))
