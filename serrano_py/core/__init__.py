"""Tensors, sizes, errors, the protocols and the operator base class."""
