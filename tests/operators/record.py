"""What the tests of an operator are made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from serrano_py import functions, operators

#: An axis of this length is a batch: tests give it a name, and other lengths.
B = 5


@dataclass(frozen=True)
class Drawn:
    """An input of random numbers, in whichever dtype is being tested."""

    shape: tuple[int, ...]
    low: float = -3
    high: float = 3

    def draw(self, rng, dtype):
        values = rng.uniform(self.low, self.high, self.shape)
        return np.array(np.ceil(values) if np.dtype(dtype).kind in "iu" else values, dtype)


class Case:
    """One call. An input is `Drawn`, a shape to draw, or an array to take as it is."""

    def __init__(self, *inputs, **settings):
        self.inputs = [Drawn(x) if isinstance(x, tuple) else x for x in inputs]
        self.settings = settings

    def arrays(self, dtype, batch=B):
        rng = np.random.default_rng(0)
        whole = [x.draw(rng, dtype) if isinstance(x, Drawn) else x for x in self.inputs]
        return [x[(*(slice(batch if n == B else n) for n in x.shape), ...)] for x in whole]


@dataclass
class Record:
    """All that the tests know of one operator."""

    kind: str
    #: The results by NumPy or SciPy, from float64 or integer inputs and the settings.
    definition: Callable[..., Any]
    cases: Sequence[Case]
    #: Calls to refuse, each under a part of its message.
    bad: dict[str, Case]
    #: Whether it also takes integers in place of the inputs that are drawn.
    integers: bool = False
    #: Whether its gradient is zero by definition, though its result changes.
    stops_gradient: bool = False
    #: Its function in terms of inputs and settings, if that does not simply take them.
    call: Callable[..., Any] | None = None
    #: The SciPy distribution of its results, if it draws them at random.
    distribution: Any = None
    #: Whether it approximates, and so need not match the definition on extreme values.
    is_approximate: bool = False

    @property
    def operator(self):
        return CLASSES[self.kind]

    @property
    def function(self):
        return FUNCTIONS[self.kind.lower()]

    def expected(self, case, arrays):
        """The definition's results. Those in float64 take the dtype of the floating inputs."""
        floats = [x.dtype for x in arrays if x.dtype.kind == "f"] or [np.float64]
        wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
        with np.errstate(all="ignore"):
            results = listed(self.definition(*wide, **case.settings))
            arrays = map(np.asarray, results)
            return [y.astype(floats[0]) if y.dtype == np.float64 else y for y in arrays]


CLASSES = {name.replace("Operator", ""): getattr(operators, name) for name in operators.__all__}
FUNCTIONS = {name.replace("_", ""): getattr(functions, name) for name in functions.__all__}


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]
