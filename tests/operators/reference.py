"""Print the operator reference from the operators' signatures and docstrings.

python -m tests.operators.reference > docs/operators.md
"""

import inspect
import itertools
import re

from serrano_py import functions, operators
from serrano_py.core.settings import setting_names
from tests.operators.record import CLASSES, FUNCTIONS

INTRODUCTION = """\
# Operators

<!-- Written by `python -m tests.operators.reference > docs/operators.md`. Edit the docstrings. -->

Each operator is a class in `serrano_py.operators` and a function in `serrano_py.functions`.
On arrays they compute, and on symbols they add a node to the graph.

```python
import numpy as np
from serrano_py import functions as F
from serrano_py.operators import ClampOperator

x = np.float32([-3, 0.5, 3])
assert ClampOperator(min=-1, max=1)(x).tolist() == F.clamp(x, -1, 1).tolist() == [-1, 0.5, 1]
```

- A constructor takes the settings below, and the keywords `operator_label`, `computation_delegate`,
  `input_tensors`, `output_tensors`, `input_type` and `output_type`.
- Entrywise operators broadcast as NumPy does. Comparisons and logic give bool.
- Floats are float16, float32 and float64. Arithmetic on float16 is done in float32.
- Each operator has a gradient for its floating inputs. It is zero where the result is not a float.
- [Porting](porting.md) lists the names that other systems have for them.
"""

SECTIONS = {
    "Arithmetic": ["arithmetic"],
    "Exponentials and trigonometry": ["transcendental"],
    "Comparisons and logic": ["logic"],
    "Activations": ["activations"],
    "Fast math": ["fast"],
    "Reductions and ranking": ["reductions", "ranking"],
    "Shapes and indices": ["views", "joining", "padding", "indexing", "scattering", "routing"],
    "New tensors": ["creation"],
    "Random numbers": ["dropout", "distributions"],
    "Layers": ["linear", "einsum", "normalization", "attention", "layers", "transformers"],
    "Linear algebra": ["linalg.systems"],
    "Recurrent layers": ["recurrent_layers"],
    "Signals, images and volumes": [
        "signals",
        "images",
        "interpolation",
        "pixels",
        "warping",
        "detection",
    ],
    "Losses and scores": ["losses"],
    "Debugging": ["debugging"],
}
SECTION_OF = {module: title for title, modules in SECTIONS.items() for module in modules}


def call(definition, names=None):
    """The signature without annotations, with all parameters or those of these `names`."""
    signature = inspect.signature(definition)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if names is None or name in names
    ]
    return f"`{definition.__name__}{inspect.Signature(parameters)}`"


def prose(text):
    """A docstring as one table cell, in which its formulas are not taken for Markdown."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*<\[])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def row(kind):
    op = CLASSES[kind]
    meaning = prose(op.__doc__)
    if op._symbolic_settings:
        meaning += f" May be symbols: {', '.join(f'`{name}`' for name in op._symbolic_settings)}."
    return f"| {call(op, setting_names(op))}<br>{call(FUNCTIONS[kind.lower()])} | {meaning} |"


def section_of(kind):
    return SECTION_OF[CLASSES[kind].__module__.removeprefix(f"{operators.__name__}.")]


def table(title, heading, rows):
    return [f"## {title}", "", f"| {heading} | Result |", "| --- | --- |", *rows, ""]


def page():
    tables = [
        table(title, "Class and function", [row(k) for k in CLASSES if section_of(k) == title])
        for title in SECTIONS
    ]
    branches = [f"| {call(f)} | {prose(f.__doc__)} |" for f in (functions.cond, functions.case)]
    tables.append(table("Branches", "Function", branches))
    kinds = functions.scan, functions.fori_loop, functions.while_loop
    loops = [f"| {call(f)} | {prose(f.__doc__)} |" for f in kinds]
    tables.append(table("Loops", "Function", loops))
    return "\n".join([INTRODUCTION, *itertools.chain(*tables)])


if __name__ == "__main__":
    print(page(), end="")
