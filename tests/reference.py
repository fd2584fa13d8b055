"""Print the reference of the public names, from their signatures and docstrings.

python -m tests.reference > docs/reference.md
"""

import importlib
import inspect

from serrano_py import ComputationMode
from serrano_py.training.base import Optimizer
from tests.operators.reference import call, summary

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

Every public name, and the members of each class. `help()` describes each one. The names of
`serrano_py.operators` and `serrano_py.functions` are in [Operators](operators.md), and those of
`serrano_py.numpy` in [NumPy code](numpy.md).
"""


def signature(name, definition):
    is_error = inspect.isclass(definition) and issubclass(definition, Exception)
    if not callable(definition) or is_error or name in NOT_CALLED:
        return f"`{name}`"
    parameters = [each for each in inspect.signature(definition).parameters if each != "self"]
    text = call(definition, parameters).replace(definition.__name__, name, 1)
    return text.replace(repr(ComputationMode.AUTO), "AUTO")


def members(name, kind):
    """Its own, and an optimizer's inherited ones too, since that base is not public."""
    defined = {**vars(Optimizer if issubclass(kind, Optimizer) else kind), **vars(kind)}
    for member in MEMBERS[name].split() if name in MEMBERS else defined:
        is_shown = not member.startswith("_") or member == "__call__"
        is_defined = inspect.isroutine(defined[member]) or isinstance(defined[member], property)
        if is_shown and is_defined and getattr(kind, member).__doc__:
            yield signature(member, getattr(kind, member))


def entry(name, definition):
    line = f"- {signature(name, definition)}: {ALIASES.get(name) or summary(definition)}"
    inner = ", ".join(members(name, definition)) if inspect.isclass(definition) else ""
    return f"{line}\n  - {inner}" if inner else line


def section(module):
    entries = (entry(name, getattr(module, name)) for name in module.__all__)
    return "\n".join([f"## `{module.__name__}`", "", *entries, ""])


def page():
    modules = (importlib.import_module(f"serrano_py{name}") for name in MODULES)
    return "\n".join([INTRODUCTION, *map(section, modules)])


if __name__ == "__main__":
    print(page(), end="")
