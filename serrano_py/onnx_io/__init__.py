"""ONNX: reading files, and the differences between its opsets."""
