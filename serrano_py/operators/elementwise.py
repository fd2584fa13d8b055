"""Operators that are one formula over single elements."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import broadcast
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import Array, DType, is_float, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_data
from serrano_py.scalar import numpy_form, size_form
from serrano_py.scalar.derivatives import Partials, adjoints, guided, is_unused
from serrano_py.scalar.expression import (
    Scalar,
    argument,
    binary,
    cast,
    common,
    constant,
    is_test_for_infinity,
    ordered,
    rewrite,
    substitute,
    where,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_known_expressions = BoundedCache[Hashable, tuple[Scalar, ...]](1024)


class ElementwiseOperator(Operator):
    """An operator given by a `formula`, whose inputs broadcast as in NumPy.

    Its NumPy form, its vector kernel, its gradient and its fusion with its neighbours all come
    from the formula.
    """

    def formula(self, *elements: Any, **_: Any) -> Scalar:
        """One element of the result, in arithmetic and elementwise functions of the inputs'."""
        raise InputError("defines no formula method.")

    def derivative(self, y: Scalar, /, *elements: Any, **_: Any) -> Partials:
        """The partial derivative of the result `y` by each input, or None where it has none.

        Define it only where differentiating the formula would be unstable, or wrong at a kink.
        """
        raise NotImplementedError

    def _on_elements(self, operands: Sequence[Any]) -> tuple[Scalar, ...]:
        """The formula with `operands` put in for its inputs."""
        inference.check_count(self.formula, len(operands))
        elements = [
            x if isinstance(x, Scalar) else common(x)[0] for x in self._type_numbers(operands)
        ]
        wide = [cast(x, widened(x.dtype)) for x in elements]
        (y,) = common(self.formula(*wide))
        if (narrow := _narrow_type(elements)) is not None:
            y = _overflowing_as(y, narrow)
        if type(self).derivative is not ElementwiseOperator.derivative and is_float(y.dtype):
            y = guided(y, wide, self.derivative)
        y = cast(y, self._result_type(y, elements))
        return (y if self.output_type is None else cast(y, self.output_type),)

    def _result_type(self, y: Scalar, elements: list[Scalar]) -> DType:
        """The type to store `y` in: the inputs' own, if they were widened only to compute it."""
        narrow = _narrow_type(elements)
        return narrow if narrow is not None and widened(narrow) == y.dtype else y.dtype

    def _expressions(self, dtypes: Sequence[DType]) -> tuple[Scalar, ...]:
        """An expression for each output, over arguments of these types."""
        # Inference, tracing and lowering all ask, for each layer, so ours are cached. A user's
        # formula is not, since it may have state.
        key = (settings.signature_of(self), *dtypes) if settings.is_ours(type(self)) else None
        if key is not None and (found := _known_expressions.get(key)):
            return found
        roots = self._on_elements([argument(index, dtype) for index, dtype in enumerate(dtypes)])
        return roots if key is None else _known_expressions.put(key, roots)

    def _expressions_at(self, inputs: Sequence[Symbol]) -> tuple[Scalar, ...]:
        """`_expressions` with known numbers put in, and one argument for a symbol that repeats."""
        first = {x: index for index, x in reversed([*enumerate(inputs)])}

        def element(x: Symbol) -> Scalar:
            if x.known is not None and x.known.size == 1 and x.known.dtype != object:
                return constant(x.known.reshape(()), x.dtype)
            return argument(first[x], x.dtype)

        elements = {argument(index, x.dtype): element(x) for index, x in enumerate(inputs)}
        return substitute(self._expressions([x.dtype for x in inputs]), elements)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        roots = self._expressions([x.dtype for x in inputs])
        dims = self._result_dims([x.dims for x in inputs])
        return [TensorSpec(dims, root.dtype) for root in roots]

    def _result_dims(self, shapes: Sequence[Dims]) -> Any:
        return broadcast(*shapes)

    def forward(self, *inputs: Array) -> list[Array]:
        roots = self._expressions([x.dtype for x in inputs])
        return numpy_form.evaluate(roots, inputs, self._result_dims([x.shape for x in inputs]))

    def _infer_values(
        self, specs: Sequence[TensorSpec], values: Sequence[Array | None]
    ) -> list[Array] | None:
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        return size_form.evaluate(self._expressions([spec.dtype for spec in specs]), known)

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (root,) = self._expressions([x.dtype for x in inputs])
        symbols = [*inputs, *outputs, *upstream]
        *leaves, result, seed = (argument(i, symbol.dtype) for i, symbol in enumerate(symbols))
        reused = {root: result} if root.args else {}
        found = adjoints(root, seed)
        return [
            formula_of(substitute([found[leaf]], reused)[0], symbols) if leaf in found else None
            for leaf in leaves
        ]

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        numbers = [x for x in inputs if type(x) in (bool, int, float)]
        if not numbers:
            return inputs
        others = [x for x in inputs if type(x) not in (bool, int, float)]
        dtype = promoted(*map(dtype_of, others), *numbers)
        return [constant(x, dtype).detail if type(x) in (bool, int, float) else x for x in inputs]

    def _behind_checks(self, inputs: Symbols) -> Symbols:
        return inputs if settings.is_ours(self.formula) else self._behind_exponent_checks(inputs)

    def _behind_exponent_checks(self, inputs: Symbols) -> Symbols:
        """`inputs`, or an `InputError` if the formula raises an integer to a negative power.

        The primitive itself truncates such a power, as ONNX's Pow and saved formulas need.
        """
        from serrano_py.operators.requirements import require  # noqa: PLC0415  (it imports this)

        checked = list(inputs)
        for part in ordered(self._expressions([x.dtype for x in inputs])):
            if part.primitive != "power" or part.dtype.kind != "i":
                continue
            # A check runs only if its result is read, so it goes before an input of the power.
            for index in renumbered([part])[1][-1:]:
                checked[index] = require(
                    checked[index],
                    _is_nonnegative(part.args[1], inputs),
                    "an integer has no negative powers: cast the base to a float first.",
                )
        return checked


