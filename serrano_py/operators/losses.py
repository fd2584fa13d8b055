"""Losses and scores of a prediction against the truth."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.activations import SigmoidOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.elementwise import ElementwiseOperator, apply_formula
from serrano_py.operators.indexing import CheckedClassOperator, positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import LogSoftmaxOperator, SoftmaxOperator, check_float
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import Partials, chained
from serrano_py.scalar.expression import Scalar, cast, common, to_float, where

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _as_floats(prediction: Scalar, truth: Scalar) -> tuple[Scalar, ...]:
    """Both in one type. A truth of bools or integers does not widen the prediction."""
    prediction = to_float(prediction)
    return common(prediction, truth if is_float(truth.dtype) else cast(truth, prediction.dtype))


class BinaryCrossEntropyOperator(ElementwiseOperator):
    """-t ln(p) - (1 - t) ln(1 - p) for a prediction p and a truth t. A term of weight 0 is 0."""

    def formula(self, prediction: Scalar, truth: Scalar) -> Scalar:
        x, t = _as_floats(prediction, truth)
        return where(t == 0, 0, -t * p.log(x)) + where(t == 1, 0, (t - 1) * p.log1p(-x))

    def derivative(self, y: Scalar, prediction: Scalar, truth: Scalar) -> Partials:
        def ratio(weight: Scalar, chance: Scalar) -> Scalar:
            return where((weight == 0) & (chance == 0), 0, weight / chance)

        x, t = _as_floats(prediction, truth)
        return [ratio(1 - t, 1 - x) - ratio(t, x), p.log1p(-x) - p.log(x)]


class SigmoidBinaryCrossEntropyOperator(ElementwiseOperator):
    """The binary cross entropy of sigmoid(logit) against the truth, accurate in both tails."""

    def formula(self, logit: Scalar, truth: Scalar) -> Scalar:
        x, t = _as_floats(logit, truth)
        return p.maximum(x, 0) - x * t + p.log1p(p.exp(-abs(x)))

    def derivative(self, y: Scalar, logit: Scalar, truth: Scalar) -> Partials:
        x, t = _as_floats(logit, truth)
        return [SigmoidOperator()(x) - t, -x]


class BooleanAccuracyOperator(ElementwiseOperator):
    """Whether the prediction and the truth agree, where each is true from 0.5 up."""

    def formula(self, prediction: Scalar, truth: Scalar) -> Scalar:
        return ~((prediction >= 0.5) ^ (truth >= 0.5))


class BooleanFalseNegativeOperator(ElementwiseOperator):
    """Whether the truth is at least 0.5 and the prediction is not."""

    def formula(self, prediction: Scalar, truth: Scalar) -> Scalar:
        return ~(prediction >= 0.5) & (truth >= 0.5)


class BooleanFalsePositiveOperator(ElementwiseOperator):
    """Whether the prediction is at least 0.5 and the truth is not."""

    def formula(self, prediction: Scalar, truth: Scalar) -> Scalar:
        return (prediction >= 0.5) & ~(truth >= 0.5)


class SoftmaxCrossEntropyOperator(Composite):
    """-ln(softmax(logits)[label]) for each row of logits (..., classes) and integer labels (...).

    A label that is negative, or not below the number of classes, is an `InputError`.
    """

    _index_inputs = (1,)

    def infer(self, logits: TensorSpec, labels: TensorSpec) -> list[TensorSpec]:
        check_float(logits)
        if labels.dtype.kind not in "iu":
            raise InputError(f"labels must be integers, not {labels.dtype}.")
        if not logits.ndim or not all_fit(logits.dims[:-1], labels.dims):
            raise InputError(
                f"takes one label for each row of the logits {show(logits.dims)},"
                f" not labels of the shape {show(labels.dims)}."
            )
        return [TensorSpec(logits.dims[:-1], logits.dtype)]

    def _is_labelled(self, logits: Symbol, labels: Symbol) -> Symbol:
        checked = CheckedClassOperator(logits.lengths[-1], "label")(labels)
        return checked[..., None] == positions(logits, logits.ndim - 1, logits.ndim)

    def compose(self, logits: Symbol, labels: Symbol) -> list[Symbol]:
        is_labelled = self._is_labelled(logits, labels)
        losses = WhereOperator()(is_labelled, -LogSoftmaxOperator()(widen(logits)), 0).sum(-1)
        return [losses.astype(logits.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        is_labelled, chances = self._is_labelled(*inputs), SoftmaxOperator()(widen(inputs[0]))
        g = widen(*upstream)[..., None]
        return [apply_formula(chained, g, chances - is_labelled.astype(chances.dtype)), None]
