"""A stand-in for two GPUs, behind the part of CuPy that the back end uses.

It is as unhelpful as CUDA may be. A stream does nothing until somebody waits for it, and a thread
has no context until it sets the device, which opens one. What would only be slow on a device, such
as a copy that spins behind kernels, is noted in `complaints`. NVRTC is the real one.

Current streams and DLPack follow CuPy 14's `cuda/stream.pyx`, `_core/core.pyx` and
`_core/dlpack.pyx`.
"""

import collections
import ctypes
import functools
import itertools
import os
import threading
import time
from types import SimpleNamespace

import numpy as np

from serrano_py.backends.cuda.gpus import Toolkit
from tests.backends.cuda.stand_in import blas
from tests.backends.cuda.stand_in.kernels import HostKernel
from tests.backends.cuda.stand_in.memory import Memory

TO_DEVICE, TO_HOST = 1, 2
CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLPack's kinds of memory


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class CUDADriverError(CUDARuntimeError):
    pass


class Current(threading.local):
    """For each GPU a thread has a current stream and, apart from it, a stack for `with`."""

    def __init__(self):
        self.gpu, self.has_context = 0, False
        self.streams, self.entered = {}, collections.defaultdict(list)


class Device:
    """`counts` has the launches, the graphs, and the bytes that have crossed the bus."""

    def __init__(self):
        self.complaints, self.counts = [], collections.Counter()
        self.memory, self.current = Memory(self.complaints.append), Current()
        self.pending = collections.defaultdict(collections.deque)
        #: The work of each stream that is being captured, and the threads that have waited.
        self.captures, self.waiters = {}, set()
        self.handles, self.numbers = {}, itertools.count(16)
        #: The GPUs that have a context.
        self.contexts = set()
        self._lock = threading.RLock()

    def resolve(self, stream):
        """The key in `pending`. 0 is the current GPU's default stream, whose key is -gpu."""
        self.contexts.add(self.current.gpu)
        return stream or -self.current.gpu

    def handle(self, item):
        self.handles[number := next(self.numbers)] = item
        return number

    def enqueue(self, stream, work):
        self.captures.get(stream, self.pending[self.resolve(stream)]).append(work)

    def drain(self, stream, is_done=lambda: False):
        while self.pending[stream] and not is_done():
            with self._lock:
                if self.pending[stream] and not is_done():
                    self.pending[stream][0]()
                    self.pending[stream].popleft()
        with self._lock:
            pass


class StandIn(Toolkit):
    def __init__(self, real):
        self.device = device = Device()
        self._blas = blas.library(device)
        cuda = SimpleNamespace(
            **streams_of(device),
            get_elapsed_time=lambda start, end: 1e3 * (end.latest[0] - start.latest[0]),
            **pointers_of(device),
            runtime=runtime_of(device),
            **compilers_of(device, real.cuda.nvrtc),
        )
        self.cupy = SimpleNamespace(cuda=cuda, **arrays_of(device, cuda))

    def library(self, name):
        return {"cublas": self._blas, "nvrtc": None}[name]

    @property
    def driver(self):
        def record(event, stream, flags):
            assert flags == 1 and stream.value in self.device.captures
            self.device.enqueue(stream.value, self.device.handles[event.value].happen)
            return 0

        def get_state(gpu, flags, is_active):
            is_active._obj.value = gpu in self.device.contexts
            return 0

        return SimpleNamespace(cuEventRecordWithFlags=record, cuDevicePrimaryCtxGetState=get_state)


