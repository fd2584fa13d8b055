"""The steps of a run as plain data, over symbolic sizes."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from serrano_py.core import settings
from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import DType
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim, Dims, product, variable
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.constants import ConstantExpr

#: The number of threads that share a run, for a back end to choose its tiles by.
WORKERS = variable()
#: The most rows that a run brings to a product which a batch shares. With more, it keeps the
#: processor busy by itself while the next weights arrive.
MOST_SHARED_ROWS = 64


class Home(enum.Enum):
    """Whose memory a buffer is."""

    ARENA = "a part of the run's one block of working memory"
    FEED = "an array that the run was given"
    FIXED = "a constant, a parameter, or something derived from them"
    RESULT = "a new array for the caller"
    LATE = "a container, strings, or an array whose shape depends on data, which its step allocates"


def is_late(dtype: DType) -> bool:
    """Whether its elements refer to other memory, so that no tensor of them is in an arena."""
    return dtype.kind in "OT"


@dataclass(eq=False)
class Buffer:
    """A block of memory that one step writes, or none. Later steps may overwrite it."""

    home: Home
    nbytes: Dim
    expr: ConstantExpr | None = None
    #: Where it is: the index of one of the run's arrays, and an offset into that in bytes.
    base: int = 0
    offset: Dim = 0


@dataclass(frozen=True, eq=False)
class View:
    """A tensor in a buffer."""

    buffer: Buffer
    layout: Layout
    dtype: DType
    #: Whether it is exactly the array that its buffer's expression gives.
    is_as_derived: bool = False

    @staticmethod
    def whole(home: Home, dims: Dims, dtype: DType, expr: ConstantExpr | None = None) -> View:
        buffer = Buffer(home, product(dims) * dtype.itemsize, expr)
        return View(buffer, Layout.dense(dims), dtype, expr is not None)

    @property
    def dims(self) -> Dims:
        return self.layout.dims

    @property
    def size(self) -> Dim:
        return product(self.dims)

    @property
    def byte_offset(self) -> Dim:
        return self.buffer.offset + self.layout.offset * self.dtype.itemsize

    @property
    def fills_buffer(self) -> bool:
        whole = self.size * self.dtype.itemsize == self.buffer.nbytes
        return whole and self.layout.is_dense and self.layout.offset == 0

    def laid_out(self, layout: Layout) -> View:
        return View(self.buffer, layout, self.dtype)


class NamedView(NamedTuple):
    """A value of the graph, for delegates. Its view may hold a narrow float in float32."""

    view: View
    name: str
    dtype: DType


class Growth(NamedTuple):
    """An output that is an input with more along `axis`. Both are fed, as the same memory.

    That may have a narrower type than the two symbols.
    """

    input: Symbol
    output: Symbol
    axis: int
    past: View
    present: View


class Code(Protocol):
    """Compiled code, which lives as long as this object does."""

    address: int


#: One argument of a kernel. A buffer stands for its base, and a view for its offset from there.
Word: TypeAlias = Dim | Buffer | View | Code


class LoopHead(NamedTuple):
    """What a loop does between two iterations. Each pair is a source and a target, both dense."""

    #: The iterations that have begun, and the most that there are: a length, or a tensor.
    begun: View
    limit: Dim | View
    carried: Sequence[tuple[View, View]]
    #: The last iteration's row of each target is written, and the next one's of each source read.
    stacked: Sequence[tuple[View, View]] = ()
    sliced: Sequence[tuple[View, View]] = ()
    #: A carry in even and in odd iterations, and a stack of the values that each begins with.
    saved: Sequence[tuple[View, View, View]] = ()
    #: A bool that says whether an odd number of iterations have ended.
    is_odd: View | None = None
    reverse: bool = False
    #: Where the body reads the iteration's number; and a bool that ends the loop if it is false.
    number: View | None = None
    condition: View | None = None
    #: The random draws of the graph around the loop, from which each iteration gets its own.
    draws: tuple[View, View] | None = None
    #: Whether the draw for traced seeds is handed on unchanged, as it is in a vmap.
    is_map: bool = False


class Predicate(NamedTuple):
    """A launch runs only if the bool `condition` is `way`."""

    condition: View
    way: bool
    #: If the launch is the head of a loop, skipping it ends that loop.
    is_loop_head: bool
    #: The last launch of a side notes in the ledger that the side has been taken.
    is_last: bool


class SharedLaunch(NamedTuple):
    """A product as a batch of runs does it: each tile is some of `weight` by the rows of all."""

    words: Sequence[Word]
    tiles: Dim
    scratch: Dim
    weight: Buffer
    #: This run's rows, or 0 if it has so many that it would gain nothing.
    rows: Dim
    #: What the product costs this run if it goes alone, over all iterations of any loops.
    cost: Dim


@dataclass(eq=False)
class KernelLaunch:
    """A call of native code for each of `tiles` independent parts. `words[0]` is the code."""

    words: Sequence[Word]
    tiles: Dim
    #: The working memory that each tile needs, in bytes.
    scratch: Dim
    #: Roughly the processor cycles of all tiles together.
    cost: Dim
    shared: SharedLaunch | None = None
    #: Whether it only packs a product's operand, which a loop that does not change it does once.
    is_packing: bool = False
    #: Its work in a form that the back end can write into the head of a loop, if it has one.
    inlined: object = None
    #: If this is the end of a loop: the loop's head. The launch before this one goes back to the
    #: head, and the head comes here when it says that the loop is over.
    closes: KernelLaunch | None = None
    is_conditional: bool = False
    #: If this ends a loop or one side of a branch: the steps in that, if a profile shows them.
    #: Their launches are among those of the step that this one is in.
    body: Sequence[Step] = ()
    #: Its weight in a run's progress, if that is not `cost`. The end of a loop bears the cost of
    #: all iterations, so a launch in the body has none, and this is its cost in one of them.
    effort: Dim | None = None
    #: What an error calls a class that it finds to be out of range.
    noun: str | None = None
    #: What the error says, if this is an assertion and it fails.
    problem: str | None = None

    def run_only_if(self, flag: Dim) -> None:
        """Leave it nothing to do in a run whose sizes make `flag` 0, and not 1."""
        self.tiles *= flag
        if self.shared is not None:
            self.shared = self.shared._replace(rows=self.shared.rows * flag)

    @property
    def buffers(self) -> list[Buffer]:
        return [word for word in self.words if isinstance(word, Buffer)]


@dataclass(eq=False)
class PythonLaunch:
    """A call of an operator's `forward`."""

    operator: Operator
    inputs: Sequence[View]
    outputs: Sequence[View]
    cost: Dim
    #: Why a kernel that the back end has could not be used, if that is so.
    failure: str | None = None
    #: The plans for the bodies of a branch or a loop, as they are made.
    bodies: dict[Any, Any] = field(default_factory=dict)
    #: Whether delegates see the steps in them, as they do not if an operator is made of the loop.
    shows_bodies: bool = False
    #: Whether a shortcut may call its `forward` between kernels (`executor/stages.py`).
    can_be_staged: bool = False
    #: As a kernel's. That of a branch or a loop includes a guess at its bodies.
    effort: Dim | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in (*self.inputs, *self.outputs)]

    @cached_property
    def holds_sizes(self) -> bool:
        """Kept, since finding out means going through each setting, which may be a vocabulary."""
        return settings.holds_sizes(self.operator)


