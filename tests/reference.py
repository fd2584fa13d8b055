"""Print the reference of the public names, from their signatures and docstrings.

python -m tests.reference > docs/reference.md
"""

import importlib
import inspect

from serrano_py import ComputationMode
from serrano_py.training.base import Optimizer
from tests.operators.reference import call, prose

MODULES = ["", ".delegates", ".generation", ".training", ".distributed", ".onnx"]
#: The members of these that are not listed here are internal.
MEMBERS = {
    "Graph": "input parameter constant output assign to_dot",
    "Symbol": "shape eval to_math is_const const_value consumers",
    "Operation": "options set_input set_option to_dict",
    "TensorSpec": "shape",
}
#: The classes that users meet or subclass, and do not call.
NOT_CALLED = {"Symbol", "Operation", "Run", "Scalar", "StepRecord", "ComputationMode"}
NOT_CALLED |= {"ComputableOperator", "OperatorCalculationDelegate"}
#: What cannot have a docstring of its own.
ALIASES = {"Delegate": "The type of an object with any of [these methods](delegates.md#methods)."}
INTRODUCTION = """\
# Reference

<!-- Written by `python -m tests.reference > docs/reference.md`. Edit the docstrings. -->

Every public name, with the first paragraph of its docstring. Those of `serrano_py.operators` and
`serrano_py.functions` are in [Operators](operators.md). `serrano_py.numpy` has NumPy's names, and
[NumPy code](numpy.md) says which of them take traced arrays.
"""


def row(name, definition):
    summary = ALIASES.get(name) or prose(inspect.getdoc(definition).split("\n\n")[0])
    is_error = inspect.isclass(definition) and issubclass(definition, Exception)
    if not callable(definition) or is_error or name in NOT_CALLED:
        return f"| `{name}` | {summary} |"
    parameters = [each for each in inspect.signature(definition).parameters if each != "self"]
    signature = call(definition, parameters).replace(definition.__name__, name, 1)
    return f"| {signature.replace(repr(ComputationMode.AUTO), 'AUTO')} | {summary} |"


def members(name, kind):
    """Its own, and an optimizer's inherited ones too, since that base is not public."""
    defined = {**vars(Optimizer if issubclass(kind, Optimizer) else kind), **vars(kind)}
    for member in MEMBERS[name].split() if name in MEMBERS else defined:
        is_shown = not member.startswith("_") or member == "__call__"
        is_defined = inspect.isroutine(defined[member]) or isinstance(defined[member], property)
        if is_shown and is_defined and getattr(kind, member).__doc__:
            yield f"{name}.{member}", getattr(kind, member)


def section(module):
    rows = []
    for name in module.__all__:
        definition = getattr(module, name)
        inner = members(name, definition) if inspect.isclass(definition) else ()
        rows += [row(*each) for each in [(name, definition), *inner]]
    return "\n".join([f"## `{module.__name__}`", "", "| Name | Is |", "| --- | --- |", *rows, ""])


def page():
    modules = (importlib.import_module(f"serrano_py{name}") for name in MODULES)
    return "\n".join([INTRODUCTION, *map(section, modules)])


if __name__ == "__main__":
    print(page(), end="")
