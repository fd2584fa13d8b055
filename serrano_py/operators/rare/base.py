"""What the operators that mirror one ONNX operator share."""

from typing import Any

from serrano_py.core.assumptions import fits, show
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim
from serrano_py.core.specs import TensorSpec


class RareOperator(Operator):
    """The ONNX operator that its kind names, which is all that reading and saving need to know.

    Each setting has the name of one of that operator's attributes or inputs, and its own inputs are
    the others, in order.
    """


def check_shape(x: TensorSpec, name: str, *wanted: Dim | None) -> None:
    """Refuse an input of another shape. None stands for any length."""
    if x.ndim != len(wanted) or not all(
        length is None or fits(dim, length) for dim, length in zip(x.dims, wanted, strict=True)
    ):
        lengths = ", ".join("any" if length is None else show(length) for length in wanted)
        raise InputError(f"{name} must have the shape ({lengths}), not {show(x.dims)}.")


def one_of(value: Any, name: str, *choices: Any) -> Any:
    if value not in choices:
        raise InputError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
