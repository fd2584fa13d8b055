"""Values that depend on parameters and constants alone, and so are computed outside the runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeAlias

from serrano_py.core import inference, settings
from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.core.stored_arrays import Weight


class Literal:
    """A constant. Two are the same if they hold the very same array, or the same `weight`."""

    depth = 0
    parameters: frozenset[str] = frozenset()

    def __init__(self, stored: Array | Weight, spec: TensorSpec | None = None) -> None:
        self._stored, self.weight = stored, stored if isinstance(stored, Weight) else None
        self.spec = spec or inference.spec_of(self.array)

    @property
    def array(self) -> Array:
        return self._stored.array if isinstance(self._stored, Weight) else self._stored

    def __hash__(self) -> int:
        return id(self._stored)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and other._stored is self._stored


class Parameter:
    """The value that the run's version of the parameters has under `name`."""

    depth = 0

    def __init__(self, name: str, spec: TensorSpec) -> None:
        self.name, self.spec, self.parameters = name, spec, frozenset([name])

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and other.name == self.name


class Derived:
    """One output of an operator's NumPy form. Equal expressions are shared by all plans."""

    def __init__(self, operator: Operator, inputs: Sequence[ConstantExpr], output: int = 0) -> None:
        self.operator, self.inputs, self.output = operator, tuple(inputs), output
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)
        self.parameters: frozenset[str] = frozenset().union(*(each.parameters for each in inputs))
        #: What it has in common with the other outputs of the same call.
        self.call: Hashable = (settings.signature_of(operator), self.inputs)
        self._key = self.call, output
        self._hash = hash(self._key)

    @cached_property
    def spec(self) -> TensorSpec:
        specs = [each.spec for each in self.inputs]
        return inference.infer(self.operator, specs, [None] * len(specs))[self.output]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and other._hash == self._hash and other._key == self._key


class Repacking(Operator):
    """A change of layout that loses nothing, so that a model need not keep the original too."""

    def can_restore(self, specs: Sequence[TensorSpec], index: int) -> bool:
        """Whether the input at `index`, of those with these `specs`, is whole in the result."""
        return True

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        """The input at `index`, which `forward` put in `packed`."""
        raise NotImplementedError


ConstantExpr: TypeAlias = Literal | Parameter | Derived
