"""The expression language that elementwise formulas are written in."""
