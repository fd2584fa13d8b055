"""Operators that only ONNX files need. They are internal, and most have only a NumPy form."""
