"""The interfaces that other programs expect of a runtime: ONNX Runtime's, and ONNX's own."""

from serrano_py.onnx import backend
from serrano_py.onnx.session import InferenceSession
from serrano_py.onnx.stand_in import replace_onnxruntime

__all__ = ["InferenceSession", "backend", "replace_onnxruntime"]
