"""ONNX: reading and writing files, and the differences between its opsets.

Reading starts in `reader.py`: `files.py` parses the file, and `scopes.py` hands each node to its
converter in `families/`. Writing starts in `saving.py`: `exporting.py` makes the model's structure,
with each operator spelt in standard nodes by `writer.py`.
"""
