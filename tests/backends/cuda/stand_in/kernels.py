"""A kernel's own source, compiled for the host."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from serrano_py.backends.cuda.modules import header

HERE = Path(__file__).parent
COMPILER = shutil.which("c++")
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-w"]


def library_of(source, *flags, mode=ctypes.RTLD_LOCAL):
    if COMPILER is None:
        pytest.skip("NVRTC has compiled the kernels, and running them takes a C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        command = [COMPILER, *FLAGS, "-x", "c++", "-", *flags, "-o", f"{folder}/kernel.so"]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(f"{folder}/kernel.so", mode)


@functools.cache
def run_grid():
    function = library_of((HERE / "grid.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL).run_grid
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 3]
    return function


class HostKernel:
    def __init__(self, whole):
        self.source = whole.removeprefix(header("hardware.cuh"))
        self.name, parameters = re.search(r"\(THREADS\) (\w+)\(([^)]*)\)", whole).groups()
        self.count = parameters.count(",") + 1
        self.has_barriers = "team_total" in self.source.removeprefix(header("prelude.cuh"))

    @functools.cached_property
    def entry(self):
        run_grid()
        entry = f'extern "C" void entry(void** pointers) {{ call({self.name}, pointers); }}'
        source = (HERE / "host.h").read_text() + self.source + entry
        # Without libstdc++ the link takes a third of the time.
        return library_of(source, "-nodefaultlibs", "-fno-exceptions", "-lgcc").entry

    def bound(self, blocks, threads, pointers):
        """The launch, with a copy of its arguments, as the driver takes one."""
        addresses = (ctypes.c_void_p * self.count).from_address(pointers)
        values, entry = (
            np.array([ctypes.c_int64.from_address(p).value for p in addresses]),
            self.entry,
        )

        def run():
            own = values.ctypes.data + 8 * np.arange(self.count)
            diverged = run_grid()(entry, own.ctypes.data, blocks, threads, self.has_barriers)
            assert not diverged, f"Not every thread of {self.name} came to a barrier."

        return run