def _is_nonnegative(x: Scalar, symbols: Sequence[Symbol]) -> Any:
    """`x >= 0` for an expression over `symbols`: as a node, unless it is plain without one."""
    while x.primitive == "cast" and np.can_cast(x.args[0].dtype, x.dtype):
        x = x.args[0]
    if x.dtype.kind != "i":
        return True
    if x.primitive == "constant":
        return x.detail >= 0
    known = symbols[x.detail].known if x.primitive == "argument" else None
    return formula_of(x >= 0, symbols) if known is None or known.dtype == object else known >= 0


def _narrow_type(elements: Sequence[Scalar]) -> DType | None:
    """The type that all the floats among `elements` have, if it is one that formulas widen."""
    floats = {x.dtype for x in elements if is_float(x.dtype)}
    return floats.pop() if len(floats) == 1 and floats != {*map(widened, floats)} else None


def _overflowing_as(y: Scalar, narrow: DType) -> Scalar:
    """`y`, whose tests for infinity also find what would overflow when stored as `narrow`."""

    def rounding_first(old: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
        if not is_test_for_infinity(old) or args[0].dtype != widened(narrow):
            return None
        return binary(old.primitive, *(cast(cast(x, narrow), x.dtype) for x in args))

    return rewrite([y], rounding_first)[0]


class FormulaOperator(ElementwiseOperator):
    """Ready-made expressions, one for each output: a gradient, or several operators fused.

    The outputs have the given `shape`, or else the one that the inputs broadcast to.
    """

    def __init__(
        self, roots: Sequence[Scalar], shape: Dims | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.roots, self.shape = tuple(roots), shape

    def _on_elements(self, operands: Sequence[Any]) -> tuple[Scalar, ...]:
        return substitute(self.roots, {argument(i, x.dtype): x for i, x in enumerate(operands)})

    def _expressions(self, dtypes: Sequence[DType]) -> tuple[Scalar, ...]:
        return self.roots

    def _result_dims(self, shapes: Sequence[Dims]) -> Any:
        return broadcast(*shapes) if self.shape is None else self.shape


class NamedFormulaOperator(FormulaOperator):
    """A user's elementwise operator, as a file keeps it."""

    def __init__(self, roots: Sequence[Scalar], name: str, **options: Unpack[Options]) -> None:
        super().__init__(roots, **options)
        self.name = str(name)

    @property
    def _operator_kind(self) -> str:
        return self.name


def dtype_of(operand: Any) -> DType:
    return operand.dtype if isinstance(operand, Traced) else as_data(operand).dtype


def formula_of(root: Scalar, symbols: Sequence[Symbol]) -> Symbol:
    """`root` as a node that reads only those of `symbols` which it mentions."""
    if root.primitive == "argument":
        return symbols[int(root.detail)]
    (root,), used = renumbered([root])
    return FormulaOperator([root])(*(symbols[index] for index in used))


def apply_formula(formula: Callable[..., Scalar], *symbols: Symbol) -> Symbol:
    """`formula` as a node in the type of the first symbol, with narrow floats widened inside."""
    elements = [cast(argument(i, x.dtype), widened(x.dtype)) for i, x in enumerate(symbols)]
    return formula_of(cast(formula(*elements), symbols[0].dtype), symbols)


def without_unused(x: Symbol, g: Symbol) -> Symbol:
    """`x` for a gradient rule: 0 where it is infinite or NaN and the gradient `g` is 0."""
    return apply_formula(lambda x, g: where(is_unused(x, g), 0, x), x, g)


def renumbered(roots: Sequence[Scalar]) -> tuple[tuple[Scalar, ...], list[int]]:
    """`roots` over arguments 0, 1, ... in order of use, and the numbers that those had before."""
    leaves = [part for part in ordered(roots) if part.primitive == "argument"]
    fresh = {leaf: argument(index, leaf.dtype) for index, leaf in enumerate(leaves)}
    return substitute(roots, fresh), [leaf.detail for leaf in leaves]


class WithConstant(ElementwiseOperator):
    """An operator of a tensor and a number that is one of its settings."""

    def __init__(self, constant: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.constant = real(constant, "constant")


def real(value: Any, name: str) -> float:
    """The setting `name` as a Python number, which takes the dtype of the tensor that it meets."""
    item = value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value
    if not isinstance(item, int | float):
        hint = " A symbol or a length can be an operand, but not this setting." * isinstance(
            value, Traced
        )
        raise InputError(f"{name} must be a number, not {value!r}.{hint}")
    return item