Launch: TypeAlias = KernelLaunch | PythonLaunch


@dataclass(eq=False)
class Step:
    """What a delegate sees as one operator: launches that run one after another."""

    operator: Operator
    kind: str
    label: str
    nodes: tuple[str, ...]
    launches: list[Launch]
    #: The buffers that it allocates and writes.
    writes: list[Buffer]
    outputs: Sequence[NamedView]
    #: Whether it has an `async def` to wait for, which may take any time and holds no thread.
    awaits: bool = False
    #: Whether it is a gradient's work.
    is_backward: bool = False
    #: The graph's node, if the step is exactly that node; and then the node's inputs.
    source: Operation | None = None
    inputs: Sequence[NamedView] = ()
    #: The kind and the label that an error blames, if only some of its nodes can fail.
    suspect: tuple[str, str] | None = None
    #: The buffers of earlier steps that it writes to, since their values are no longer needed.
    overwrites: Collection[Buffer] = ()
    #: The steps that must have ended before this one begins, by index.
    after: set[int] = field(default_factory=set)

    def path_to(self, launch: object) -> list[Step]:
        """The nested steps that contain `launch`, from the innermost out to this one.

        It leaves out those of a body that profiles do not show.
        """
        bodies = (each.body for each in self.launches if isinstance(each, KernelLaunch))
        # An inner loop's launches are the outer one's too, and its body comes first.
        steps = [each for body in bodies for each in body if launch in each.launches]
        return [*steps, self]

    @property
    def buffers(self) -> set[Buffer]:
        shown = [value.view.buffer for value in (*self.inputs, *self.outputs)]
        return {*shown, *(buffer for launch in self.launches for buffer in launch.buffers)}
