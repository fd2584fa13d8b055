"""Kernels that put elements in order, or search among those that are."""
