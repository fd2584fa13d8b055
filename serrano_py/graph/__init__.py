"""Graphs of operators: building, inspecting and differentiating them.

Start with `graph.py`, `symbol.py` and `operation.py`, which hold the graph, its values and its
nodes. `autodiff.py` adds the nodes of a gradient, with help from `usage.py`, `poles.py` and
`coupling.py` where NaNs and infinities need care. Branches and loops are operators that hold
subgraphs (`bodies.py`).
"""
