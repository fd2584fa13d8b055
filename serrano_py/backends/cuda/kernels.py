"""Writing a kernel: a body in CUDA C, and arguments from which its signature follows."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import numpy as np

from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.backends.cuda.modules import ModuleCache
from serrano_py.compiler.lowering import Lowering
from serrano_py.core import sizes
from serrano_py.core.dtypes import BOOL, DType
from serrano_py.core.sizes import Dim, ceil_divide
from serrano_py.plan.steps import KernelLaunch, View, Word

#: The threads in a block, as in `prelude.cuh`.
THREADS = 256
#: How many elements of a row one thread takes at once, so that several loads are in flight.
SHARE = 4

# Costs are nanoseconds. The rates are at the slow end, so as not to launch too far ahead.
_LAUNCH = 2_000
_BYTES, _OPERATIONS = 8, 128  # in a nanosecond, on one multiprocessor

_FOR_EACH = """\
const i64 element = thread_number();
if (element >= size) return;
i64 rest = element;
"""


def c_type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def team_for(length: Dim) -> Dim:
    """The size of the *team* of threads that share a row: a power of two, up to a whole block."""
    return sizes.apply(_team, length, nonnegative=True)


def _team(length: int) -> int:
    return min(THREADS, 1 << max(0, (length - 1) // SHARE).bit_length())


class CudaEmitter:
    """What an operator's lowering uses to add launches to the step that is being built."""

    def __init__(self, lowering: Lowering, gpu: Gpu) -> None:
        self._lowering, self._gpu = lowering, gpu
        self.allocate, self.dense, self.derive = lowering.allocate, lowering.dense, lowering.derive
        self.copy, self.fast_math = lowering.copy, lowering.fast_math

    def cost(self, nbytes: Dim, operations: Dim = 0) -> Dim:
        work = nbytes * (_OPERATIONS // _BYTES) + operations
        return _LAUNCH + work // (_OPERATIONS * self._gpu.processors)

    def launch(self, name: str, body: str, threads: Dim, cost: Dim, /, **arguments: Any) -> None:
        """Run `body` in at least this many threads. It knows the `arguments` by their names.

        A view is a pointer, a size is an `i64`, and a NumPy scalar keeps its type. None of their
        values is in the source, so one kernel serves every shape. The body also has a `report`.
        """
        parameters = ["u64* record", "i64 launch"]
        words: list[Word] = []
        for key, value in arguments.items():
            if isinstance(value, View):
                parameters.append(f"{c_type(value.dtype)}* {key}")
            elif isinstance(value, np.generic):
                parameters.append(f"{c_type(value.dtype)} {key}")
                value = int.from_bytes(value.tobytes(), "little", signed=True)
            else:
                parameters.append(f"i64 {key}")
            words.append(value)
        source = (
            f'extern "C" __global__ void __launch_bounds__(THREADS) {name}(\n'
            f"    {', '.join(parameters)}\n) {{\n"
            f"    [[maybe_unused]] const Report report{{record, launch}};\n"
            f"{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n}}\n"
        )
        may_fault = re.search(r"\breport\b", body) is not None
        kernel = self._gpu.own(ModuleCache).kernel(name, source, may_fault)
        self.add(kernel, words, ceil_divide(threads, THREADS), cost)

    def for_each(self, name: str, body: str, size: Dim, cost: Dim, /, **arguments: Any) -> None:
        """Run `body` once for each `element` below `size`. `rest` is a copy of that, to `peel`."""
        self.launch(name, _FOR_EACH + body, size, cost, size=size, **arguments)

    def add(self, code: Any, arguments: list[Word], tiles: Dim, cost: Dim) -> None:
        """Each run fills in the two words after the code, and turns the views into addresses."""
        buffers = [word.buffer for word in arguments if isinstance(word, View)]
        self.last = KernelLaunch([code, 0, 0, *arguments, *buffers], tiles, 0, cost)
        self._lowering.launch(self.last)


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
