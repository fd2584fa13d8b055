"""Kernels for each kind of device."""
