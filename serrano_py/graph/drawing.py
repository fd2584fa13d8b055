"""A graph as Graphviz text, and as a picture."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from serrano_py.core.errors import InputError
from serrano_py.core.text import printable

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol

#: With more than this many boxes of a kind, a picture is slow to lay out and too large to read.
MAX_NODES = 100
_LONGEST_LINE = 60

_INPUT = 'shape=ellipse, fillcolor="#dbeafe"'
_PARAMETER = 'shape=note, fillcolor="#fef3c7"'
_OPERATION = 'shape=box, fillcolor="#f3f4f6"'
_OUTPUT = 'shape=ellipse, fillcolor="#dcfce7"'


class _Box(NamedTuple):
    name: str
    #: Its lines after the name. The first says what kind of thing it is.
    details: Sequence[str]
    reads: Sequence[Symbol] = ()
    gives: Sequence[Symbol] = ()


def to_dot(graph: Graph, max_nodes: int | None) -> str:
    if max_nodes is not None and not (isinstance(max_nodes, int) and max_nodes > 0):
        raise InputError(f"max_nodes is a whole number above 0, or None, not {max_nodes!r}.")
    most = math.inf if max_nodes is None else max_nodes
    # In a summary, the arrows from the parameters would cross everything else.
    is_whole = max(len(graph.operations), len(graph.parameters)) <= most
    parameters = graph.parameters if is_whole else {}
    fed = {name: x for name, x in (graph.inputs | graph.defaults).items() if name not in parameters}
    results = [_Box(name, ["output", _type_of(y)], [y]) for name, y in graph.outputs.items()]
    results += [_Box(x.name, ["assignment"], [y]) for x, y in graph.assignments.items()]
    by_style = {
        _INPUT: [_Box(name, ["input", _type_of(x)], (), [x]) for name, x in fed.items()],
        _PARAMETER: [_Box(name, [_type_of(w)], (), [w]) for name, w in parameters.items()],
        _OPERATION: [_box_of(operation) for operation in graph.operations],
        _OUTPUT: results,
    }
    boxes = [(box, style) for style, each in by_style.items() for box in _summary(each, most)]
    return "\n".join(["digraph {", *(f"  {line}" for line in _statements(boxes)), "}\n"])


def to_svg(graph: Graph) -> str | None:
    """None without Graphviz, so that a notebook shows the text instead."""
    try:
        import graphviz  # noqa: PLC0415
    except ImportError:
        return None
    try:
        return str(graphviz.pipe_string("dot", "svg", to_dot(graph, MAX_NODES), encoding="utf-8"))
    except graphviz.ExecutableNotFound:
        return None


def _type_of(x: Symbol) -> str:
    return f"{x.dtype} ({', '.join('?' if n is None else str(n) for n in x.spec.shape)})"


def _box_of(operation: Operation) -> _Box:
    types = [_type_of(y) for y in operation.outputs]
    details = [operation.operator._operator_kind, *(types if len(types) < 4 else [])]
    return _Box(operation.name, details, operation.inputs, operation.outputs)


def _summary(boxes: list[_Box], most: float) -> list[_Box]:
    """Merge `boxes` down to at most `most`. Only neighbours merge, so no cycle appears."""
    if len(boxes) <= most:
        return boxes
    # Exporters name a node by the path of its module, which is then the unit to show.
    for depth in range(max(box.name.count("/") for box in boxes), 0, -1):
        if 2 < len(modules := _by_path(boxes, depth)) <= most:
            return [_merged(module) for module in modules]
    size = math.ceil(len(boxes) / most)
    return [_merged(boxes[start : start + size]) for start in range(0, len(boxes), size)]


def _by_path(boxes: list[_Box], depth: int) -> list[list[_Box]]:
    runs = itertools.groupby(boxes, lambda box: box.name.split("/")[:-1][:depth])
    return [list(run) for _, run in runs]


def _merged(boxes: list[_Box]) -> _Box:
    if len(boxes) == 1:
        return boxes[0]
    kinds = Counter(box.details[0] for box in boxes).most_common()
    counts = textwrap.shorten(", ".join(f"{n} {kind}" for kind, n in kinds), _LONGEST_LINE)
    return _Box(
        boxes[0].name,
        [f"to {boxes[-1].name}", f"{len(boxes)} nodes", counts],
        [x for box in boxes for x in box.reads],
        [y for box in boxes for y in box.gives],
    )


def _statements(boxes: list[tuple[_Box, str]]) -> Iterator[str]:
    """The DOT statements. A box's ID is its number, so a user's name appears only in a label."""
    yield 'node [style=filled, fontname="sans-serif", fontsize=10];'
    sources = {y: number for number, (box, _) in enumerate(boxes) for y in box.gives}
    for number, (box, style) in enumerate(boxes):
        lines = box.details if box.name == box.details[0] else [box.name, *box.details]
        label = r"\n".join(map(_escaped, lines))
        yield f'{number} [label="{label}", {style}];'
        for source in sorted({sources[x] for x in box.reads if x in sources} - {number}):
            yield f"{source} -> {number};"


def _escaped(text: str) -> str:
    """In a label, Graphviz gives a meaning to backslashes and to HTML's entities."""
    text = printable(text)
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 3]}...{text[-_LONGEST_LINE * 2 // 3 :]}"
    return text.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;")