def streams_of(device):
    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.ptr, self._block, self._is_timed = device.handle(self), block, not disable_timing
            self.latest, self._stream = [None], 0

        def happen(self, latest=None):
            (self.latest if latest is None else latest).insert(0, self._is_timed and time.time())

        def record(self, stream):
            assert stream.ptr not in device.captures, "this event would have no time"
            self.latest, self._stream = [], device.resolve(stream.ptr)
            device.enqueue(stream.ptr, functools.partial(self.happen, self.latest))

        def waiting(self):
            return functools.partial(device.drain, self._stream, self.latest.__len__)

        def synchronize(self):
            if not self._block:
                device.complaints.append("A wait would spin.")
            device.waiters.add(threading.get_ident())
            self.waiting()()

    class Graph:
        def __init__(self, works):
            self._works = works

        def launch(self, stream):
            device.counts["graph launches"] += 1
            for work in self._works:
                device.enqueue(stream.ptr, work)

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            assert null or non_blocking
            self.ptr = 0 if null else next(device.numbers)
            self._gpu = None if null else device.current.gpu

        def use(self):
            if self._gpu not in (None, device.current.gpu):
                raise RuntimeError("The stream's device does not match the current device.")
            device.current.streams[device.current.gpu] = self
            return self

        def __enter__(self):
            device.current.entered[device.current.gpu].append(self.use())
            return self

        def __exit__(self, *_):
            """What becomes current is the enclosing `with`'s stream, not the one from before."""
            (entered := device.current.entered[device.current.gpu]).pop()
            (entered[-1] if entered else Stream.null).use()

        def wait_event(self, event):
            device.enqueue(self.ptr, event.waiting())

        def begin_capture(self):
            device.captures[self.ptr] = []

        def end_capture(self):
            device.counts["graphs"] += 1
            return Graph(device.captures.pop(self.ptr))

    def get_current_stream():
        return device.current.streams.get(device.current.gpu, Stream.null)

    Stream.null = Stream(null=True)
    return {each.__name__: each for each in (Stream, Event, get_current_stream)}


def runtime_of(device):
    def set_device(number):
        device.current.gpu, device.current.has_context = number, True
        device.contexts.add(number)

    def memcpy(target, source, nbytes, kind, stream):
        if (
            any(not hasattr(work, "is_transfer") for work in list(device.pending[stream]))
            and stream
        ):
            device.complaints.append("A copy would spin behind other work.")
        device.counts["bytes to device" if kind == TO_DEVICE else "bytes to host"] += nbytes
        device.memory.check(target if kind == TO_DEVICE else source, nbytes)
        transfer(stream, lambda: ctypes.memmove(target, source, nbytes))

    def memset(address, value, nbytes, stream):
        transfer(stream, functools.partial(device.memory.check(address, nbytes).fill, value))

    def transfer(stream, work):
        work.is_transfer = True
        device.enqueue(stream, work)

    properties = {"major": 8, "minor": 0, "multiProcessorCount": 1}
    return SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda number: properties,
        getDevice=lambda: device.current.gpu,
        setDevice=set_device,
        memcpyHostToDevice=TO_DEVICE,
        memcpyDeviceToHost=TO_HOST,
        memcpyAsync=memcpy,
        memsetAsync=memset,
    )


def compilers_of(device, real):
    by_program, by_image = {}, {}

    def create_program(source, name, headers, include_names):
        by_program[program := real.createProgram(source, name, headers, include_names)] = source
        return program

    def compile_program(program, options):
        """The image is never run, so it need not be optimised."""
        real.compileProgram(program, (*options, "--Ofast-compile=max"))

    def get_cubin(program):
        by_image[image := real.getCUBIN(program)] = by_program.pop(program)
        return image

    def get_function(module, name):
        assert device.handles[module].name == name
        return module

    def launch(function, blocks, y, z, threads, ty, tz, shared, stream, pointers, extra):
        assert device.current.has_context and 0 < blocks < 2**31
        assert (y, z, ty, tz, shared, extra) == (1, 1, 1, 1, 0, 0)
        device.counts["launches"] += 1
        device.counts[f"launches on {stream}"] += 1
        device.enqueue(stream, device.handles[function].bound(blocks, threads, pointers))

    names = "NVRTCError getSupportedArchs getPTX getProgramLog destroyProgram"
    passed_on = {name: getattr(real, name) for name in names.split()}
    return {
        "nvrtc": SimpleNamespace(
            createProgram=create_program,
            compileProgram=compile_program,
            getCUBIN=get_cubin,
            **passed_on,
        ),
        "driver": SimpleNamespace(
            CUDADriverError=CUDADriverError,
            moduleLoadData=lambda image: device.handle(HostKernel(by_image.pop(image))),
            moduleGetFunction=get_function,
            moduleUnload=device.handles.pop,
            launchKernel=launch,
        ),
    }


