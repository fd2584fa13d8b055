"""Operators on sequences and optionals. They exist for ONNX files, and have no gradients."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from serrano_py.core.containers import ContainerSpec, MapSpec, boxed
from serrano_py.core.dtypes import BOOL, INT64, Array, as_element_type
from serrano_py.core.errors import InputError
from serrano_py.core.inference import spec_of
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.indexing import check_indices
from serrano_py.scalar.numpy_form import out_of_range


def _sequence(spec: TensorSpec) -> ContainerSpec:
    if not isinstance(spec, ContainerSpec) or not spec.is_sequence or isinstance(spec, MapSpec):
        raise InputError(f"takes a sequence, not {spec}.")
    return spec


def _items(array: Array) -> tuple[Array, ...]:
    items: tuple[Array, ...] | None = array.item().value
    if items is None:
        raise InputError("its optional input has no value.")
    return items


def _checked_position(position: Array, length: int, last: int) -> int:
    if position.size != 1:
        raise InputError(f"a position is one integer, not {position.shape}.")
    if not -length <= (index := int(position.item())) <= last:
        raise InputError(out_of_range(index, length))
    return index + length if index < 0 else index


def _ranked(spec: ContainerSpec, rank: int | None = None) -> int:
    rank = spec.rank if rank is None else rank
    if rank is None:
        raise InputError("the model does not declare the rank of these tensors, which is needed.")
    return rank


def _of_rank(array: Array, rank: int) -> Array:
    if array.ndim != rank:
        raise InputError(f"expected a tensor of rank {rank} here, and found {array.shape}.")
    return array


class Boxing(Operator):
    """An operator whose result is a container. `contents` copies what it takes from tensors."""

    _takes_strings = True

    def contents(self, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Array) -> list[Array]:
        (spec,) = self.infer(*map(spec_of, inputs))
        assert isinstance(spec, ContainerSpec)
        return [boxed(self.contents(*inputs), spec)]


class EmptyOperator(Boxing):
    """A sequence without tensors, or an optional without a value."""

    def __init__(
        self,
        dtype: Any,
        rank: int | None,
        is_sequence: bool,
        is_optional: bool,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.dtype, self.rank = as_element_type(dtype), rank
        self.is_sequence, self.is_optional = is_sequence, is_optional

    def infer(self) -> list[TensorSpec]:
        return [ContainerSpec(self.dtype, self.rank, self.is_sequence, self.is_optional)]

    def contents(self) -> Any:
        return None if self.is_optional else ()


class SequenceConstructOperator(Boxing):
    def infer(self, first: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        if any(other.dtype != first.dtype for other in others):
            raise InputError("the tensors of a sequence have one dtype.")
        return [ContainerSpec(as_element_type(first.dtype), first.ndim, True, False)]

    def contents(self, *tensors: Array) -> Any:
        return tuple(tensor.copy() for tensor in tensors)


class SequenceInsertOperator(Boxing):
    def infer(
        self, sequence: TensorSpec, x: TensorSpec, position: TensorSpec | None = None
    ) -> list[TensorSpec]:
        spec = _sequence(sequence)
        if x.dtype != spec.element:
            raise InputError(f"cannot put {x.dtype} in a sequence of {spec.element}.")
        if position is not None:
            check_indices(position)
        return [
            ContainerSpec(spec.element, x.ndim if spec.rank is None else spec.rank, True, False)
        ]

    def contents(self, sequence: Array, x: Array, position: Array | None = None) -> Any:
        items = _items(sequence)
        index = (
            len(items) if position is None else _checked_position(position, len(items), len(items))
        )
        return *items[:index], x.copy(), *items[index:]


class SequenceEraseOperator(Boxing):
    def infer(self, sequence: TensorSpec, position: TensorSpec | None = None) -> list[TensorSpec]:
        if position is not None:
            check_indices(position)
        return [_sequence(sequence)]

    def contents(self, sequence: Array, position: Array | None = None) -> Any:
        items = _items(sequence)
        index = _checked_position(
            np.array(-1) if position is None else position, len(items), len(items) - 1
        )
        return items[:index] + items[index + 1 :]


class SplitToSequenceOperator(Boxing):
    """x in pieces of the given lengths, or of one given length; by default, of length 1."""

    def __init__(self, axis: int, keepdims: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis, self.keepdims = integer(axis, "axis"), bool(keepdims)

    def infer(self, x: TensorSpec, split: TensorSpec | None = None) -> list[TensorSpec]:
        axis_in(self.axis, x.ndim)
        if split is not None:
            check_indices(split)
        return [ContainerSpec(x.dtype, x.ndim - (split is None and not self.keepdims), True, False)]

    def contents(self, x: Array, split: Array | None = None) -> Any:
        length, sizes = x.shape[self.axis], np.array(1) if split is None else split
        if sizes.ndim == 0 and sizes > 0:
            sizes = np.diff([*range(0, length, int(sizes)), length])
        if sizes.ndim != 1 or (sizes < 0).any() or sizes.sum() != length:
            raise InputError(f"cannot split a length of {length} into {sizes.tolist()}.")
        pieces = np.split(x, np.cumsum(sizes), self.axis)[:-1]
        drop = split is None and not self.keepdims
        return tuple((piece.squeeze(self.axis) if drop else piece).copy() for piece in pieces)


class OptionalOperator(Boxing):
    """An optional that has the input as its value."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if isinstance(x, ContainerSpec):
            return [ContainerSpec(x.element, x.rank, x.is_sequence, True)]
        return [ContainerSpec(x.dtype, x.ndim, False, True)]

    def contents(self, x: Array) -> Any:
        return x.item().value if x.dtype == object else x.copy()


