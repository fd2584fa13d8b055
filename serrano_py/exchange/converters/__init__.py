"""ONNX's operators in terms of ours, a module for each family. Importing one registers it."""

from serrano_py.exchange.converters import entrywise, networks, reductions, shapes

__all__ = ["entrywise", "networks", "reductions", "shapes"]
