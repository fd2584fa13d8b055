"""Solving and factoring: LAPACK computes the values, and formulas give the gradients."""
