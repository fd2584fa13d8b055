"""`serrano inspect`: what a file holds, and what would be made of it."""

from __future__ import annotations

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx

from serrano_py.cli.tables import counted, print_heading, print_table, shape_text
from serrano_py.compiler.planner import make_plan
from serrano_py.core.dtypes import dtype_name
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.text import printable
from serrano_py.generation.decoders import kv_cache_names
from serrano_py.graph.graph import Graph
from serrano_py.models.requests import Request, program_for
from serrano_py.models.state import check_pair
from serrano_py.onnx_io.files import dtype_of, opened
from serrano_py.onnx_io.nodes import name_of, nested_nodes
from serrano_py.onnx_io.notes import header_of, metadata_in
from serrano_py.onnx_io.reader import reading
from serrano_py.onnx_io.support import opsets_of, unsupported
from serrano_py.onnx_io.types import map_spec, type_of
from serrano_py.plan.misses import Miss
from serrano_py.plan.plan import Plan
from serrano_py.plan.segment import CompileOptions
from serrano_py.plan.steps import PythonLaunch, Step

_LARGEST = 5
_LONGEST_TEXT = 72


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list every parameter, step and node")
    parser.add_argument(
        "--carry",
        nargs=2,
        action="append",
        default=[],
        metavar=("INPUT", "OUTPUT"),
        help="plan for a state that carries this pair, and not a KV cache; may be repeated",
    )


def inspect(options: argparse.Namespace) -> None:
    """Show a model's inputs, outputs, operators and weights, what is fused, and what is not."""
    # From the file's own words, since a model that cannot be loaded has no graph.
    with opened(options.model) as file:
        model = file.proto
        opsets = opsets_of(model.opset_import)
        missing = unsupported(model, opsets)
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unnamed exporter"
    print(printable(f"{options.model}: opset {opsets.default}, written by {producer}"))
    stored = {tensor.name for tensor in model.graph.initializer}
    print_table("Inputs", [_declared(x) for x in model.graph.input if x.name not in stored])
    print_table("Outputs", map(_declared, model.graph.output))
    if metadata := metadata_in(header_of(model)):
        print_table("Metadata", [(k, _shortened(v, options.all)) for k, v in metadata.items()])
    _print_operators(model.graph.node, missing)
    _print_types(model.graph.initializer)
    if missing:
        rows = [(t.name, shape_text(t.dims), math.prod(t.dims)) for t in model.graph.initializer]
        _print_largest("Initializers", rows, options.all)
        print_heading(f"No plan, because these are unsupported: {', '.join(missing)}")
        print("  sr.load takes your own, as operators=.")
        return
    with reading(options.model) as graph:
        _print_parameters(graph, options.all)
        _print_plan(graph, _carry(graph, options.carry), options.all)


def _declared(value: onnx.ValueInfoProto) -> tuple[str, str]:
    try:
        if (maps := map_spec(value.type, "it")) is not None:
            return value.name, repr(maps).strip("<>")
        dtype, shape, is_sequence, is_optional = type_of(value.type, "it")
    except ModelError as error:
        return value.name, str(error)
    wrapping = "optional " * is_optional + "sequence of " * is_sequence
    return value.name, f"{wrapping}{dtype_name(dtype)} {'' if shape is None else shape_text(shape)}"


def _print_operators(nodes: Iterable[onnx.NodeProto], missing: Collection[str]) -> None:
    counts = Counter(map(name_of, nested_nodes(nodes)))
    print_table(
        f"Operators: {counted(counts.total(), 'node')} of {counted(len(counts), 'kind')}",
        [(kind, count, "unsupported" * (kind in missing)) for kind, count in counts.most_common()],
    )


def _shortened(text: str, in_full: bool) -> str:
    return text if in_full or len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def _print_types(tensors: Iterable[onnx.TensorProto]) -> None:
    """By the file's types, in which 4-bit weights may be packed two to a uint8."""
    counts, numbers = Counter[str](), Counter[str]()
    for tensor in tensors:
        try:
            name = dtype_name(dtype_of(tensor.data_type, tensor.name))
        except ModelError:
            name = "unsupported"
        counts[name] += 1
        numbers[name] += math.prod(tensor.dims)
    if counts:
        rows = [(name, counts[name], total) for name, total in numbers.most_common()]
        print_table("Weights", [("type", "tensors", "numbers"), *rows])


