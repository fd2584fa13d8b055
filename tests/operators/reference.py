"""Print the operator reference from the operators' signatures and docstrings.

python -m tests.operators.reference > docs/operators.md
"""

import inspect
import re

from serrano_py import functions, operators
from serrano_py.core.settings import setting_names
from tests.operators.record import CLASSES, FUNCTIONS

INTRODUCTION = """\
# Operators

<!-- Written by `python -m tests.operators.reference > docs/operators.md`. Edit the docstrings. -->

Each operator is a class in `serrano_py.operators` and a function in `serrano_py.functions`.
On arrays they compute, and on symbols they add a node to the graph. `help()` on a class says more.

```python
import numpy as np
from serrano_py import functions as F
from serrano_py.operators import ClampOperator

x = np.float32([-3, 0.5, 3])
assert ClampOperator(min=-1, max=1)(x).tolist() == F.clamp(x, -1, 1).tolist() == [-1, 0.5, 1]
```

- A constructor takes its function's settings, unless others are shown, and the
  [keywords of every operator](guide.md#operators).
- Elementwise operators broadcast as NumPy does. Comparisons and logic give bool.
- Each operator has a gradient for its floating inputs. It is zero where the result is not a float.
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
#: The functions that have no class.
CONTROL_FLOW = [getattr(functions, f) for f in ("cond", "case", "scan", "fori_loop", "while_loop")]


def call(definition, names=None):
    """The signature without annotations, with all parameters or those of these `names`."""
    signature = inspect.signature(definition)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if names is None or name in names
    ]
    return f"`{definition.__name__}{inspect.Signature(parameters)}`"


def summary(definition):
    """Its docstring's first paragraph on one line, with formulas kept from being Markdown."""
    parts = " ".join(inspect.getdoc(definition).split("\n\n")[0].split()).split("`")
    parts[::2] = [re.sub(r"([*<\[])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def entry(kind):
    op, function = CLASSES[kind], FUNCTIONS[kind.lower()]
    has_same_settings = set(setting_names(op)) <= set(inspect.signature(function).parameters)
    constructor = f"`{op.__name__}`" if has_same_settings else call(op, setting_names(op))
    meaning = summary(op)
    if op._symbolic_settings:
        meaning += f" May be symbols: {', '.join(f'`{name}`' for name in op._symbolic_settings)}."
    return f"- {call(function)}, {constructor}: {meaning}"


def section_of(kind):
    return SECTION_OF[CLASSES[kind].__module__.removeprefix(f"{operators.__name__}.")]


def page():
    sections = {title: [entry(k) for k in CLASSES if section_of(k) == title] for title in SECTIONS}
    sections["Branches and loops"] = [f"- {call(f)}: {summary(f)}" for f in CONTROL_FLOW]
    lists = ("\n".join([f"## {title}", "", *entries, ""]) for title, entries in sections.items())
    return "\n".join([INTRODUCTION, *lists])


if __name__ == "__main__":
    print(page(), end="")
