"""Kernels that work along one axis: totals, running totals and argmax."""
