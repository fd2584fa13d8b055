"""Optimizers, which turn a model's gradients into its next parameters."""

from serrano_py.training.optimizers import SGD, AdamW

__all__ = ["SGD", "AdamW"]
