"""The settings of built-in operators, which are the arguments of their constructors.

Some settings may be symbols, as a reshape's shape is in most exported models. In a graph such a
setting holds `FED`, and its value is a trailing input of the node. It is filled in before
`infer` and `forward` are called, so those see numbers and sizes alone.

A setting that decides no shape, such as a seed, holds `OPERAND` instead. It is never filled in:
its value stays an ordinary input, which kernels read and no plan depends on.
"""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from serrano_py.core.assumptions import concrete
from serrano_py.core.dtypes import Array, DType
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Atom, Dim, Size, substitute
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import Tensor

if TYPE_CHECKING:
    from serrano_py.core.operator import Operator

AnyOperator = TypeVar("AnyOperator", bound="Operator")
Item = TypeVar("Item")
Result = TypeVar("Result", covariant=True)


class Marker(enum.Enum):
    FED = "fed"
    OPERAND = "operand"


FED, OPERAND = Marker.FED, Marker.OPERAND

# A function on arrays makes an operator and its signature in every call. So what checks a setting,
# or makes a key of it, first tries the types that nearly all settings have.
_INTEGERS = frozenset[type]({int, Size})
_EXACT_AS_IT_IS = _INTEGERS | {type(None)}


class Traced(Generic[Result]):
    """A stand-in for values: an operator that is called on one records itself, and does not run."""

    __slots__ = ()
    dtype: DType
    #: Whether it stands for a Python number, which takes the dtype of the tensor that it meets.
    is_number = False

    def record(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Result]:
        raise NotImplementedError


_registered: set[object] = set()


def register(kind: type) -> None:
    """Make a class of operators, and the methods that it defines, the library's own."""
    _registered.update([kind, *filter(inspect.isfunction, vars(kind).values())])


def is_ours(definition: Any) -> bool:
    """Whether a class or a method is the library's. A user's may have copied its name."""
    # A class is tried first, since failing to find an attribute on one is slow.
    return definition in _registered or getattr(definition, "__func__", None) in _registered


def is_builtin(op: Operator) -> bool:
    """Whether `op` computes by a `forward` of ours, about which the compiler may reason."""
    return is_ours(op.forward)


def has_our_gradient(op: Operator) -> bool:
    """Whether no code of a user's computes `op` or its gradient."""
    return all(map(is_ours, (op.forward, op.backward, op.gradient)))


def setting_names(kind: type) -> tuple[str, ...]:
    return _setting_names(kind)  # mypy does not take a class as the key of a cached function


@functools.lru_cache(maxsize=1024)
def _setting_names(kind: type) -> tuple[str, ...]:
    parameters = inspect.signature(next(filter(is_ours, kind.__mro__))).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def settings_of(op: Operator) -> dict[str, Any]:
    return {name: getattr(op, name) for name in setting_names(type(op))}


def replace(op: AnyOperator, **changes: Any) -> AnyOperator:
    """A copy of `op` with some attributes changed, as they are and unchecked."""
    twin = object.__new__(type(op))
    vars(twin).update(vars(op), **changes)
    return twin


def signature_of(op: Operator) -> tuple[Any, ...]:
    """What two built-in operators share exactly when they compute the same function."""
    kind: type = type(op)
    signature: tuple[Any, ...] = kind, op._input_type, op._output_type
    for name in _setting_names(kind):
        signature += (_exact(getattr(op, name)),)
    return signature


def _exact(value: Any) -> object:
    """`value` as a key that tells 0.0 from -0.0 and 1 from 1.0, and finds NaN again."""
    kind = type(value)
    if kind in _EXACT_AS_IT_IS:
        return value
    if kind is bool or kind is str:
        return kind, value
    if isinstance(value, tuple):
        return tuple(value if _holds_only(value, _EXACT_AS_IT_IS) else map(_exact, value))
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if hasattr(value, "forward"):
        # An operator may be a user's, with an `__eq__` of its own and no hash, as a dataclass has.
        # A bound method is compared and hashed by the identity of its object.
        return kind, value.forward
    return kind, value


def _holds_only(items: Iterable[Any], kinds: frozenset[type]) -> bool:
    return kinds.issuperset(map(type, items))


def fed_names(op: Operator) -> list[str]:
    return [name for name in op._symbolic_settings if getattr(op, name) is FED]


