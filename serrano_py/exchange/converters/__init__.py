"""ONNX's operators in terms of ours, a module for each family. Importing one registers it."""

from serrano_py.exchange.converters import entrywise, images, networks, reductions, shapes

__all__ = ["entrywise", "images", "networks", "reductions", "shapes"]
