"""Nodes that the user reads, with the functions given to `load` as `operators=`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Operator, label_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import DEFAULT_DOMAINS, OpId, plain_attribute

if TYPE_CHECKING:
    from serrano_py.onnx_io.scopes import Scope

#: Takes a node's attributes as keywords, and returns an operator or any function of symbols.
OperatorFactory: TypeAlias = Callable[..., Callable[..., Any]]
Factories: TypeAlias = Mapping[OpId, OperatorFactory]


def factories_of(operators: Mapping[str, OperatorFactory] | None) -> Factories:
    if not isinstance(operators, Mapping | None):
        raise InputError(f"operators must map names to functions, not be {operators!r}.")
    factories = {}
    for key, factory in (operators or {}).items():
        if not isinstance(key, str):
            raise InputError(f"A key of operators is like 'my.domain::Blur' or 'Erf', not {key!r}.")
        if isinstance(factory, Operator) or not callable(factory):
            raise InputError(
                f"operators[{key!r}] must take a node's attributes and return an operator,"
                f" as an operator's class does, and is {factory!r}."
            )
        domain, _, op_type = key.rpartition("::")
        factories["" if domain in DEFAULT_DOMAINS else domain, op_type] = factory
    return factories


def custom_results(
    scope: Scope, proto: onnx.NodeProto, inputs: Sequence[Symbol | None], factory: OperatorFactory
) -> list[Symbol | None]:
    """An input that is absent before one that is present is passed as None."""
    attributes = {
        each.name: plain_attribute(scope.file, onnx.helper.get_attribute_value(each))
        for each in proto.attribute
    }
    _check_call(factory, f"the attributes {sorted(attributes)}", **attributes)
    function = factory(**attributes)
    if not callable(function):
        raise ModelError(f"its entry in operators= returned {function!r}, which is no function.")
    count = max((index + 1 for index, x in enumerate(inputs) if x is not None), default=0)
    if isinstance(function, Operator):
        if any(x is None for x in inputs[:count]):
            raise ModelError("omits an input, which only a function of symbols can take, as None.")
        name = label_of(function) or proto.name or None
        return list(scope.graph.apply(function, inputs[:count], name))
    _check_call(function, f"{count} input{'s' * (count != 1)}", *inputs[:count])
    results = function(*inputs[:count])
    listed = results if isinstance(results, list | tuple) else [results]
    return [None if y is None else scope.graph.lift(y) for y in listed]


def _check_call(function: Callable[..., Any], given: str, /, *args: Any, **kwargs: Any) -> None:
    """Before the call, so that a TypeError from within the user's code comes out as itself."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(f"its entry in operators= cannot take {given}: {error}.") from None
    except ValueError:  # a function of C that states no signature
        return
