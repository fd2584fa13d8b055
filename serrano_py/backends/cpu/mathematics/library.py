"""The C library, one lane at a time, for the rare arguments that a vector form leaves out."""

from __future__ import annotations

from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import BOOL, FLOAT32


def patched(result: Value, is_rare: Value, name: str, *arguments: Value) -> Value:
    """`result`, but with the C function `name` of the `arguments` in the lanes that are rare."""
    fn, dtype, lanes = result.fn, result.dtype, result.lanes
    final = fn.variable(result)
    with fn.when(is_rare.any()):
        results, flags, *operands = map(_on_stack, (result, is_rare, *arguments))
        for lane in fn.range(0, lanes):
            with fn.when(flags[lane]):
                spelt = f"{name}f" if dtype == FLOAT32 else name
                results[lane] = fn.call_c(spelt, dtype, *(each[lane] for each in operands))
        final.value = results.load(lanes)
    return final.value


def in_every_lane(name: str, *arguments: Value) -> Value:
    first = arguments[0]
    return patched(first, first.fn.constant(True, BOOL, first.lanes), name, *arguments)


def _on_stack(vector: Value) -> Pointer:
    array = vector.fn.array(vector.lanes, vector.dtype)
    array.store(vector)
    return array
