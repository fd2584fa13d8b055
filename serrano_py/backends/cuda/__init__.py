"""The GPU back end: kernels as CUDA C, products by cuBLAS, and the streams that run them.

`backend.py` picks a lowering for each primitive. Those write CUDA C through `kernels.py`, which
NVRTC compiles (`modules.py`). At run time `queues.py` launches a plan on one of `streams.py`.
"""

from typing import TYPE_CHECKING

from serrano_py.core.lazy import lazy_imports

if TYPE_CHECKING:
    from serrano_py.backends.cuda.backend import CudaBackend as CudaBackend
else:
    __getattr__, __dir__ = lazy_imports()
