"""Kernels that work along one axis: totals, running totals, argmax and sorting."""