def data_and_fed(op: Operator, inputs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """A node's `inputs` in two parts: its data, and then a value for each of `fed_names`."""
    count = len(inputs) - len(fed_names(op))
    return inputs[:count], inputs[count:]


def with_fed_symbols(op: AnyOperator, inputs: Sequence[Item]) -> tuple[AnyOperator, list[Item]]:
    """`op` with its fed settings set to the last of a node's `inputs`, and the other inputs."""
    data, fed = data_and_fed(op, inputs)
    return replace(op, **dict(zip(fed_names(op), fed, strict=True))), list(data)


def fill(op: AnyOperator, values: Sequence[Array | TensorSpec]) -> AnyOperator:
    """`op` with its fed settings set to `values`. One that is not known yet stays a spec."""
    filled = {
        name: value if isinstance(value, TensorSpec) else plain(value)
        for name, value in zip(fed_names(op), values, strict=True)
    }
    return rebuild(op, filled)


def rebuild(op: AnyOperator, changes: Mapping[str, Any]) -> AnyOperator:
    """A copy of `op` with other settings, which its constructor checks."""
    kind = next(filter(is_ours, type(op).__mro__))
    fresh = kind(**{name: changes.get(name, getattr(op, name)) for name in setting_names(kind)})
    return replace(op, **settings_of(fresh))


def with_sizes(op: AnyOperator, values: Mapping[Atom, int]) -> AnyOperator:
    """`op` with numbers for the sizes in its settings."""

    def bound(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(bound, value))
        return substitute(value, values) if isinstance(value, Size) else value

    return replace(op, **{name: bound(value) for name, value in settings_of(op).items()})


def plain(array: Array) -> Any:
    """A scalar as a Python number, and anything else as a flat tuple of them."""
    return array.item() if array.ndim == 0 else tuple(array.ravel().tolist())


def is_pending(value: Any) -> bool:
    """Whether a setting stands for a value that the graph will supply."""
    return isinstance(value, (Marker, Traced, TensorSpec))


def integer(value: Any, name: str) -> Any:
    """The setting `name` as an int, unless it is symbolic."""
    if type(value) in _INTEGERS or is_pending(value):
        return value
    if isinstance(value, tuple) and len(value) == 1:
        return integer(value[0], name)
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, not {value!r}.") from None


def integers(value: Any, name: str) -> Any:
    """The setting `name` as a tuple of ints, unless it is absent or symbolic."""
    kind = type(value)
    if kind is int:
        return (value,)
    if (kind is tuple or kind is list) and _holds_only(value, _INTEGERS):
        return tuple(value)
    if value is None or is_pending(value):
        return value
    if isinstance(value, np.ndarray | Tensor):
        value = plain(np.asarray(value))
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(item if isinstance(item, str) else integer(item, name) for item in items)


def number(value: Any, name: str) -> Any:
    """The setting `name` as a Python number, unless it is symbolic."""
    if type(value) is float or type(value) is Size or is_pending(value):
        return value
    array = np.asarray(value)
    if array.size != 1 or not isinstance(item := array.item(), int | float | Size):
        raise InputError(f"{name} must be a number, not {value!r}.")
    return item


def one_of(value: Any, name: str, *choices: Any) -> Any:
    if value not in choices:
        raise InputError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def axis_in(axis: Dim, rank: int) -> int:
    """`axis` counted from the front."""
    index = concrete(axis)
    if index is None or not -rank <= index < rank:
        raise InputError(f"there is no axis {axis} in a tensor of rank {rank}.")
    return index % rank


def axes_in(axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
    found = tuple(axis_in(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise InputError(f"the axes {tuple(axes)} name one axis twice.")
    return found


def length_of(setting: Any) -> int:
    """How many numbers a setting holds, even if they are not known yet."""
    if isinstance(setting, tuple):
        return len(setting)
    length = concrete(getattr(setting, "spec", setting).size)
    if length is None:
        raise InputError("the rank of the result depends on data, which is not supported.")
    return length


def holds_sizes(op: Operator) -> bool:
    """Whether any setting of `op` is a size, which has a value only during a run."""
    values = [value if type(value) is tuple else (value,) for value in settings_of(op).values()]
    return any(isinstance(item, Size) for value in values for item in value)
