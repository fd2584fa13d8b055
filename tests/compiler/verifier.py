"""What must hold after each pass of the compiler. Each plan and body in a test is checked."""

from collections import defaultdict

from serrano_py.compiler import lowering, planner
from serrano_py.compiler.fused import Fused
from serrano_py.compiler.in_place import stored_inputs
from serrano_py.compiler.primitives import Category, category_of
from serrano_py.core import inference, settings
from serrano_py.core.dtypes import widened
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.values import is_pure
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.plan.steps import Home


def verify_trace(trace, operations):
    """Each node is a primitive, with no setting left to fill in and the types that it infers."""
    for operation in operations:
        op = operation.operator
        assert all(
            x.operation.position < operation.position for x in operation.inputs if x.operation
        )
        if operation in trace.as_written or not is_pure(op):
            continue
        category = category_of(op)
        assert category is not None, f"{op} is no primitive"
        assert not settings.fed_names(op) and op.output_type is None, op
        if category is Category.FORMULA:
            assert type(op) is FormulaOperator and op.shape is not None, op
            assert [root.dtype for root in op.roots] == [y.dtype for y in operation.outputs]
        elif category is Category.KERNEL:
            inputs = [x.spec for x in operation.inputs]
            if type(op) in (
                MatMulOperator,
                CorrelateOperator,
            ):  # which sum narrow factors in float32
                inputs = [TensorSpec(x.dims, widened(x.dtype)) for x in inputs]
            specs = inference.infer(op, inputs, [None] * 99)
            assert [(s.ndim, s.dtype) for s in specs] == [
                (y.ndim, y.dtype) for y in operation.outputs
            ]


def verify_fusion(operations, kept, nodes):
    """Each node is computed once, after what it reads, and what is needed is stored."""
    members = [member for node in nodes for member in node.members]
    assert len(members) == len(operations) and set(members) == set(operations)
    missing = {y for operation in operations for y in operation.outputs}
    for node in nodes:
        is_fused = node.parts or isinstance(node.operator, FormulaOperator | Fused)
        assert is_fused or len(node.members) == 1, node
        assert missing.isdisjoint(stored_inputs(node)), node
        missing.difference_update(node.outputs)
    assert missing.isdisjoint(kept)


def verify_steps(steps):
    """Each buffer has one writer, which comes before its readers. Constants have none."""
    writers = {}
    for index, step in enumerate(steps):
        assert step.launches, step.label
        for buffer in step.writes:
            assert writers.setdefault(buffer, index) == index and buffer.expr is None
    for index, step in enumerate(steps):
        assert all(writers.get(buffer, index) <= index for buffer in step.buffers), step.label
    return writers


def verify_plan(plan):
    """A step waits only for earlier steps: for the last writer of each buffer that it uses, and for
    all that have used one which it overwrites."""
    writers, users = verify_steps(plan.steps), defaultdict(set)
    for index, step in enumerate(plan.steps):
        assert all(before < index for before in step.after), step.label
        for buffer in step.buffers:
            if buffer.home in (Home.ARENA, Home.RESULT):
                assert writers[buffer] in {index, *step.after}, step.label
        for buffer in step.overwrites:
            assert buffer.home in (Home.ARENA, Home.RESULT) and users.pop(buffer) <= step.after
            writers[buffer] = index
        for buffer in step.buffers:
            users[buffer].add(index)
    assert all(view.buffer.home in (Home.RESULT, Home.LATE) for view in plan.results.values())


def install(monkeypatch):
    fuse, add_trace, make = lowering.fuse, lowering.Lowering.add_trace, planner.Plan

    def verified_fuse(trace, operations, kept, backend):
        verify_trace(trace, operations)
        nodes = fuse(trace, operations, kept, backend)
        verify_fusion(operations, kept, nodes)
        return nodes

    def verified_lowering(self, results):
        add_trace(self, results)
        verify_steps(self.steps)

    def verified_plan(*arguments):
        verify_plan(plan := make(*arguments))
        return plan

    monkeypatch.setattr(lowering, "fuse", verified_fuse)
    monkeypatch.setattr(lowering.Lowering, "add_trace", verified_lowering)
    monkeypatch.setattr(planner, "Plan", verified_plan)