class OptionalGetElementOperator(Operator):
    def infer(self, optional: ContainerSpec) -> list[TensorSpec]:
        if optional.is_sequence:
            return [ContainerSpec(optional.element, optional.rank, True, False)]
        return [unknown(_ranked(optional), optional.element)]

    def forward(self, optional: Array) -> list[Array]:
        value: Any = _items(optional)
        (spec,) = self.infer(optional.item().spec)
        return [
            boxed(value, spec) if isinstance(spec, ContainerSpec) else _of_rank(value, spec.ndim)
        ]


class OptionalHasElementOperator(Operator):
    def infer(self, optional: ContainerSpec) -> list[TensorSpec]:
        return [TensorSpec((), BOOL)]

    def forward(self, optional: Array) -> list[Array]:
        return [np.array(optional.item().value is not None)]


class SequenceLengthOperator(Operator):
    def infer(self, sequence: TensorSpec) -> list[TensorSpec]:
        _sequence(sequence)
        return [TensorSpec((), INT64)]

    def forward(self, sequence: Array) -> list[Array]:
        return [np.array(len(_items(sequence)))]


class SequenceAtOperator(Operator):
    """The tensor at a position, which must have the given rank."""

    def __init__(self, rank: int | None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.rank = rank

    def infer(self, sequence: TensorSpec, position: TensorSpec) -> list[TensorSpec]:
        check_indices(position)
        spec = _sequence(sequence)
        return [unknown(_ranked(spec, self.rank), spec.element)]

    def forward(self, sequence: Array, position: Array) -> list[Array]:
        items, rank = _items(sequence), _ranked(sequence.item().spec, self.rank)
        return [_of_rank(items[_checked_position(position, len(items), len(items) - 1)], rank)]


class ConcatFromSequenceOperator(Operator):
    """The tensors, which must have the given rank, joined along an axis or stacked on a new one."""

    def __init__(
        self, axis: int, new_axis: bool, rank: int | None, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.axis, self.new_axis, self.rank = integer(axis, "axis"), bool(new_axis), rank

    def infer(self, sequence: TensorSpec) -> list[TensorSpec]:
        spec = _sequence(sequence)
        axis_in(self.axis, rank := _ranked(spec, self.rank) + self.new_axis)
        return [unknown(rank, spec.element)]

    def forward(self, sequence: Array) -> list[Array]:
        rank = _ranked(sequence.item().spec, self.rank)
        items = [_of_rank(item, rank) for item in _items(sequence)]
        try:
            return [(np.stack if self.new_axis else np.concatenate)(items, self.axis)]
        except ValueError:
            raise InputError(f"cannot join {[item.shape for item in items]}.") from None