def pointers_of(device):
    class UnownedMemory:
        def __init__(self, ptr, size, owner, device_id):
            self.memory = device.memory.check(ptr, size) if size else np.empty(0, np.uint8)
            self.dlpack_device = CUDA, device_id

    class MemoryPointer:
        def __init__(self, mem, offset):
            self.mem, self.offset = mem, offset
            self.ptr = mem.memory.ctypes.data + offset

    def alloc(size):
        device.counts[f"blocks of {size}"] += 1
        device.contexts.add(device.current.gpu)
        return MemoryPointer(device.memory.allocate(size, (CUDA, device.current.gpu)), 0)

    def malloc_managed(size):
        (pointer := alloc(size)).mem.dlpack_device = CUDA_MANAGED, device.current.gpu
        return pointer

    return {each.__name__: each for each in (UnownedMemory, MemoryPointer, alloc, malloc_managed)}


def arrays_of(device, cuda):
    process = os.getpid()

    class ndarray:
        def __init__(self, shape, dtype, memptr, strides=None):
            self._mem, memory = memptr.mem, memptr.mem.memory
            self._values = values = np.ndarray(shape, dtype, memory, memptr.offset, strides)
            self.data = SimpleNamespace(ptr=values.ctypes.data if values.size else 0)
            for name in ("shape", "dtype", "strides", "flags", "nbytes"):
                setattr(self, name, getattr(values, name))

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

        def __len__(self):
            return len(self._values)

        def __getitem__(self, index):
            index = index if isinstance(index, tuple) else (index,)
            # One element is an array too, which NumPy makes it only if there is an ellipsis.
            return self._view(self._values[index if ... in index else (*index, ...)])

        def view(self, dtype):
            return self._view(self._values.view(dtype))

        def item(self):
            return self.get().item()

        def transpose(self, axes):
            return self._view(self._values.transpose(axes))

        def _view(self, part):
            offset = part.ctypes.data - self._mem.memory.ctypes.data if part.size else 0
            first = cuda.MemoryPointer(self._mem, offset)
            return ndarray(part.shape, part.dtype, first, part.strides)

        def __dlpack_device__(self):
            if os.getpid() != process:
                raise CUDARuntimeError(3)
            return self._mem.dlpack_device

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            """It orders the current stream of the current GPU, wherever the array is."""
            if self.dtype.type.__module__ != "numpy" and self.dtype.name != "bfloat16":
                raise BufferError("dtype is not supported for dlpack export")
            assert stream in (None, 1) and dl_device in (None, (CPU, 0))
            if dl_device:
                synchronize()
            elif (current := cuda.get_current_stream()).ptr:
                (event := cuda.Event()).record(current)
                cuda.Stream.null.wait_event(event)
            if stream is None and self._mem.dlpack_device[0] == CUDA_MANAGED:
                return self._values.__dlpack__(max_version=max_version)  # NumPy reads these
            return SimpleNamespace(array=self)

        def get(self, order="C"):
            synchronize()
            device.counts["bytes to host"] += self._values.nbytes
            return self._values.copy(order)

    def synchronize():
        device.waiters.add(threading.get_ident())
        device.drain(device.resolve(cuda.get_current_stream().ptr))

    def empty(shape, dtype):
        return ndarray(shape, dtype, cuda.alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize))

    def asarray(array):
        (result := empty(array.shape, array.dtype))._values[...] = array
        return result

    def copyto(target, source):
        stream = cuda.get_current_stream().ptr
        device.enqueue(stream, lambda: np.copyto(target._values, source._values))

    def from_dlpack(source):
        before = cuda.runtime.getDevice()
        try:
            cuda.runtime.setDevice(source.__dlpack_device__()[1])
            return source.__dlpack__(stream=cuda.get_current_stream().ptr or 1).array[...]
        finally:
            cuda.runtime.setDevice(before)

    return {each.__name__: each for each in (ndarray, empty, asarray, copyto, from_dlpack)}
