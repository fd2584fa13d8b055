"""The launches that call an operator's `forward`, and guesses of what they cost.

The runtime goes by a plan's cost when it decides whether the caller's own thread may walk it.
"""

from __future__ import annotations

from serrano_py.core import inference, settings
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim
from serrano_py.graph.control import ControlFlow, all_operations
from serrano_py.graph.values import is_pure
from serrano_py.plan.steps import Home, PythonLaunch, View, is_late

# In cycles, for a NumPy form's call and for each element that it touches.
_PYTHON_CALL, _PYTHON_ELEMENT = 100_000, 8
# The same for a quick one, on strings or maps, as a shortcut calls it.
_QUICK_CALL, _QUICK_ELEMENT = 3_000, 100
#: The cost that a user's own code is taken to have: too much to run on the caller's thread.
_UNKNOWN_COST = 3_000_000


def python_launch(
    op: Operator, inputs: list[View], outputs: list[View], failure: str | None
) -> PythonLaunch:
    """`failure` says why a kernel that was meant for `op` could not be made."""
    # One that only moves elements reads as many as it writes, however large its table is.
    read = outputs if op._moves_elements else inputs
    elements = sum(view.size for view in (*read, *outputs))
    fixed = _PYTHON_CALL if is_pure(op) else _UNKNOWN_COST
    launch = PythonLaunch(op, inputs, outputs, fixed + _PYTHON_ELEMENT * elements, failure)
    launch.can_be_staged = _can_be_staged(launch)
    if launch.can_be_staged and (op._is_quick or op._moves_elements):
        launch.cost = _QUICK_CALL + _QUICK_ELEMENT * elements
    return launch


def interpreting_cost(op: ControlFlow, iterations: Dim) -> Dim:
    """The cycles in which Python goes through the nodes of a branch or a loop."""
    nodes = max(len([*all_operations(body.operations)]) for body in op.bodies)
    cost: Dim = iterations * (1 + nodes) * _PYTHON_CALL
    return cost


def awaits(op: Operator) -> bool:
    """Whether `op`, or any operator inside it, computes in an `async def`."""
    bodies = op.bodies if isinstance(op, ControlFlow) else ()
    inner = (each.operator for body in bodies for each in all_operations(body.operations))
    return any(inference.is_async(each.forward) for each in (op, *inner))


def _can_be_staged(launch: PythonLaunch) -> bool:
    """Whether it works on strings or containers, and has one result that needs no check."""
    op, outputs = launch.operator, launch.outputs
    return (
        (op._is_quick or op._moves_elements or op._takes_strings)
        and is_pure(op)
        and not (op._holds_graphs or settings.fed_names(op))
        and any(is_late(view.dtype) for view in (*launch.inputs, *outputs))
        and len(outputs) == 1
        and is_late(outputs[0].dtype) == (outputs[0].buffer.home is Home.LATE)
    )
