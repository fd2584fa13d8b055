"""Formulas: one kernel for every chain of elementwise operators, and for every epilogue."""
