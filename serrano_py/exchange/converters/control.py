"""Operators with subgraphs."""

from serrano_py.core.errors import ModelError
from serrano_py.exchange.nodes import Converted, Node, converts
from serrano_py.graph.bodies import carve
from serrano_py.graph.control import IfOperator


@converts("If")
def _if(node: Node) -> Converted:
    predicate, branches = node.input(0), [node["then_branch"], node["else_branch"]]
    if any(len(branch.output) != len(node.proto.output) for branch in branches):
        raise ModelError("each branch must have as many outputs as the node.")
    known = predicate.known
    if known is not None and known.size == 1 and known.dtype != object:
        # Exporters choose by a shape between branches of which only one could be built.
        return node.scope.read_subgraph(branches[not known.item()], [])
    builders = [lambda proto=proto: node.scope.read_subgraph(proto, []) for proto in branches]
    bodies, captured = carve(node.graph, builders)
    return node.apply(IfOperator(*bodies), predicate, *captured)
