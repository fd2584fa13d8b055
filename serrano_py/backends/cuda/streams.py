"""What a run has to itself on a GPU: a stream, with its events, graphs and block of memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from serrano_py.backends.cuda.blas import Blas
from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.backends.cuda.kernels import THREADS
from serrano_py.core.caches import BoundedCache, cached_property
from serrano_py.core.errors import DeviceError

_MOST_GRAPHS = 128
_MOST_IDLE_BYTES = 1 << 30
_EXTERNAL = 1  # `CU_EVENT_RECORD_EXTERNAL`


class CudaStream:
    """Its methods are called with the GPU active. Only `wait_for` and `synchronize` wait."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cuda = gpu, gpu.cuda
        self._handle = gpu.cuda.Stream(non_blocking=True)
        self._events: dict[int, Any] = {}
        # Whoever waits for one of these events sleeps. By default CUDA would spin.
        self._signal = gpu.cuda.Event(block=True, disable_timing=True)
        self._is_capturing = False
        #: Whether the stream may have work that nobody has waited for.
        self.is_busy = False
        self.free_memory()

    def free_memory(self) -> None:
        """Give the block back to CuPy. The graphs hold its address, so they are of no more use."""
        self.block: Any = None
        self.nbytes = 0
        self._seen = BoundedCache[int, bool](4 * _MOST_GRAPHS)
        self._graphs = BoundedCache[Hashable, tuple[Any, Any]](_MOST_GRAPHS)

    @cached_property
    def blas(self) -> Blas:
        return Blas(self._gpu, self._handle.ptr)

    def grow(self, nbytes: int) -> None:
        self.free_memory()
        self.block = self._gpu.allocate(nbytes)
        self.nbytes = self.block.mem.size
        self._gpu.synchronize()

    def follow_default_stream(self) -> None:
        self.is_busy = True
        self._signal.record(self._cuda.Stream.null)
        self._handle.wait_event(self._signal)

    def launch(self, function: int, blocks: int, arguments: int) -> None:
        self._cuda.driver.launchKernel(
            function, blocks, 1, 1, THREADS, 1, 1, 0, self._handle.ptr, arguments, 0
        )

    def clear(self, address: int, nbytes: int) -> None:
        self.is_busy = True
        self._cuda.runtime.memsetAsync(address, 0, nbytes, self._handle.ptr)

    def copy(self, target: int, source: int, nbytes: int, to_device: bool) -> None:
        """With the host's ordinary memory CUDA may spin until the stream gets to it."""
        runtime, self.is_busy = self._cuda.runtime, True
        direction = runtime.memcpyHostToDevice if to_device else runtime.memcpyDeviceToHost
        runtime.memcpyAsync(target, source, nbytes, direction, self._handle.ptr)

    def record(self, number: int) -> None:
        """Have the event of this number happen when the stream gets here."""
        if number not in self._events:
            self._events[number] = self._cuda.Event(block=True)
        event = self._events[number]
        if not self._is_capturing:
            event.record(self._handle)
        # In a capture, CuPy's call would only order the work, and the event would have no time.
        elif status := self._gpu.toolkit.driver.cuEventRecordWithFlags(
            ctypes.c_void_p(event.ptr), ctypes.c_void_p(self._handle.ptr), _EXTERNAL
        ):
            raise DeviceError(f"CUDA failed to record an event, with the status {status}.")

    def wait_for(self, number: int) -> None:
        self._events[number].synchronize()

    def seconds_between(self, first: int, last: int) -> float:
        return float(self._cuda.get_elapsed_time(self._events[first], self._events[last])) / 1e3

    def synchronize(self) -> None:
        if self.is_busy:
            self._signal.record(self._handle)
            self._signal.synchronize()
            self.is_busy = False

    def replay(self, key: Hashable, launch: Callable[[], None], code: Any) -> None:
        """Do what `launch` does, which from the second time for this `key` on is one graph.

        The key must hold every argument of the launches. Their `code` is kept with the graph.
        """
        found = self._graphs.get(key)
        if found is None and self._seen.get(hash(key)):
            self._seen.put(hash(key), False)
            # Another thread can spoil a capture. An error of our own will come again below.
            with contextlib.suppress(DeviceError), self._gpu.active():
                found = self._graphs.put(key, (self._capture(launch), code))
        elif found is None:
            self._seen.put(hash(key), True)
        if found is None:
            launch()
        else:
            found[0].launch(self._handle)

    def _capture(self, launch: Callable[[], None]) -> Any:
        self._handle.begin_capture()
        try:
            self._is_capturing = True
            launch()
        finally:
            self._is_capturing = False
            graph = self._handle.end_capture()
        return graph


class StreamPool:
    """The streams of one GPU that no run has. Together they keep at most a gibibyte."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._idle: list[CudaStream] = []
        gpu.releases.append(functools.partial(self.trim, 0))

    def take(self) -> CudaStream:
        """The one that was used last, which is the likeliest to have the run's graphs."""
        with self._lock:
            stream = self._idle.pop() if self._idle else None
        return stream or CudaStream(self._gpu)

    def give_back(self, stream: CudaStream) -> None:
        with self._lock:
            self._idle.append(stream)
        self.trim(_MOST_IDLE_BYTES)

    def trim(self, nbytes: int) -> None:
        with self._lock:
            for stream in reversed(self._idle):
                if stream.nbytes > nbytes:
                    stream.free_memory()
                nbytes -= stream.nbytes
