"""A graph as a standard ONNX model, which we read back as the same graph.

A node that ONNX has is written as such. Any other calls a function of standard nodes, for other
runtimes, and carries a description of our operator, for us.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import onnx

from serrano_py.core import settings
from serrano_py.core.errors import ModelError
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import ControlFlow, IfOperator
from serrano_py.graph.deferred import DeferredOperator
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.onnx_io.contrib import CONTRIB, CONTRIB_VERSION
from serrano_py.onnx_io.descriptions import ATTRIBUTE, DOMAIN, describe, op_type_of
from serrano_py.onnx_io.families.control import scan_attributes
from serrano_py.onnx_io.nodes import ML, nested_nodes
from serrano_py.onnx_io.notes import FORMAT_VERSION, Notes
from serrano_py.onnx_io.protos import Spelt, spell, storable
from serrano_py.onnx_io.small_totals import is_small_total, with_wide_terms
from serrano_py.onnx_io.writer import (
    IR_VERSION,
    ML_OPSET,
    OPSET,
    tensor_proto,
    type_code,
    type_proto,
)

#: The bytes from which a constant of a branch or a loop is an initializer of the main graph. As a
#: node it would be copied with each message around it, and could not go to a data file.
_SMALLEST_HOISTED = 1 << 16


def export(graph: Graph) -> tuple[onnx.ModelProto, dict[str, Symbol]]:
    """The model without its initializers, and the symbols that hold those, by name."""
    return _Exporter(graph).model()


def _value_info(name: str, spec: TensorSpec) -> onnx.ValueInfoProto:
    return onnx.helper.make_value_info(name, type_proto(spec))


class _Exporter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions: dict[bytes, onnx.FunctionProto] = {}
        self._kinds: Counter[str] = Counter()
        self._spelt: dict[Any, Spelt] = {}
        self._hoisted: dict[str, Symbol] = {}

    def model(self) -> tuple[onnx.ModelProto, dict[str, Symbol]]:
        graph = self._graph
        roots = [*graph.outputs.values(), *graph.assignments.values()]
        operations = ancestors(roots)
        read = [
            *graph.parameters.values(),
            *graph.defaults.values(),
            *roots,
            *(x for each in operations for x in each.inputs),
        ]
        names = {x: x.name for x in (*read, *graph.inputs.values())}
        names |= {y: y.name for operation in operations for y in operation.outputs}
        used = set(read)
        nodes = [node for each in operations for node in self._nodes(each, names, each.name, used)]
        aliases = [name for name, y in graph.outputs.items() if name != y.name]
        nodes += [onnx.helper.make_node("Identity", [graph[name].name], [name]) for name in aliases]
        inputs, outputs = (
            [_value_info(name, x.spec) for name, x in named.items()]
            for named in (graph.inputs | graph.defaults, graph.outputs)
        )
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes, "main", inputs, outputs),
            ir_version=IR_VERSION,
            producer_name="serrano_py",
            opset_imports=_opsets(chain(nodes, *(f.node for f in self._functions.values()))),
            functions=list(self._functions.values()),
        )
        model.MergeFromString(graph.header)
        Notes(
            {name: w.trainable for name, w in graph.parameters.items()},
            {target.name: value.name for target, value in graph.assignments.items()},
            aliases,
            graph.seed,
            graph.entropy,
            graph.draws.count,
            list(graph.streams.items()),
            graph.strict_axes,
            (graph.seed is None and graph.draws.offset) or 0,
        ).write_into(model)
        return model, {x.name: x for x in read if x.stored is not None} | self._hoisted

    def _nodes(
        self, operation: Operation, names: dict[Symbol, str], name: str, read: set[Symbol]
    ) -> Iterator[onnx.NodeProto]:
        inputs, outputs = ([names[x] for x in xs] for xs in (operation.inputs, operation.outputs))
        if isinstance(deferred := operation.operator, DeferredOperator):
            if not deferred.is_one_body:
                raise ModelError(
                    f"the rank of {operation.name!r} depends on the shapes that are fed."
                )
            inner = self._subgraph(deferred.likeliest, inputs, name)
            yield from inner.node
            for result, output in zip(inner.output, outputs, strict=True):
                yield onnx.helper.make_node("Identity", [result.name], [output])
            return
        if isinstance(flow := operation.operator, ControlFlow):
            # Drop the stacked random draws that no gradient reads, or other runtimes would store
            # them for every iteration.
            unread = [i for i, y in enumerate(operation.outputs) if y not in read]
            if smaller := flow.without_answers(unread):
                flow, outputs = smaller[0], [outputs[index] for index in smaller[1]]
            yield from self._control_flow(operation, flow, inputs, outputs, name)
            return
        op = storable(operation.operator, [x.dtype for x in operation.inputs])
        operands = list(operation.inputs)
        if is_small_total(op, operands):
            op, operands[0] = with_wide_terms(op, operands[0])
            terms, inputs[0] = inputs[0], self._fresh(f"{name}.terms")
            to = type_code(operands[0].dtype)
            yield onnx.helper.make_node("Cast", [terms], inputs[:1], to=to)
        spelt = self._spell(op, operands)
        if not (spelt.is_standard or op._is_read_from_its_parts):
            function = self._function(op_type_of(op), len(inputs), spelt)
            described = {ATTRIBUTE: describe(op)}
            yield onnx.helper.make_node(function, inputs, outputs, name, domain=DOMAIN, **described)
            return
        actual = {f"x{index}": x for index, x in enumerate(inputs)} | {"": ""}
        actual |= dict(zip(spelt.outputs, outputs, strict=True))
        actual |= {node.output[0]: self._fresh(f"{name}.setting") for node in spelt.nodes[:-1]}
        for template in spelt.nodes:
            node = copy.copy(template)
            node.input[:], node.output[:] = (
                [actual[x] for x in xs] for xs in (template.input, template.output)
            )
            node.name = name if template is spelt.nodes[-1] else ""
            yield node

    def _spell(self, op: Any, inputs: Sequence[Symbol]) -> Spelt:
        _, fed = settings.data_and_fed(op, inputs)
        known = [x.known.tobytes() if x.known is not None else None for x in fed]
        key = (settings.signature_of(op), op._follows_onnx, *(x.spec for x in inputs), *known)
        if key not in self._spelt:
            self._spelt[key] = spell(op, [x.spec for x in inputs], inputs)
        return self._spelt[key]

    def _function(self, kind: str, count: int, spelt: Spelt) -> str:
        """The name of a function with this body, which equal nodes share."""
        outputs = [f"y{index}" for index in range(len(spelt.outputs))]
        copies = [
            onnx.helper.make_node("Identity", [x], [y])
            for x, y in zip(spelt.outputs, outputs, strict=True)
        ]
        stem = re.sub(r"\W", "_", kind, flags=re.ASCII)
        inputs, nodes = [f"x{index}" for index in range(count)], [*spelt.nodes, *copies]
        function = onnx.helper.make_function(
            DOMAIN, stem, inputs, outputs, nodes, _opsets(nodes), [ATTRIBUTE]
        )
        if self._functions.setdefault(key := function.SerializeToString(), function) is function:
            function.name = f"{stem}.{self._kinds[stem]}" if self._kinds[stem] else stem
            self._kinds[stem] += 1
        return self._functions[key].name

    def _control_flow(
        self,
        operation: Operation,
        op: ControlFlow,
        inputs: list[str],
        outputs: list[str],
        name: str,
    ) -> Iterator[onnx.NodeProto]:
        own = len(inputs) - op.captured_count
        graphs = [self._subgraph(body, inputs[own:], name) for body in op.bodies]
        given = inputs[:own]
        if isinstance(op, ScanOperator):
            attributes = scan_attributes(op)
            yield onnx.helper.make_node("Scan", given, outputs, name, body=graphs[0], **attributes)
            return
        if not isinstance(op, IfOperator):
            yield onnx.helper.make_node("Loop", given, outputs, name, body=graphs[0])
            return
        if operation.inputs[0].dtype != bool:
            given = [self._fresh(f"{name}.predicate")]
            yield onnx.helper.make_node("Cast", inputs[:1], given, to=onnx.TensorProto.BOOL)
        yield onnx.helper.make_node(
            "If", given, outputs, name, then_branch=graphs[0], else_branch=graphs[1]
        )

    def _subgraph(self, body: Body, captured: list[str], prefix: str) -> onnx.GraphProto:
        """ONNX wants each name once in the whole file, so those inside get a prefix."""
        formals = body.inputs[: len(body.inputs) - len(captured)]
        names = dict(zip(body.inputs[len(formals) :], captured, strict=True))
        used = [x for each in body.operations for x in (*each.inputs, *each.outputs)]
        for x in (*formals, *used, *body.outputs):
            if x not in names:
                names[x] = self._fresh(f"{prefix}/{x.name}")
        nodes = []
        for x, name in names.items():
            if x.role is not Role.CONSTANT or x.array is None:
                continue
            if x.array.nbytes >= _SMALLEST_HOISTED:
                self._hoisted[name] = x
            else:
                value = tensor_proto(x.array, name)
                nodes.append(onnx.helper.make_node("Constant", [], [name], value=value))
        read = {*body.outputs, *(x for each in body.operations for x in each.inputs)}
        for each in body.operations:
            nodes += self._nodes(each, names, self._fresh(f"{prefix}/{each.name}.node"), read)
        results = [self._fresh(f"{prefix}/result") for _ in body.outputs]
        nodes += [
            onnx.helper.make_node("Identity", [names[y]], [r])
            for y, r in zip(body.outputs, results, strict=True)
        ]
        outputs = [
            _value_info(r, y.spec.with_dims([None] * y.ndim))
            for y, r in zip(body.outputs, results, strict=True)
        ]
        return onnx.helper.make_graph(
            nodes, prefix, [_value_info(names[x], x.spec) for x in formals], outputs
        )

    def _fresh(self, stem: str) -> str:
        return self._graph.fresh_name(stem)


def _opsets(nodes: Iterable[onnx.NodeProto]) -> list[onnx.OperatorSetIdProto]:
    versions = {"": OPSET, ML: ML_OPSET, DOMAIN: FORMAT_VERSION, CONTRIB: CONTRIB_VERSION}
    used = {"", *(node.domain for node in nested_nodes(nodes))}
    return [onnx.helper.make_opsetid(*each) for each in versions.items() if each[0] in used]
