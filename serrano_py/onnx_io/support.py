"""Deciding, before anything is built, whether all of a model is supported."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable

import onnx

from serrano_py.core.errors import ModelError
from serrano_py.core.lazy import import_all
from serrano_py.onnx_io import families
from serrano_py.onnx_io.descriptions import DOMAIN
from serrano_py.onnx_io.families import common
from serrano_py.onnx_io.nodes import (
    CONVERTERS,
    DEFAULT_DOMAINS,
    ML,
    OpId,
    Opsets,
    id_of,
    name_of,
    nested_nodes,
    schema_of,
)

OLDEST_OPSET = 7
#: Subgraphs and function calls within each other.
MOST_NESTING = 32
#: Nodes once every function is inlined. GPT-2 as exported has 2,351.
MOST_NODES = 500_000


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto], outer: Opsets | None = None) -> Opsets:
    """A domain that is not imported has its version in `outer`, or else the newest."""
    imports = list(imports)
    if not imports and outer is None:
        raise ModelError("it names no opset: it is truncated, or not an ONNX model.")
    newest = Opsets(onnx.defs.onnx_opset_version(), onnx.defs.onnx_ml_opset_version())

    def version_of(*domains: str) -> int:
        versions = [each.version for each in imports if each.domain in domains]
        version: int = max(versions, default=(outer or newest).of(domains[0]))
        name = f"{domains[0]} opset {version}".lstrip()
        if version > (last := newest.of(domains[0])):
            raise ModelError(f"its {name} is newer than {last}: upgrade the onnx package.")
        if version < 1:
            raise ModelError(f"its {name} does not exist.")
        return version

    return Opsets(version_of(*DEFAULT_DOMAINS), version_of(ML))


def is_supported(op_id: OpId, opset: int) -> bool:
    """Whether we have a converter for the operator, or the standard has a body to inline."""
    if op_id not in common.OPERATORS:
        import_all(families)
    if (schema := schema_of(op_id, opset)) is None:
        return False
    if op_id[0]:
        return op_id in CONVERTERS
    if opset < OLDEST_OPSET:  # only an operator that has not changed since can be read
        oldest = schema_of(op_id, OLDEST_OPSET)
        if oldest is None or oldest.whole.since_version != schema.whole.since_version:
            return False
    has_body = schema.whole.has_function or schema.whole.has_context_dependent_function
    return op_id in CONVERTERS or bool(has_body)


def refuse_unsupported(model: onnx.ModelProto, opsets: Opsets, provided: Container[OpId]) -> None:
    """One error that names every operator which is not supported; or one for a limit."""
    unknown, opset = unsupported(model, opsets, provided), opsets.default
    if unknown:
        names = ", ".join(map(repr, unknown))
        age = f" (the oldest that is fully supported is {OLDEST_OPSET})" * (opset < OLDEST_OPSET)
        key = "::".join(str(part) for part in next(iter(unknown.values())) if part)
        raise ModelError(
            f"these operators of opset {opset}{age} are not supported: {names}."
            f" To supply your own, pass load operators={{{key!r}: ...}}."
        )


def unsupported(
    model: onnx.ModelProto, opsets: Opsets, provided: Container[OpId] = ()
) -> dict[str, OpId]:
    """The unsupported operators, by name. It also counts the nodes after inlining.

    Each function is counted once, so a model that would expand beyond bounds fails quickly.
    """
    local = {(f.domain, f.name, f.overload): f for f in model.functions}
    unknown: dict[str, OpId] = {}
    sizes: dict[tuple[str, str, str], int] = {}
    supports = functools.cache(is_supported)

    def measure(nodes: Iterable[onnx.NodeProto], versions: Opsets, depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nested_nodes(nodes):
            key, op_id = (node.domain, node.op_type, node.overload), id_of(node)
            if node.domain == DOMAIN or op_id in provided:
                pass
            elif (function := local.get(key)) is not None:
                if key not in sizes:
                    sizes[key] = measure(
                        function.node, opsets_of(function.opset_import, opsets), depth + 1
                    )
                total += sizes[key]
            elif not supports(op_id, versions.of(node.domain)):
                unknown[name_of(node)] = op_id
            check_size(total := total + 1)
        return total

    measure(model.graph.node, opsets, 0)
    return dict(sorted(unknown.items()))


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ModelError(f"its functions and subgraphs nest more than {MOST_NESTING} deep.")


def check_size(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise ModelError(f"it expands to more than {MOST_NODES:,} nodes.")
