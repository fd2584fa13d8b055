"""Finding a GPU through CuPy, and saying why there is none."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from serrano_py.core.caches import cached_property, compiling
from serrano_py.core.dtypes import DType
from serrano_py.core.errors import DeviceError
from serrano_py.core.host import CUDA_DRIVER

Owned = TypeVar("Owned")

_SMALL = 1 << 16  # bytes
_OLDEST_CUPY = "14.0.1"  # 14.0.0 makes no array of a small type of ml_dtypes
_INSTALL = "install serrano_py with its `cuda` extra"
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had used it:"
    " start the process with 'spawn', or keep to the CPU in it."
)
_NO_DRIVER = "There is no NVIDIA driver, or it is older than this CuPy needs."
_NO_MEMORY = "The GPU is out of memory."
#: By `cudaError_t`. The driver's own codes are the same.
_REASONS = {
    2: _NO_MEMORY,
    3: "CUDA could not start. It never can in a process that was forked after its parent used it.",
    34: _NO_DRIVER,
    35: _NO_DRIVER,
    100: "There is no CUDA device: the driver lists none, or CUDA_VISIBLE_DEVICES hides them.",
}


class Toolkit:
    """CuPy, and the two libraries that it has no call for. Tests put a stand-in in its place."""

    def __init__(self) -> None:
        try:
            self.cupy: Any = importlib.import_module("cupy")
        except ImportError as error:
            raise DeviceError(f"The GPU back end needs CuPy: {_INSTALL}. ({error})") from None
        if np.lib.NumpyVersion(found := self.cupy.__version__) < _OLDEST_CUPY:
            raise DeviceError(f"The GPU back end needs CuPy {_OLDEST_CUPY} or later, not {found}.")

    def library(self, name: str) -> Any:
        """One of CUDA's, found as CuPy finds them: among Python's packages, or on the system."""
        try:
            found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"The CUDA library {name} is missing: {_INSTALL}.") from error
        return ctypes.CDLL(found.abs_path)

    @cached_property
    def driver(self) -> Any:
        return ctypes.CDLL(CUDA_DRIVER)


class Gpu:
    """One device, in this process."""

    def __init__(self, toolkit: Toolkit, number: int) -> None:
        self.toolkit, self.number, self._process = toolkit, number, os.getpid()
        self.cupy, self.cuda = toolkit.cupy, toolkit.cupy.cuda
        runtime = self.cuda.runtime
        with _explained():
            if number >= (count := runtime.getDeviceCount()):
                raise DeviceError(f"There is no CUDA device {number}: the driver lists {count}.")
            properties = runtime.getDeviceProperties(number)
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.processors: int = properties["multiProcessorCount"]
        toolkit.library("nvrtc")
        self._owned: dict[Any, Any] = {}
        #: Each gives up memory that is only kept for later runs.
        self.releases: list[Callable[[], None]] = []

    def own(self, kind: Callable[[Gpu], Owned]) -> Owned:
        """This device's one instance of `kind`."""
        found: Owned = self._owned.get(kind) or self._owned.setdefault(kind, kind(self))
        return found

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Every call of CUDA is made in here: a run moves from thread to thread."""
        if os.getpid() != self._process:
            raise DeviceError(_FORKED)
        runtime = self.cuda.runtime
        with _explained():
            before = runtime.getDevice()
            runtime.setDevice(self.number)  # even if it is the same: a new thread has no context
            try:
                yield
            finally:
                # A thread that has chosen no device reports 0. Setting a device opens a context
                # on it, which takes much of its memory, so one that has none is not restored.
                if before != self.number and self._has_context(before):
                    runtime.setDevice(before)

    def _has_context(self, number: int) -> bool:
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        status = self.toolkit.driver.cuDevicePrimaryCtxGetState(
            number, ctypes.byref(flags), ctypes.byref(is_active)
        )
        if status:
            raise DeviceError(f"CUDA failed to describe GPU {number}, with the status {status}.")
        return bool(is_active)

    @contextlib.contextmanager
    def on_default_stream(self) -> Iterator[None]:
        """For CuPy's own calls. Callers' arrays are ordered with this stream, and so are ours."""
        with self.active():
            # Leaving a `with stream` would forget a stream that the caller had set by `use`.
            before = self.cuda.get_current_stream()
            self.cuda.Stream.null.use()
            try:
                yield
            finally:
                before.use()

    def allocate(self, nbytes: int, may_grow: bool = True) -> Any:
        """From CuPy's pool, so work on the default stream may still be reading this memory.

        The pool keeps what is freed, and can use it only for what is no larger. A decoder needs a
        little more in each run, so sizes that `may_grow` are rounded up to three significant bits.
        """
        step = 1 << max(nbytes.bit_length() - 3, 0) if may_grow and nbytes > _SMALL else 1
        with self.on_default_stream():
            with contextlib.suppress(MemoryError):
                return self.cuda.alloc(-(-nbytes // step) * step)
            for release in self.releases:
                release()
            return self.cuda.alloc(nbytes)

    def empty(self, shape: tuple[int, ...], dtype: DType, may_grow: bool = True) -> Any:
        memory = self.allocate(math.prod(shape) * dtype.itemsize, may_grow)
        return self.cupy.ndarray(shape, dtype, memory)

    def synchronize(self) -> None:
        """Sleep until the default stream has done what it has been given."""
        with self.active():
            event = self.cuda.Event(block=True, disable_timing=True)
            event.record(self.cuda.Stream.null)
            event.synchronize()


def explain(error: Any) -> None:
    """Raise a `DeviceError` if `error` is CUDA's. By name, so that CuPy need not be imported."""
    match type(error).__name__:
        case "OutOfMemoryError":
            raise DeviceError(f"{_NO_MEMORY} ({error})") from None
        case "CUDARuntimeError" | "CUDADriverError":
            raise DeviceError(f"{_REASONS.get(error.status, 'CUDA failed.')} ({error})") from None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain(error)
        raise


_found: dict[int, Gpu] = {}


def gpu_number(number: int) -> Gpu:
    if number not in _found:
        with compiling():
            if any(gpu._process != os.getpid() for gpu in _found.values()):
                raise DeviceError(_FORKED)
            if number not in _found:
                _found[number] = Gpu(Toolkit(), number)
    return _found[number]
