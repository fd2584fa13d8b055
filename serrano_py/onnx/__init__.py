"""ONNX's standard backend interface."""

from serrano_py.onnx import backend

__all__ = ["backend"]
