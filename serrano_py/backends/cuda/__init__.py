"""The GPU back end: kernels as CUDA C, products by cuBLAS, and the streams that run them.

`backend.py` picks a lowering for each primitive. Those write CUDA C through `kernels.py`, which
NVRTC compiles (`modules.py`). At run time `queues.py` launches a plan on one of `streams.py`.

A CUDA graph's key is the bytes of its launches' arguments: code, sizes and addresses. So it cannot
be stale after an update or a reallocation, and needs no invalidation. DLPack orders a feed before
the default stream, and CuPy's pool reuses memory in that stream's order too. So a run that touches
callers' arrays waits for one event there, and no feed needs a stream or an event of its own.
"""

from typing import TYPE_CHECKING

from serrano_py.core.lazy import lazy_imports

if TYPE_CHECKING:
    from serrano_py.backends.cuda.backend import CudaBackend as CudaBackend
else:
    __getattr__, __dir__ = lazy_imports()
