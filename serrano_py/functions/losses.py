"""Losses and scores of a prediction against the truth."""

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import losses


def binary_cross_entropy(prediction: TensorLike[T], truth: TensorLike[T]) -> T:
    """-t ln(p) - (1 - t) ln(1 - p) for a prediction p and a truth t. A term of weight 0 is 0."""
    return losses.BinaryCrossEntropyOperator()(prediction, truth)


def sigmoid_binary_cross_entropy(logit: TensorLike[T], truth: TensorLike[T]) -> T:
    """The binary cross entropy of sigmoid(logit) against the truth, accurate in both tails."""
    return losses.SigmoidBinaryCrossEntropyOperator()(logit, truth)


def softmax_cross_entropy(logits: TensorLike[T], labels: TensorLike[T]) -> T:
    """-ln(softmax(logits)[label]) for each row of logits and its integer label."""
    return losses.SoftmaxCrossEntropyOperator()(logits, labels)


def boolean_accuracy(prediction: TensorLike[T], truth: TensorLike[T]) -> T:
    """Whether the prediction and the truth agree, where each is true from 0.5 up."""
    return losses.BooleanAccuracyOperator()(prediction, truth)


def boolean_false_negative(prediction: TensorLike[T], truth: TensorLike[T]) -> T:
    """Whether the truth is at least 0.5 and the prediction is not."""
    return losses.BooleanFalseNegativeOperator()(prediction, truth)


def boolean_false_positive(prediction: TensorLike[T], truth: TensorLike[T]) -> T:
    """Whether the prediction is at least 0.5 and the truth is not."""
    return losses.BooleanFalsePositiveOperator()(prediction, truth)