def _print_parameters(graph: Graph, in_full: bool) -> None:
    rows = [
        (name, f"{w.dtype} {shape_text(w.shape)}{', not trainable' * (not w.trainable)}", a.size)
        for name, w in graph.parameters.items()
        if (a := w.array) is not None
    ]
    _print_largest("Parameters", rows, in_full)


def _print_largest(title: str, rows: list[tuple[str, str, int]], in_full: bool) -> None:
    total = f"{counted(sum(row[2] for row in rows), 'number')} in {counted(len(rows), 'tensor')}"
    if in_full or len(rows) <= _LARGEST:
        print_table(f"{title}: {total}", rows)
    else:
        largest = sorted(rows, key=lambda row: -row[2])[:_LARGEST]
        print_table(f"{title}: {total}, of which the largest are", largest)


def _carry(graph: Graph, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """What a state would carry: the `pairs`, or else a decoder's KV cache, as `Generator` does."""
    for name, output in pairs:
        check_pair(graph.inputs, graph.outputs, name, output)
    cache = {x: y for x, y in kv_cache_names(graph.inputs).items() if y in graph.outputs}
    return dict(pairs) or cache


def _print_plan(graph: Graph, carry: Mapping[str, str], in_full: bool) -> None:
    try:
        plans = program_for(graph, Request(carry=tuple(carry.items()))).plans
        plan = plans.plan(None)
    except InputError as error:
        print_heading(f"No plan for guessed sizes, so the first run makes one: {error}")
        return
    title = f"Plan: {counted(len(plan.steps), 'step')}"
    if carry:
        title += f", with {len(plan.growths)} of {counted(len(carry), 'state')} growing in place"
    if plan.rest is not None:
        title += f", and {counted(len(plan.rest.operations), 'node')} left until data gives a shape"
    if in_full:
        rows = [(step.kind, _runner(step), ", ".join(step.nodes)) for step in plan.steps]
        print_table(title, [("kind", "runs as", "nodes"), *rows])
    else:
        print_table(title, [("steps", "kind", "runs as", "fuses"), *_alike(plan.steps, graph)])
    if plans.switches:
        names = ", ".join(x.name for x in plans.switches.feeds)
        print_heading(f"A run gets a plan with no step for the branches that these decide: {names}")
    _print_misses(_misses_from(plan, plans.options), in_full)


def _misses_from(plan: Plan, options: CompileOptions) -> list[Miss]:
    """Those of `plan` and of the segments after it, which are planned for guessed sizes too."""
    misses = dict.fromkeys(plan.misses)
    while (rest := plan.rest) is not None:
        try:
            plan = make_plan(rest, options, plan.backend, None)
        except InputError as error:
            left = counted(len(rest.operations), "node")
            print_heading(f"The last {left} cannot be planned for guessed sizes: {error}")
            break
        misses |= dict.fromkeys(plan.misses)
    return list(misses)


def _print_misses(misses: Sequence[Miss], in_full: bool) -> None:
    """A row for all the nodes that miss one path for one reason."""
    groups = defaultdict[tuple[str, str], list[str]](list)
    for path, reason, node in misses:
        groups[path, reason].append(node)
    rows = [
        (len(nodes), path, f"{reason} ({_listed(nodes, in_full)})")
        for (path, reason), nodes in groups.items()
    ]
    if rows:
        print_table("Missed speed paths", [("nodes", "path", "why"), *rows])


def _listed(names: Sequence[str], in_full: bool) -> str:
    return ", ".join(names) if in_full or len(names) == 1 else f"{names[0]}, ..."


def _alike(steps: Sequence[Step], graph: Graph) -> list[tuple[int, str, str, str]]:
    """A row for all the steps that hold the same operators."""
    kinds = {each.name: each.operator._operator_kind for each in graph.operations}
    groups: Counter[tuple[str, str, str]] = Counter()
    for step in steps:
        held = Counter(kinds.get(name, step.kind) for name in step.nodes)
        parts = [kind if count == 1 else f"{count} {kind}" for kind, count in held.items()]
        groups[step.kind, _runner(step), ", ".join(parts) if held.total() > 1 else ""] += 1
    return [(count, *group) for group, count in groups.most_common()]


def _runner(step: Step) -> str:
    for launch in step.launches:
        if isinstance(launch, PythonLaunch):
            return "Python" if launch.failure is None else f"Python: {launch.failure}"
    return "kernel" if step.launches else "view"
