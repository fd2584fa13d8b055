"""Deciding, before anything is built, whether all of a model is supported."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from serrano_py.core.errors import ModelError
from serrano_py.exchange import converters as converters
from serrano_py.exchange.descriptions import DOMAIN
from serrano_py.exchange.nodes import CONVERTERS, nested_nodes, signature_of

OLDEST_OPSET = 7
DEFAULT_DOMAINS = ("", "ai.onnx")


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int | None = None) -> int:
    """The version of the default domain."""
    imports, newest = list(imports), onnx.defs.onnx_opset_version()
    if not imports and default is None:
        raise ModelError("it names no opset: it is truncated, or not an ONNX model.")
    versions = [each.version for each in imports if each.domain in DEFAULT_DOMAINS]
    version: int = max(versions, default=default or newest)
    if version > newest:
        raise ModelError(f"its opset {version} is newer than {newest}: upgrade the onnx package.")
    if version < 1:
        raise ModelError(f"its opset {version} does not exist.")
    return version


def is_supported(op_type: str, opset: int) -> bool:
    """Whether we have a converter for the operator, or its schema has a body to inline."""
    signature = signature_of(op_type, opset)
    if signature is None:
        return False
    if opset < OLDEST_OPSET:  # only an operator that has not changed since can be read
        oldest = signature_of(op_type, OLDEST_OPSET)
        if oldest is None or oldest.schema.since_version != signature.schema.since_version:
            return False
    schema = signature.schema
    return op_type in CONVERTERS or bool(
        schema.has_function or schema.has_context_dependent_function
    )


def refuse_unsupported(model: onnx.ModelProto, opset: int) -> None:
    """One error that names every operator which is not supported."""
    local = {(function.domain, function.name): function for function in model.functions}
    unknown, called = set(), set()
    pending = [(model.graph.node, opset)]
    while pending:
        nodes, version = pending.pop()
        for node in nested_nodes(nodes):
            key = node.domain, node.op_type
            if node.domain == DOMAIN or key in called:
                continue
            if key in local:
                called.add(key)
                overloads = (f for f in model.functions if (f.domain, f.name) == key)
                pending += [(f.node, opset_of(f.opset_import, opset)) for f in overloads]
            elif node.domain not in DEFAULT_DOMAINS:
                unknown.add(f"{node.domain!s}.{node.op_type!s}")
            elif not is_supported(node.op_type, version):
                unknown.add(str(node.op_type))
    if unknown:
        names = ", ".join(map(repr, sorted(unknown)))
        age = f" (the oldest that is fully supported is {OLDEST_OPSET})" * (opset < OLDEST_OPSET)
        raise ModelError(f"these operators of opset {opset}{age} are not supported: {names}.")
