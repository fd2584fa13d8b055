"""ONNX: reading and writing files, and the differences between its opsets.

Reading starts in `reader.py`: `files.py` parses the file, and `scopes.py` hands each node to its
converter in `families/`. Writing starts in `saving.py`: `exporting.py` makes the model's structure,
with each operator spelt in standard nodes by `writer.py`.
"""

from typing import TYPE_CHECKING

from serrano_py.core.lazy import lazy_imports

if TYPE_CHECKING:
    from serrano_py.onnx_io import exporting as exporting
    from serrano_py.onnx_io import names as names
else:
    __getattr__, __dir__ = lazy_imports()
