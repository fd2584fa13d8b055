"""Models: graphs that are ready to run, with their parameters.

Start with `Runner.answer` in `runner.py`, which is the work of every call. `requests.py` turns
what a call asks for into a program, and `executor/` runs that.
"""
