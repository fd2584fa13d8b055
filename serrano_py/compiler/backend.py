"""What the compiler and the runtime need of a device. Nothing outside `backends` knows more."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering
    from serrano_py.core.device_arrays import Data, DeviceArray
    from serrano_py.core.dtypes import Array, DType
    from serrano_py.core.layout import Layout
    from serrano_py.core.modes import Precision
    from serrano_py.core.operator import Operator
    from serrano_py.plan.plan import BoundPlan
    from serrano_py.plan.segment import Rounding
    from serrano_py.plan.steps import KernelLaunch, Launch, LoopHead, Predicate, View, Word

#: Is told the number of a launch, and the times at which it began and each from there on ended.
Stamp = Callable[[int, Sequence[float]], Any]


class Backend(Protocol):
    """The kernels of one device. Back ends that are equal share what they `keep`."""

    @property
    def device(self) -> int | None:
        """The number of its GPU; None for the CPU."""

    @property
    def inline_threshold(self) -> int:
        """The cost of work that a caller who waits had better do on its own thread."""

    @property
    def narrow_factors(self) -> Collection[DType]:
        """The types below float32 whose products it sums in float32 without a wider copy."""

    @property
    def has_general_formulas(self) -> bool:
        """Whether it has a kernel for `FusedFormulaOperator`, which writes with any strides."""

    @property
    def queue(self) -> Callable[[BoundPlan, Callable[[], None]], Queue] | None:
        """Opens a queue, given what raises once the run is stopped.

        None if its kernels are run by the pool's threads, in the host's memory.
        """

    @property
    def control(self) -> NativeControl | None:
        """None if its kernels cannot be repeated or skipped without Python."""

    def rounding_for(self, precision: Precision) -> Rounding:
        """How it meets a request for less precision: by float32, unless it would be faster."""

    def supports(self, dtype: DType) -> bool:
        """Whether formulas can compute with `dtype`."""

    def writes_as_fast(self, op: Operator, layout: Layout) -> bool:
        """Whether the kernel for `op` loses less by writing this layout than a copy would cost."""

    def lower(self, op: Operator, inputs: list[View], outputs: list[View], step: Lowering) -> bool:
        """Add to `step` the launches that compute `outputs`. False if there is no such kernel."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Data:
        """An array that the kernels can read and write in place, in one run after another."""

    def keep(self, array: Array) -> Any:
        """A weight or a constant, in the memory that the kernels read."""


class NativeControl(Protocol):
    def loop_head(self, head: LoopHead, body: Sequence[Launch]) -> KernelLaunch:
        """The launch that comes before each iteration. It may take the `body`'s work over."""

    def predicate(self, launch: KernelLaunch, predicate: Predicate) -> None:
        """Make `launch` do nothing unless its side of a branch is taken."""

    def alternate(self, launch: KernelLaunch, is_odd: View, words: Sequence[Word]) -> None:
        """Make `launch` take these `words` in place of its own whenever the bool `is_odd`."""


class Failure(NamedTuple):
    """What a kernel has reported. The last two are for an index that is out of range."""

    fault: int
    launch: int
    bad_index: int
    bad_length: int


class Queue(Protocol):
    """One pass through a plan, on a device that has its own memory and works on its own.

    Every method sleeps until the device has done what it was asked, so none is for an event loop.
    """

    def load(self, feeds: Sequence[Data], fixed: Sequence[Any], staying: Collection[int]) -> None:
        """Find memory for the run, and bring to it the feeds that are not on the device.

        The results with the bases `staying` get arrays of their own there.
        """

    def submit(self, launches: range, stamp: Stamp | None, may_replay: bool) -> Failure | None:
        """Run these of the plan's launches, all of which are kernels.

        If it `may_replay`, the device may record them, to run them again as one.
        """

    def must_copy(self, view: View) -> bool:
        """Whether the host lacks the tensor, so that reading it crosses the bus."""

    def read(self, view: View) -> Array:
        """The tensor in the host's memory."""

    def lend(self, view: View) -> DeviceArray | None:
        """The tensor in place, until the next launch. None if its type is only NumPy's."""

    def write(self, view: View, array: Array) -> None: ...

    def result(self, view: View, late: Data | None) -> Data:
        """A result of the plan, on the device if it stays. `late` is one that Python made."""

    def close(self) -> None:
        """Wait for what a stopped run has launched, and give the memory back."""
