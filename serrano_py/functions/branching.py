"""Choices of which only the chosen side runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.core.tensor import as_array
from serrano_py.functions.logic import logical_or

Branch = Callable[[], Any]

#: More branches than this are halved, since files and Python's stack limit how deep conds nest.
_LONGEST_CHAIN = 16


def cond(predicate: Any, if_true: Branch, if_false: Branch) -> Any:
    """What `if_true()` builds if the predicate, one value, is nonzero; else what `if_false()` does.

    Both return a symbol, or a tuple of them, of the same dtypes and ranks. Only the nodes of the
    chosen one run, and gradients flow through it.
    """
    if not callable(if_true) or not callable(if_false):
        raise InputError("cond: each branch is a callable that takes nothing, such as lambda: x.")
    if isinstance(predicate, Traced):
        return engine().choose(predicate, if_true, if_false)
    if (value := as_array(predicate)).size != 1:
        raise InputError(f"cond: the predicate must be one value, not {value.shape}.")
    return if_true() if value.item() else if_false()


def case(branches: Sequence[tuple[Any, Branch]], default: Branch) -> Any:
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
