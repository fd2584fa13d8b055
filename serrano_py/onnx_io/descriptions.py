"""An operator as JSON, which is how a file says exactly which of ours a node is.

All of it is the file format: the operator's name in `names.py`, its settings under the names of its
constructor's arguments, the order of a named tuple's fields, and the names of primitives.
"""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from serrano_py import onnx_io
from serrano_py.core import inference, settings
from serrano_py.core.dtypes import as_dtype
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator, label_of
from serrano_py.core.settings import FED, OPERAND
from serrano_py.operators.elementwise import NamedFormulaOperator
from serrano_py.operators.random import RandomOperator
from serrano_py.scalar import expression, primitives
from serrano_py.scalar.expression import Scalar

DOMAIN = "serrano_py"
ATTRIBUTE = "operator"

_UNARY = expression.FUNCTIONS | expression.ROUNDINGS | {"negative", "abs", "signbit"}
_BINARY = expression.COMPARISONS | {
    "add", "subtract", "multiply", "divide", "remainder", "power", "maximum", "minimum",
    "and", "or", "xor", "shift_left", "shift_right",
}  # fmt: skip


def op_type_of(op: Operator) -> str:
    """What a node that describes `op` is called. Only people and other runtimes read it."""
    is_users = isinstance(op, NamedFormulaOperator)
    return op._operator_kind if is_users else _name_of(op).replace("Operator", "")


def describe(op: Operator) -> str:
    return json.dumps(_encode(op), allow_nan=False, separators=(",", ":"))


def described(text: bytes | str) -> Operator:
    try:
        op = _decode(json.loads(text))
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError(f"its description of an operator is damaged: {error!r}") from None
    if not isinstance(op, Operator):
        raise ModelError("its description of an operator is damaged.")
    return op


def _encode(value: Any) -> Any:
    match value:
        case Operator():
            return _encode_operator(value)
        case Scalar():
            return {"formula": _encode_formula(value)}
        case np.ndarray() | np.generic():
            data = np.asarray(value, value.dtype.newbyteorder("<")).tobytes().hex()
            return {"array": data, "dtype": value.dtype.name, "shape": value.shape}
        case np.dtype():
            return {"dtype": value.name}
        case tuple():
            return [_encode(item) for item in value]
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | int() | float() | str():
            return value
    if value is FED:
        return {"fed": True}
    if value is OPERAND:
        return {"operand": True}
    raise ModelError(f"a setting such as {value!r} cannot be saved.")


def _name_of(op: Operator) -> str:
    if (name := onnx_io.names.NAMES.get(type(op))) is None:
        why = "has no ONNX form" if settings.is_ours(type(op)) else "is Python code"
        raise ModelError(f"{inference.title(op)} {why}, which a file cannot hold.")
    return name


def _encode_operator(op: Operator) -> dict[str, Any]:
    options = {
        "operator_label": label_of(op),
        "input_type": op.input_type,
        "output_type": op.output_type,
    }
    given = settings.settings_of(op) | {k: v for k, v in options.items() if v is not None}
    record = {"class": _name_of(op), "settings": {k: _encode(v) for k, v in given.items()}}
    has_stream = isinstance(op, RandomOperator) and op.stream is not None
    return record | {"stream": getattr(op, "stream", None)} if has_stream else record


def _encode_formula(root: Scalar) -> list[Any]:
    """Each part as [primitive, the indices of its arguments, dtype, detail]."""
    indices = {part: index for index, part in enumerate(expression.ordered([root]))}
    return [
        [part.primitive, [indices[arg] for arg in part.args], part.dtype.name, _encode(part.detail)]
        for part in indices
    ]


def _decode(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_decode, value))
        case {"class": name, "settings": given}:
            if (kind := onnx_io.names.OPERATORS.get(name)) is None:
                raise ModelError(
                    f"it has the operator {name!r}, which this release of serrano_py lacks."
                )
            op = kind(**{key: _decode(item) for key, item in given.items()})
            return settings.replace(op, stream=int(value["stream"])) if "stream" in value else op
        case {"formula": rows}:
            parts: list[Scalar] = []
            for primitive, indices, dtype, detail in rows:
                parts.append(_part(primitive, [parts[p] for p in indices], dtype, _decode(detail)))
            return parts[-1]
        case {"array": data, "dtype": dtype, "shape": shape}:
            stored = np.frombuffer(bytes.fromhex(data), as_dtype(dtype).newbyteorder("<"))
            return stored.astype(as_dtype(dtype)).reshape(shape)[()]
        case {"dtype": dtype}:
            return as_dtype(dtype)
        case {"float": text}:
            return float(text)
        case {"fed": True}:
            return FED
        case {"operand": True}:
            return OPERAND
        case dict():
            raise ValueError(f"unknown kind of setting {sorted(value)}")
    return value


def _part(primitive: str, args: list[Scalar], dtype: str, detail: Any) -> Scalar:
    """Rebuild a part with the checked constructors: a kernel is generated from this file data."""
    if primitive in _UNARY:
        return expression.unary(primitive, *args)
    if primitive in _BINARY:
        return expression.binary(primitive, *args)
    match primitive, args:
        case "argument", [] if isinstance(detail, int) and detail >= 0:
            return expression.argument(detail, as_dtype(dtype))
        case "constant", [] if isinstance(detail, np.generic):
            return expression.constant(detail, as_dtype(dtype))
        case "cast", [x]:
            return expression.cast(x, as_dtype(dtype))
        case "where", [condition, a, b]:
            return expression.where(condition, a, b)
        case "checked_index", [index, length]:
            return primitives.checked_index(index, length)
        case "guided", [result, *inputs] if len(detail) == len(inputs):
            return expression.node("guided", tuple(args), result.dtype, detail)
    raise ValueError(f"unknown primitive {primitive!r}")
