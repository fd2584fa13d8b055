"""Graphs of operators: building, inspecting and differentiating them."""
