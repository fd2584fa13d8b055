"""Which operators of a list read what others write: as inputs, or by their tensors' memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from serrano_py.core.chains import sources_of
from serrano_py.core.device_arrays import Data, DeviceArray
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.inference import title
from serrano_py.core.operator import Operator, supplied_outputs
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.tensor import as_data


class Link(NamedTuple):
    """The input at `position` is written by the operator `writer`, which may be the reader."""

    position: int
    writer: int
    #: Which of the writer's outputs it is, unless it only overlaps one.
    output: int | None


class Dependencies:
    def __init__(self, operators: Sequence[ComputableOperator]) -> None:
        self._operators = operators
        numbers = {id(op): index for index, op in enumerate(operators)}
        #: For each operator: its inputs that are operators, by position, with their indices in the
        #: list.
        self.sources = [
            {
                position: (numbers[id(source.operator)], source)
                for position, source in sources_of(op)
            }
            for op in operators
        ]
        reads = [
            {
                position: as_data(x)
                for position, x in enumerate(op.input_tensors)
                if position not in sources
            }
            for op, sources in zip(operators, self.sources, strict=True)
        ]
        #: The bytes that each reads, as far as that is known, for a measure of its work.
        self.sizes = [1 + sum(x.nbytes for x in arrays.values()) for arrays in reads]
        writes = [[as_data(y) for y in op.output_tensors] for op in operators]
        region = _regions(
            [array for arrays in (*map(dict.values, reads), *writes) for array in arrays]
        )
        self._written: dict[int, list[tuple[Data, int, int]]] = defaultdict(list)
        for index, arrays in enumerate(writes):
            for output, array in enumerate(arrays):
                self._written[region[id(array)]].append((array, index, output))
        # An earlier result stays as it is, so a view of one depends on nothing.
        in_place = [not isinstance(op, Operator) or supplied_outputs(op) for op in operators]
        self.links = [
            [
                Link(position, writer, output if array is other else None)
                for position, array in arrays.items()
                for other, writer, output in self._written[region[id(array)]]
                if array is other or (in_place[writer] and _overlap(array, other))
            ]
            for arrays in reads
        ]

    def writers_for(self, reader: int) -> set[int]:
        by_memory = {link.writer for link in self.links[reader]} - {reader}
        return by_memory.union(writer for writer, _ in self.sources[reader].values())

    def overwrites_input(self, index: int) -> bool:
        return any(link.writer == index for link in self.links[index])

    def check_writes(self, computed: Collection[int]) -> None:
        """Refuse a list in which two of the `computed` operators write the same memory."""
        operators = self._operators
        if len({id(operators[index]) for index in computed}) < len(computed):
            raise InputError("An operator is in the list twice, and would write its outputs twice.")
        for region in self._written.values():
            writes = [(array, index) for array, index, _ in region if index in computed]
            for (a, first), (b, second) in itertools.combinations(writes, 2):
                if _overlap(a, b):
                    names = f"{title(operators[first])} and {title(operators[second])}"
                    raise InputError(f"{names} write one tensor.")


def _regions(arrays: Sequence[Data]) -> dict[int, int]:
    """A number for each array, by its id. Arrays with different numbers share no memory.

    By address, because two imports of one DLPack tensor have no base in common.
    """
    regions, number, end = {}, 0, 0
    for (low, high), identity in sorted(
        (byte_bounds(_footprint(array)), id(array)) for array in arrays
    ):
        number += low >= end
        regions[identity], end = number, max(end, high, low + 1)
    return regions


def _overlap(a: Data, b: Data) -> bool:
    return a is b or bool(np.shares_memory(_footprint(a), _footprint(b)))


def _footprint(data: Data) -> Array:
    """The host and its GPUs have one address space between them."""
    return data.footprint() if isinstance(data, DeviceArray) else data
