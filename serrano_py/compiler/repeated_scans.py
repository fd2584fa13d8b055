"""Running a recurrence once, where two scans go through the same carried values.

The gradient of a scan repeats it, to stack the history that the reverse scan reads
(`graph/scan_gradients.py`). If the first scan is needed too, it may as well stack that history.

Which carried values are equal is found by optimistic value numbering. Those with the same initial
value are assumed to stay equal, and both bodies are numbered under that assumption. Values whose
successors then get different numbers are told apart, and so on until nothing changes. What is still
assumed then holds in every iteration, by induction.

The price is that the histories of all scans are in memory together.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from serrano_py.core import settings
from serrano_py.core.array_keys import array_key
from serrano_py.graph.bodies import Body
from serrano_py.graph.operation import Operation
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_determined
from serrano_py.plan.steps import is_late


def is_mergeable(op: ScanOperator) -> bool:
    """Whether its inputs decide its outputs, and it takes and gives numbers in rows of one shape.

    Strings and containers refer to other memory, so a stack of them has no place in the arena.
    """
    holds_references = any(is_late(x.dtype) for x in (*op.body.inputs, *op.body.outputs))
    return is_determined(op) and not (op.ragged or holds_references)


def merged(
    earlier: Operation, op: ScanOperator, inputs: Sequence[Symbol]
) -> tuple[ScanOperator, list[int]] | None:
    """A scan that does the work of both, and the index there of each output of `op`.

    None unless `earlier` already carries every value that `op` carries, and reads all its inputs.
    """
    first = earlier.operator
    assert isinstance(first, ScanOperator)
    sides = zip(op.split(inputs), first.split(earlier.inputs), strict=True)
    if op.reverse != first.reverse or not all({*own} <= {*known} for own, known in sides):
        return None
    known, own = _input_numbers([(first, earlier.inputs), (op, inputs)])
    if not {*own} <= {*known}:
        return None
    sources, body = [known.index(number) for number in own], first.body.copy()
    stacking = op.body.only(range(op.carried, len(op.body.outputs)))
    both = body.giving(stacking.inline(body.graph, [body.inputs[index] for index in sources]))
    whole = ScanOperator(both, first.carried, first.scanned, first.reverse, is_map=first.is_map)
    return whole, [*sources[: op.carried], *range(len(body.outputs), len(both.outputs))]


def _input_numbers(scans: Sequence[tuple[ScanOperator, Sequence[Symbol]]]) -> list[list[int]]:
    """A value number for each input of each body. Equal numbers mean equal in every iteration."""
    table: dict[Hashable, int] = {}
    numbers = [
        [_number(table, (role, id(x))) for role, xs in enumerate(op.split(inputs)) for x in xs]
        for op, inputs in scans
    ]
    classes = 0
    while classes < (classes := len({number for own in numbers for number in own})):
        for (op, _), own in zip(scans, numbers, strict=True):
            for index, following in enumerate(_output_numbers(op.body, own, table)[: op.carried]):
                own[index] = _number(table, (own[index], "then", following))
    return numbers


def _output_numbers(body: Body, inputs: Sequence[int], table: dict[Hashable, int]) -> list[int]:
    numbers = dict(zip(body.inputs, inputs, strict=True))

    def number_of(x: Symbol) -> int:
        if x not in numbers:
            assert x.array is not None
            numbers[x] = _number(table, array_key(x.array))
        return numbers[x]

    for each in body.operations:
        op = each.operator
        has_signature = settings.is_ours(type(op)) and not op._holds_graphs
        key = settings.signature_of(op) if has_signature else id(op), *map(number_of, each.inputs)
        numbers |= {y: _number(table, (key, index)) for index, y in enumerate(each.outputs)}
    return [*map(number_of, body.outputs)]


def _number(table: dict[Hashable, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))
