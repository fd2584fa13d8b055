"""The expression language that elementwise formulas are written in.

`expression.py` builds the expressions. A formula is then evaluated on arrays (`numpy_form.py`) or
on symbolic sizes (`size_form.py`), differentiated (`derivatives.py`), or compiled by a back end.
"""
