"""The table from NumPy's functions to ours, and how a call's arguments reach one of ours.

Ours has the leading parameters of NumPy's, under the same names, and its annotations say what
happens to each argument. A `Symbol` may be given as an array, a list or a number, and is lifted
into the graph. A `Literal` lists what is supported, and `None` is a placeholder, as for `out`.

A call with a complex argument or `dtype` goes to a rule in `complexes/`, which makes real calls.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.core.inference import blaming
from serrano_py.core.settings import Traced, one_of
from serrano_py.numpy_api.operands import (
    graph_among,
    holds_symbols,
    is_complex,
    is_complex_dtype,
    lift,
)

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

Function = TypeVar("Function", bound=Callable[..., Any])

TABLE: dict[Callable[..., Any], Callable[..., Any]] = {}


class Call(NamedTuple):
    """A call of one of our functions that involves complex numbers."""

    function: Callable[..., Any]
    graph: Graph
    bound: inspect.BoundArguments

    @property
    def names(self) -> list[str]:
        return [*self.bound.signature.parameters]

    def get(self, name: str, default: Any = None) -> Any:
        return self.bound.arguments.get(name, default)

    def again(self, **changes: Any) -> Any:
        """The same call, with these arguments replaced."""
        bound = self.bound.signature.bind_partial()
        bound.arguments.update(self.bound.arguments | changes)
        return self.function(*bound.args, **bound.kwargs)

    def on_reals(self, **changes: Any) -> Any:
        """The same call, with real arguments in place of all that may be complex."""
        for key, value in (self.bound.arguments | changes).items():
            if _involves_complex({key: value}):
                raise InputError(f"{key} cannot be complex here: take .real or abs.")
        return self.again(**changes)


Rule: TypeAlias = Callable[[Call], Any]
#: By the first of a function's synonyms.
COMPLEX_RULES: dict[Callable[..., Any], Rule] = {}


def complex_rule(*originals: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Enter what each of `originals` does with complex numbers."""

    def enter(rule: Rule) -> Rule:
        COMPLEX_RULES.update(dict.fromkeys(originals, rule))
        return rule

    return enter


def _involves_complex(arguments: Mapping[str, Any]) -> bool:
    return any(map(is_complex, arguments.values())) or is_complex_dtype(arguments.get("dtype"))


def implements(
    *originals: Callable[..., Any], takes_complex: bool = False
) -> Callable[[Function], Function]:
    """Enter a function in the table for each of `originals`, which are synonyms.

    One that `takes_complex` numbers itself needs no rule for them.
    """

    def enter(function: Function) -> Function:
        signature, name = inspect.signature(function), name_of(originals[0])

        @functools.wraps(function)
        def checked(*arguments: Any, **options: Any) -> Any:
            with blaming(name):
                bound = _bind(signature, originals[0], arguments, options)
                graph, hints = graph_among([*arguments, *options.values()]), hints_of(function)
                needs_rule = not takes_complex and _involves_complex(bound.arguments)
                if needs_rule and originals[0] not in COMPLEX_RULES:
                    raise real_only()
                for key, value in bound.arguments.items():
                    is_many = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
                    hint = Sequence[hints[key]] if is_many else hints[key]  # type: ignore[valid-type]
                    bound.arguments[key] = _converted(graph, key, value, hint)
                if needs_rule:
                    return COMPLEX_RULES[originals[0]](Call(checked, graph, bound))
                return function(*bound.args, **bound.kwargs)

        TABLE.update(dict.fromkeys(originals, checked))
        return typing.cast(Function, checked)

    return enter


def call(
    original: Callable[..., Any], like: Symbol, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """What NumPy's function gives. `like` is the symbol that NumPy has handed the call to."""
    if (ours := TABLE.get(original)) is None:
        raise unsupported(name_of(original))
    return ours(*arguments, **options, **({"like": like} if creates(ours) else {}))


def creates(ours: Callable[..., Any]) -> bool:
    """Whether it makes an array from no other, and so learns of the graph from `like`."""
    return "like" in ours.__annotations__


def name_of(original: Callable[..., Any]) -> str:
    if isinstance(ufunc := getattr(original, "__self__", None), np.ufunc):
        return f"{name_of(ufunc)}.{original.__name__}"
    if isinstance(original, np.ufunc) and getattr(np, original.__name__, None) is not original:
        return original.__name__  # another library's
    module = getattr(original, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np', 1)}.{original.__name__}"


def unsupported(name: str) -> InputError:
    return InputError(
        f"{name} does not take symbols: docs/numpy.md lists what does, and an sr.Operator of your"
        " own can call anything on arrays."
    )


def real_only() -> InputError:
    return InputError("takes no complex numbers in a graph: use .real, .imag or abs.")


def unsupported_keyword(key: str) -> InputError:
    advice = " A symbol is never written to: use the result, as in `a = a + x` for `a += x`."
    return InputError(f"{key}= is not supported on symbols.{advice * (key == 'out')}")


@functools.cache
def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function, localns={"Symbol": Traced})


def _bind(
    signature: inspect.Signature,
    original: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> inspect.BoundArguments:
    for key in options.keys() - signature.parameters.keys():
        if not _is_default(original, key, options[key]):
            raise unsupported_keyword(key)
    known = {key: value for key, value in options.items() if key in signature.parameters}
    try:
        return signature.bind(*arguments, **known)
    except TypeError as error:
        raise InputError(
            f"{error}: on symbols it takes {', '.join(signature.parameters)}."
        ) from None


def _is_default(original: Callable[..., Any], key: str, value: Any) -> bool:
    try:
        default = inspect.signature(original).parameters[key].default
    except (KeyError, ValueError):  # before NumPy 2.4, a function in C has no signature
        return key in ("out", "device") and value is None
    return type(value) is type(default) and bool(value == default)


def _converted(graph: Graph, key: str, value: Any, hint: Any) -> Any:
    if hint is NoneType and value is not None:
        raise unsupported_keyword(key)
    if typing.get_origin(hint) is Literal:
        return one_of(value, key, *typing.get_args(hint))
    if hint == Sequence[Traced]:  # type: ignore[type-arg]
        return [_as_array(graph, item) for item in value]
    if hint is Traced or (hint == Traced | None and value is not None):
        return _as_array(graph, value)
    return value


def _as_array(graph: Graph, value: Any) -> Any:
    """Where NumPy takes an array, a length is an int64, and no longer adapts as a number does."""
    if not is_complex(value):
        value = lift(graph, value)
    elif not isinstance(value, Traced):  # a complex one is lifted by its rule
        return value if holds_symbols(value) else np.asanyarray(value)
    return value.astype(value.dtype)
