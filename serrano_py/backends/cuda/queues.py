"""One pass through a plan, on a stream of its own."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from serrano_py.backends.cuda.arrays import CudaConstant, CupyArray, bytes_of, uploaded
from serrano_py.backends.cuda.blas import WORKSPACE
from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.backends.cuda.launches import OWN, RECORD, TILES, LaunchTable
from serrano_py.backends.cuda.products import Gemm
from serrano_py.backends.cuda.streams import StreamPool
from serrano_py.backends.scope import NATIVE
from serrano_py.compiler.backend import Failure, Stamp
from serrano_py.core.device_arrays import Data, DeviceArray
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import DeviceError
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import Home, View, is_late

#: The nanoseconds of work that may be launched and not done, which is what a cancel waits for.
AHEAD = 4_000_000
_BETWEEN_EVENTS = AHEAD // 4
_SHORTEST_GRAPH = 3  # launches
_ALIGNMENT = 256
_COPY_BYTES = 16 << 20  # between looks at the cancel flag


class StreamQueue:
    """Implements `compiler.backend.Queue`.

    The stream's block holds a record for faults, cuBLAS's workspace, the arena, and the feeds and
    results that are the host's. So the same shape has the same addresses in the next run.
    """

    def __init__(self, gpu: Gpu, bound: BoundPlan, check: Callable[[], None]) -> None:
        self._gpu, self._bound, self._check = gpu, bound, check
        self._table = LaunchTable.of(bound.plan)
        with gpu.active():
            self._stream = gpu.own(StreamPool).take()
        #: The feeds and results that are arrays of their own on the device, by base.
        self._device_arrays: dict[int, DeviceArray] = {}

    def load(
        self, feeds: Sequence[Data], fixed: Sequence[CudaConstant], staying: Collection[int]
    ) -> None:
        self._feeds = dict(enumerate(feeds, 1))
        self._fixed = dict(enumerate(fixed, 1 + len(self._bound.plan.bases)))
        self._staying = staying
        try:
            self._find_memory()
        except DeviceError:  # the stream may have more than this run needs
            self._stream.free_memory()
            self._find_memory()
        stream, table = self._stream, self._table
        self._words = table.words(self._bound, self._addresses, self._block)
        self._arguments = self._words.ctypes.data + 8 * np.arange(len(self._words))
        with self._gpu.active():
            for base, feed in self._feeds.items():
                if isinstance(feed, np.ndarray) and not is_late(feed.dtype):
                    self._copy(bytes_of(feed), self._addresses[base], to_device=True)
            if table.may_fault:
                stream.clear(self._block, _ALIGNMENT)
            if table.multiplies:
                stream.blas.work_in(self._block + _ALIGNMENT)
            if self._device_arrays:
                stream.follow_default_stream()

    def _find_memory(self) -> None:
        bound, stream = self._bound, self._stream
        needs = {0: bound.arena_bytes}
        for base, feed in self._feeds.items():
            if isinstance(feed, DeviceArray):
                self._device_arrays[base] = feed
            else:
                needs[base] = feed.nbytes
        for base, shape, dtype in bound.allocations:
            if base in self._staying and dtype in NATIVE:
                self._device_arrays[base] = CupyArray(self._gpu, self._gpu.empty(shape, dtype))
            else:
                needs[base] = math.prod(shape) * dtype.itemsize
        offsets, end = {}, _ALIGNMENT + WORKSPACE * self._table.multiplies
        for base, nbytes in needs.items():
            offsets[base], end = end, end + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if end > stream.nbytes:
            stream.grow(end)
        self._block: int = stream.block.ptr
        self._addresses = [
            self._device_arrays[base].address
            if base in self._device_arrays
            else self._block + offsets.get(base, 0)
            for base in range(1 + len(bound.plan.bases))
        ] + [weight.address for weight in self._fixed.values()]

    # Launching.

    def submit(self, launches: range, stamp: Stamp | None, may_replay: bool) -> Failure | None:
        stream = self._stream
        clock = (
            None if stamp is None else _EventClock(launches.start, stream.seconds_between, stamp)
        )
        with self._gpu.active():
            stream.is_busy = True
            if clock is not None:
                stream.record(launches.start)
            if may_replay and self._bound.cost <= AHEAD:
                self._replay(launches, clock is not None)
            else:
                self._feed_in(launches, clock)
            stream.synchronize()
            if clock is not None:
                clock.reached(launches.stop)
        if not self._table.may_fault:
            return None
        failure = Failure(*self._download(self._block, 32).view(np.int64).tolist())
        return failure if failure.fault else None

    def _replay(self, launches: range, timed: bool) -> None:
        """Launch as CUDA graphs. Those hold addresses, so they leave out the caller's arrays."""
        offsets = self._table.offsets
        for piece, is_steady in self._table.pieces(launches, frozenset(self._device_arrays)):
            launch = functools.partial(self._launch, piece, timed)
            if not is_steady or len(piece) < _SHORTEST_GRAPH:
                launch()
                continue
            words = self._words[offsets[piece.start] : offsets[piece.stop]].tobytes()
            self._stream.replay((words, timed), launch, self._table.code)

    def _feed_in(self, launches: range, clock: _EventClock | None) -> None:
        """Stay a little ahead of the device: enough to keep it busy, and no more."""
        events, launched, recorded, done = deque[tuple[int, int]](), 0, 0, 0
        for number in launches:
            self._check()
            self._launch(range(number, number + 1), clock is not None)
            launched += self._bound.costs[number]
            if launched - recorded >= _BETWEEN_EVENTS:
                if clock is None:
                    self._stream.record(number + 1)
                events.append((number + 1, recorded := launched))
            while launched - done > AHEAD:
                event, done = events.popleft()
                self._stream.wait_for(event)
                if clock is not None:
                    clock.reached(event)

    def _launch(self, launches: range, timed: bool) -> None:
        stream, words, offsets = self._stream, self._words, self._table.offsets
        arguments = self._arguments.ctypes.data + 8 * RECORD
        for number in launches:
            start, code = offsets[number], self._table.code[number]
            if (tiles := words.item(start + TILES)) and code is Gemm:
                Gemm.launch(stream, words[start + OWN : offsets[number + 1]].tolist())
            elif tiles:
                stream.launch(code.address, tiles, arguments + 8 * start)
            if timed:
                stream.record(number + 1)

    # Moving data.

    def must_copy(self, view: View) -> bool:
        if view.buffer.home is Home.FIXED:
            return self._fixed[view.buffer.base].host_copy is None
        return not isinstance(self._feeds.get(view.buffer.base), np.ndarray)

    def read(self, view: View) -> Array:
        base = view.buffer.base
        if view.buffer.home is Home.FIXED:
            return self._bound.array(view, {base: self._fixed[base].on_host()})
        if isinstance(feed := self._feeds.get(base), np.ndarray):
            return self._bound.array(view, {base: feed})
        start, nbytes = self._bound.extent(view)
        memory = self._download(self._addresses[base] + start, nbytes)
        return self._bound.array(view, {base: memory}, start)

    def lend(self, view: View) -> DeviceArray | None:
        if view.dtype not in NATIVE:
            return None
        bound, cuda, base = self._bound, self._gpu.cuda, self._addresses[view.buffer.base]
        start, nbytes = bound.extent(view)
        memory = cuda.UnownedMemory(base + start, nbytes, None, self._gpu.number)
        first = cuda.MemoryPointer(memory, bound.value(view.byte_offset) - start if nbytes else 0)
        strides = [bound.value(stride) * view.dtype.itemsize for stride in view.layout.strides]
        with self._gpu.active():
            self._stream.synchronize()
            array = self._gpu.cupy.ndarray(bound.shape(view), view.dtype, first, strides)
        return CupyArray(self._gpu, array)

    def write(self, view: View, array: Array) -> None:
        (start, nbytes), base = self._bound.extent(view), view.buffer.base
        address = self._addresses[base] + start
        if view.layout.is_dense:
            memory = bytes_of(array.astype(view.dtype, copy=False))
        else:  # what lies between its elements belongs to others
            memory = self._download(address, nbytes)
            self._bound.array(view, {base: memory}, start)[...] = array
        self._transfer(memory, address, to_device=True)

    def result(self, view: View, late: Data | None) -> Data:
        stays = view.buffer.base in self._staying
        if isinstance(late, DeviceArray):
            return late if stays else late.numpy()
        if late is not None:
            stays &= late.dtype in NATIVE
            return CupyArray(self._gpu, uploaded(late, self._gpu)) if stays else late
        if view.buffer.base in self._device_arrays:
            return self._device_arrays[view.buffer.base]
        array = np.empty(self._bound.shape(view), view.dtype)
        self._transfer(bytes_of(array), self._addresses[view.buffer.base], to_device=False)
        return array

    def close(self) -> None:
        with self._gpu.active():
            self._stream.synchronize()  # if that fails the stream is dropped
        self._gpu.own(StreamPool).give_back(self._stream)
        vars(self).clear()  # an error's traceback keeps this object

    def _download(self, address: int, nbytes: int) -> Array:
        self._transfer(memory := np.empty(nbytes, np.uint8), address, to_device=False)
        return memory

    def _transfer(self, memory: Array, address: int, to_device: bool) -> None:
        """A copy that has ended when this does, and that does not spin behind kernels."""
        with self._gpu.active():
            self._stream.synchronize()
            try:
                self._copy(memory, address, to_device)
            finally:
                self._stream.synchronize()

    def _copy(self, memory: Array, address: int, to_device: bool) -> None:
        for start in range(0, memory.size, _COPY_BYTES):
            self._check()
            ends = address + start, memory.ctypes.data + start
            target, source = ends if to_device else ends[::-1]
            self._stream.copy(target, source, min(_COPY_BYTES, memory.size - start), to_device)


class _EventClock:
    """Converts the times of CUDA events, from the event `first` on, to the host's clock."""

    def __init__(self, first: int, between: Callable[[int, int], float], stamp: Stamp) -> None:
        self._first, self._between, self._stamp = first, between, stamp
        self._since_first, self._origin = [0.0], math.inf

    def reached(self, event: int) -> None:
        """Note that `event` has happened. We always wake late, so the earliest origin is best."""
        now, known = time.perf_counter(), self._first + len(self._since_first)
        self._since_first += [self._between(self._first, n) for n in range(known, event + 1)]
        self._origin = min(self._origin, now - self._since_first[-1])
        self._stamp(self._first, [self._origin + t for t in self._since_first])
