"""From fused nodes to steps. Views and copies are the same on every device; kernels are not."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

from serrano_py.compiler import naming
from serrano_py.compiler.backend import Backend
from serrano_py.compiler.bodies import NotNativeError
from serrano_py.compiler.branches import lower_branch
from serrano_py.compiler.fused import FusedWindowOperator
from serrano_py.compiler.fusion import FusedNode, fuse
from serrano_py.compiler.in_place import Residents, are_worth_moving, thin_frame
from serrano_py.compiler.loops import iterations_of, lower_loop
from serrano_py.compiler.piecewise import Joined, boxes
from serrano_py.compiler.primitives import Category, can_refuse, category_of
from serrano_py.compiler.python_launches import awaits, interpreting_cost, python_launch
from serrano_py.compiler.trace import Trace
from serrano_py.core import settings
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import DType, is_string
from serrano_py.core.faults import LinkError
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Operator
from serrano_py.core.progress import Stage, through
from serrano_py.core.sizes import Dims
from serrano_py.core.text import printable
from serrano_py.graph.autodiff import GradientOperator
from serrano_py.graph.control import ControlFlow, IfOperator, all_operations, shows_bodies
from serrano_py.graph.loops import LoopOperator
from serrano_py.graph.operation import Operation
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import is_pure
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import ScatterOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.operators.views import Assembly, IdentityOperator, TransposeOperator, ViewOperator
from serrano_py.plan.constants import ConstantExpr, Derived
from serrano_py.plan.steps import (
    Buffer,
    Home,
    Launch,
    NamedView,
    PythonLaunch,
    Step,
    View,
)
from serrano_py.scalar.expression import argument, constant

_log = logging.getLogger("serrano_py")


class Lowering:
    """Builds the steps of one plan. A back end adds to the step in hand by the public methods."""

    def __init__(
        self, trace: Trace, backend: Backend, feeds: dict[Symbol, View], is_in_loop: bool = False,
        donated: Collection[Buffer] = (), destinations: Mapping[Symbol, View] | None = None,
    ) -> None:  # fmt: skip
        """A body may overwrite its `donated` feeds. A loop wants its carry at `destinations`."""
        self.is_in_loop = is_in_loop
        self.steps: list[Step] = []
        self.fast_math = trace.options.fast_math
        self.trace, self.backend = trace, backend
        self._provenance, self._residents = trace.provenance, Residents(feeds)
        self._donated, self._destinations = donated, destinations or {}
        self._launches: list[Launch] = []
        self._writes: list[Buffer] = []
        self._overwrites: set[Buffer] = set()
        self._derivable: set[View] = set()
        self._sources = naming.sources_of(trace)
        self._writers: dict[Buffer, Step] = {}
        self._kept: set[Symbol] = set()
        self._in_hand: Operation | None = None

    def allocate(self, dims: Dims, dtype: DType, home: Home = Home.ARENA) -> View:
        view = View.whole(home, dims, dtype)
        self._writes.append(view.buffer)
        return view

    def zeros(self, dims: Dims, dtype: DType, target: View | None = None) -> View:
        target = target or self.allocate(dims, dtype)
        self.compute(FormulaOperator([constant(0, dtype)], dims), [], [target])
        return target

    def adopt(self, buffers: Sequence[Buffer]) -> None:
        """Make the buffers of a body's step this step's own."""
        self._writes += buffers

    def launch(self, launch: Launch) -> None:
        self._launches.append(launch)

    def missed(self, path: str, reason: str) -> None:
        """Report that the step in hand cannot take a speed path."""
        if self._in_hand is not None:
            self.trace.missed(path, reason, self._in_hand)

    def dense(self, view: View) -> View:
        """`view` itself if its elements lie in order, and else a copy."""
        return view if view.layout.is_dense else self.copy(view)

    def copy(self, view: View, target: View | None = None) -> View:
        if is_string(view.dtype):
            target = self.allocate((0,) * len(view.dims), view.dtype, Home.LATE)
            self._call_forward(IdentityOperator(), [view], [target])
            return target
        target = target or self.allocate(view.dims, view.dtype)
        self.compute(FormulaOperator([argument(0, view.dtype)], view.dims), [view], [target])
        return target

    def expression_of(self, view: View) -> ConstantExpr | None:
        """What `view` is computed from ahead of the runs; None if it is not that fixed."""
        return view.buffer.expr if view in self._derivable else None

    def derive(self, view: View, *ops: Operator) -> View | None:
        """`view` put through each of `ops` in order, ahead of the runs too."""
        if (expr := self.expression_of(view)) is None:
            return None
        for op in ops:
            expr = Derived(op, [expr])
        return View.whole(Home.FIXED, expr.spec.dims, expr.spec.dtype, expr)

    # The compiler's side.

    def add_trace(self, results: Iterable[Symbol]) -> None:
        """Fuse and lower what `results` need. Graphs and bodies alike come this way."""
        trace = self.trace
        kept = self._kept = {*results, *trace.roots}
        # Placing a slice asks the same questions of its bounds as inferring its shape did.
        with trace.assumptions.active():
            nodes = fuse(trace, ancestors(kept, trace.constant_exprs), kept, self.backend)
            self._residents.expect(nodes, kept)
            self._add_nodes(nodes)

    def _add_nodes(self, nodes: Sequence[FusedNode]) -> None:
        for source, group in itertools.groupby(
            through(nodes, Stage.COMPILING), self._pinned_source
        ):
            if source is not None:
                self._add_pinned(source, list(group))
                continue
            for node in group:
                self._lower(node)
                self._close(node)
                self._residents.now += 1

    def result(self, symbol: Symbol, name: str, gradient_for: Sequence[str]) -> View:
        """`symbol` in an array of its own, which the caller may keep.

        A gradient is the result of a gradient's step, under the names of what it is for.
        """
        view = self.view(symbol)
        writer = self._writers.get(view.buffer)
        is_own = view.buffer.home is Home.ARENA and view.fills_buffer
        if view.buffer.home is not Home.LATE:
            if not is_own or (gradient_for and not (writer and writer.is_backward)):
                view, op = self.copy(view), IdentityOperator(operator_label=name)
                writer = self._finish(op, "Copy", name, (), [NamedView(view, name, view.dtype)])
                writer.is_backward = bool(gradient_for)
            if view.buffer.home is Home.ARENA:
                view.buffer.home = Home.RESULT
        if gradient_for and writer and not isinstance(writer.operator, GradientOperator):
            others = [y for y in writer.outputs if y.view.buffer is not view.buffer]
            writer.outputs = [*others, *(NamedView(view, x, view.dtype) for x in gradient_for)]
        return view

    def close_copies(self) -> None:
        """Make a step of the copies that were asked for since the last node."""
        if self._launches:
            self._finish(IdentityOperator(), "Copy", "Copy", (), [])

    def view(self, symbol: Symbol) -> View:
        if (view := self._residents.views.get(symbol)) is None:
            expr = self.trace.constant_exprs.get(symbol) or self.trace.volatile[symbol]
            view = View.whole(Home.FIXED, symbol.spec.dims, symbol.dtype, expr)
            self._residents.place(symbol, view)
            if symbol in self.trace.constant_exprs:
                self._derivable.add(view)
        return view

    def starting_as(self, y: Symbol, x: Symbol, also_read: Sequence[Symbol]) -> View:
        """The memory of the result `y`, holding `x` for the node in hand to update.

        It is the memory of `x` itself if this node is the last to need that, and else a copy.
        """
        old = self.view(x)
        if not self._can_take_over(x, also_read):
            return self.copy(old, self.view(y))
        for survivor in self._residents.survivors(old.buffer, also_read):
            self._residents.place(survivor, self.copy(self.view(survivor)))
        self._overwrites.add(old.buffer)
        return self.relocate(y, old.buffer)

    def donate(self, symbols: Sequence[Symbol]) -> set[Buffer]:
        """The buffers of those of the node's inputs, the `symbols`, that its body may overwrite."""
        donated = {self.view(x).buffer for n, x in enumerate(symbols) if self._is_spent(symbols, n)}
        self._overwrites |= donated
        return donated

    def relocate(self, y: Symbol, buffer: Buffer) -> View:
        """Give the result `y` a `buffer` that the node overwrites, in place of a new one."""
        own = self.view(y)
        if own.buffer in self._writes:
            self._writes.remove(own.buffer)
        self._residents.place(y, view := View(buffer, own.layout, own.dtype))
        return view

    def _is_writable(self, view: View) -> bool:
        """Whether `view` is all of a buffer that an earlier step has made, or that is donated."""
        is_own = view.buffer.home is Home.ARENA and view.buffer in self._writers
        return view.fills_buffer and (is_own or view.buffer in self._donated)

    def _is_spent(self, inputs: Sequence[Symbol], index: int) -> bool:
        """Whether the node in hand may overwrite this one of its `inputs`, once it has read it."""
        view, others = self.view(inputs[index]), [*inputs[:index], *inputs[index + 1 :]]
        return self._is_writable(view) and not self._residents.survivors(view.buffer, others)

    def _can_take_over(self, x: Symbol, also_read: Sequence[Symbol] = ()) -> bool:
        if not self._is_writable(view := self.view(x)):
            return False
        survivors = self._residents.survivors(view.buffer, also_read)
        return all(y is not x for y in survivors) and are_worth_moving(survivors, view)

    def _residual_of(self, node: FusedNode, outputs: Sequence[View]) -> Buffer | None:
        """An image that only the epilogue of a window still reads, which the result may replace.

        The epilogue then writes to cache lines that it has just fetched, and not to as many others.
        """
        op = node.operator
        if not (isinstance(op, FusedWindowOperator) and self.trace.options.is_for_cpu):
            return None
        result, *more = outputs
        if more or result.buffer not in self._writes:
            return None
        for index, view in enumerate(map(self.view, node.inputs)):
            is_alike = view.layout == result.layout and view.dtype == result.dtype
            if index >= op.count and is_alike and self._is_spent(node.inputs, index):
                return view.buffer
        return None

    def _pinned_source(self, node: FusedNode) -> Operation | None:
        last = node.members[-1]
        return self._provenance.origins[last] if self._provenance.is_pinned(last) else None

    def _add_pinned(self, source: Operation, nodes: list[FusedNode]) -> None:
        inputs, outputs = self._provenance.pinned[source]
        for node in nodes:
            self._lower(node)
            self._residents.now += 1
        for y in outputs:
            if self.view(y).buffer not in self._writes:
                self._residents.place(y, self.copy(self.view(y)))
        op, names = source.operator, [y.name for y in source.outputs]
        if isinstance(op, GradientOperator):
            names = op.names_of_results(source.inputs)
        shown = self._named(outputs, names, source.outputs)
        step = self._finish(op, op._operator_kind, source.name, (source.name,), shown)
        step.source, step.is_backward = (
            source,
            source.is_backward or isinstance(op, GradientOperator),
        )
        step.inputs = self._named(inputs, [x.name for x in source.inputs], source.inputs)

    def _named(
        self, values: Sequence[Symbol], names: Sequence[str], sources: Sequence[Symbol]
    ) -> list[NamedView]:
        triples = zip(values, names, sources, strict=True)
        return [NamedView(self.view(y), name, source.dtype) for y, name, source in triples]

    def _close(self, node: FusedNode) -> None:
        """Make a step of what lowering `node` launched, if it launched anything."""
        if not self._launches:
            return
        members = [member for member in node.members if member in self._provenance.origins]
        names, kinds = self._names_of(members)
        kind = naming.kind_of(node, kinds or [node.operator._operator_kind])
        label = naming.label_of(names or [kind])
        op = settings.replace(node.operator, _operator_label=label, computation_delegate=None)
        step = self._finish(op, kind, label, names, [self._shown(y, label) for y in node.outputs])
        step.is_backward = any(self._provenance.origins[member].is_backward for member in members)
        names, kinds = self._names_of([each for each in members if can_refuse(each.operator)])
        if names:
            step.suspect = kinds[0] if len(set(kinds)) == 1 else kind, naming.label_of(names)

    def _names_of(self, members: Sequence[Operation]) -> tuple[tuple[str, ...], list[str]]:
        """The names and the kinds of the graph's nodes that these stem from."""
        sources = dict.fromkeys(self._provenance.named_after[member] for member in members)
        return tuple(x.name for x in sources), [x.operator._operator_kind for x in sources]

    def _shown(self, y: Symbol, label: str) -> NamedView:
        """`y` as the value of the graph that it stands for, if there is one."""
        view = self.view(y)
        part = NamedView(view, f"{label}.part", y.dtype)
        if y not in self._sources:
            return part
        source, views = self._sources[y]
        for each in views:
            assert isinstance(each.operator, ViewOperator)
            dims = each.outputs[0].spec.dims
            if (layout := each.operator.view(view.layout, dims)) is None:
                return part
            view = view.laid_out(layout._replace(dims=dims))
        return NamedView(view, source.name, source.dtype)

    def _finish(
        self, op: Operator, kind: str, label: str, nodes: tuple[str, ...], outputs: list[NamedView]
    ) -> Step:
        step = Step(op, kind, label, nodes, self._launches, self._writes, outputs)
        step.awaits = any(awaits(x.operator) for x in step.launches if isinstance(x, PythonLaunch))
        step.overwrites = self._overwrites
        self._writers |= dict.fromkeys([*self._writes, *self._overwrites], step)
        self._launches, self._writes, self._overwrites = [], [], set()
        self.steps.append(step)
        return step

    def _lower(self, node: FusedNode, target: View | None = None) -> None:
        """A node that is a part of an assembly writes to its `target` there."""
        check_cancelled()
        self._in_hand = node.members[0]
        op, as_written = node.operator, node.members[-1] in self.trace.as_written
        if isinstance(op, Assembly) and not as_written:
            self._assemble(op, node, target)
            return
        if isinstance(op, UpdateSliceOperator) and not as_written:
            self._update_slice(op, node)
            return
        if isinstance(op, FormulaOperator) and node.parts:
            self._compute_piecewise(op, node, target)
            return
        inputs = [self.view(x) for x in node.inputs]
        if isinstance(op, ViewOperator) and not as_written:
            (y,) = node.outputs
            self._residents.place(y, self._look(op, inputs[0], y.spec.dims))
            return
        outputs = self._outputs(node, target)
        if as_written and isinstance(op, ControlFlow):
            self._control(op, node, inputs, outputs)
        elif as_written:
            if category_of(op) is not Category.CALL and is_pure(op):
                has_strings = any(is_string(x.dtype) for x in node.inputs)
                reason = "data decides one of its settings or shapes"
                self.missed("native kernel", "strings have none" if has_strings else reason)
            self._call_forward(op, inputs, outputs)
        elif isinstance(op, ScatterOperator):  # whose kernels update their result
            result = self.starting_as(node.outputs[0], node.inputs[0], node.inputs[1:])
            self.compute(op, [result, *map(self.view, node.inputs[1:])], [result])
        elif target is None and (buffer := self._residual_of(node, outputs)):
            self._overwrites.add(buffer)
            self.compute(op, inputs, [self.relocate(node.outputs[0], buffer)])
        else:
            self.compute(op, inputs, outputs)

    def _control(
        self, op: ControlFlow, node: FusedNode, inputs: list[View], outputs: list[View]
    ) -> None:
        """Native code if possible, and else a launch in which Python interprets it."""
        is_shown = shows_bodies(self._provenance.named_after.get(node.members[-1]))
        try:
            self._require_native(op, [*inputs, *outputs], is_shown)
            if isinstance(op, IfOperator):
                lower_branch(self, op, node.inputs, node.outputs, is_shown)
            else:
                assert isinstance(op, ScanOperator | LoopOperator)
                lower_loop(self, op, node.inputs, node.outputs, is_shown)
        except NotNativeError as reason:
            if self.is_in_loop or isinstance(op, ScanOperator | LoopOperator):
                self.missed("native control flow", str(reason))
            launch = self._call_forward(op, inputs, outputs)
            launch.effort = launch.cost + interpreting_cost(op, iterations_of(op, inputs))
            launch.shows_bodies = is_shown

    def _require_native(self, op: ControlFlow, operands: Sequence[View], is_shown: bool) -> None:
        is_loop = isinstance(op, ScanOperator | LoopOperator)
        if self.backend.control is None:
            raise NotNativeError("this device has no native control flow")
        if op._has_effects or (is_shown and self.trace.options.interprets):
            raise NotNativeError("it holds a user's code, or a node that a delegate watches")
        is_predicated = isinstance(op, IfOperator) and (self.is_in_loop or not op._shows_bodies)
        if not (is_loop or is_predicated):
            raise NotNativeError("only a loop, and a branch inside one, is compiled whole")
        inner = (each for body in op.bodies for each in all_operations(body.operations))
        if any(is_string(x.dtype) for each in inner for x in (*each.inputs, *each.outputs)):
            raise NotNativeError("it works on strings")
        if any(x.buffer.home is Home.LATE for x in operands):
            raise NotNativeError("it takes or gives a sequence, or a shape that depends on data")

    def _look(self, op: ViewOperator, x: View, dims: Dims) -> View:
        layout = op.view(x.layout, dims)
        if layout is None:
            x = self.copy(x)
            layout = op.view(x.layout, dims)
            assert layout is not None
        return x.laid_out(layout._replace(dims=dims))  # in the very forms that its readers have

    def _outputs(self, node: FusedNode, target: View | None) -> list[View]:
        outputs = [
            target or self._destination(node, y) or self._output(node.operator, y)
            for y in node.outputs
        ]
        for y, view in zip(node.outputs, outputs, strict=True):
            self._residents.place(y, view)
        return outputs

    def _destination(self, node: FusedNode, y: Symbol) -> View | None:
        """The loop's own memory for the carry `y`, if the last carry is no longer needed there."""
        if (carry := self._destinations.get(y)) is None:
            return None
        carry = carry.laid_out(Layout.dense(y.spec.dims))
        is_free = not self._residents.survivors(carry.buffer)
        if not (is_free and self._residents.reads_only_in_step(node, carry)):
            return None
        self._overwrites.add(carry.buffer)
        return carry

    def _output(self, op: Operator, y: Symbol) -> View:
        """Memory for `y`, in the order that a transpose which follows will make dense."""
        if y in self.trace.late:
            return self.allocate((0,) * y.ndim, y.dtype, Home.LATE)
        view = self.allocate(y.spec.dims, y.dtype)
        readers = [reader.operator for reader in y.readers]
        if len(readers) == 1 and type(readers[0]) is TransposeOperator and y.ndim:
            layout = Layout.stored_in(readers[0].order(y.ndim), y.spec.dims)
            if y not in self._kept and self.backend.writes_as_fast(op, layout):
                return view.laid_out(layout)
        return view

    def _assemble(self, op: Assembly, node: FusedNode, target: View | None) -> None:
        """Put each piece in its region: by the kernel that makes it if possible, else by a copy."""
        pieces, (y,) = node.inputs, node.outputs
        # If it grows, it is fed, and has the first piece in its place already.
        grows = y in self._residents.views
        (result,) = [self.view(y)] if grows else self._outputs(node, target)
        if grows:
            self.adopt([result.buffer])
        if op.has_gaps:
            self.zeros(result.dims, result.dtype, result)
        regions = op.regions(result.layout, [x.spec.dims for x in pieces])
        for x, region in [*zip(pieces, regions, strict=True)][grows:]:
            if x in node.parts:
                self._lower(node.parts[x], result.laid_out(region._replace(dims=x.spec.dims)))
            else:
                self.copy(self.view(x), result.laid_out(region))

    def _update_slice(self, op: UpdateSliceOperator, node: FusedNode) -> None:
        """In place if possible. The kernel that makes the value writes it there, if it can."""
        (x, value), part = node.inputs, node.parts.get(node.inputs[1])

        def window_of(whole: View) -> View:
            window = op.window(whole.layout)
            return whole.laid_out(window.reshape(value.spec.dims) or window if part else window)

        is_in_step = part and self._residents.reads_only_in_step(part, window_of(self.view(x)))
        needs_copy = not (is_in_step and self._can_take_over(x))
        if part and needs_copy and (edges := thin_frame(op, x.spec.dims)):
            old, (new,) = self.view(x), self._outputs(node, self.allocate(x.spec.dims, x.dtype))
            self._lower(part, window_of(new))
            for edge in edges:
                self.copy(*(each.laid_out(edge.window(each.layout)) for each in (old, new)))
            return
        if part and not is_in_step and self._can_take_over(x):
            self._lower(part)  # to memory of its own, since it reads what the update overwrites
            part = None
        self._outputs(node, None)
        window = window_of(self.starting_as(node.outputs[0], x, [] if part else [value]))
        if part:
            self._lower(part, window)
        else:
            source = self.view(value)
            self.copy(source.laid_out(source.layout.broadcast(window.dims)), window)

    def _compute_piecewise(self, op: FormulaOperator, node: FusedNode, target: View | None) -> None:
        def operand(x: Symbol) -> View | Joined:
            if (part := node.parts.get(x)) is None:
                return self.view(x)
            assert isinstance(part.operator, ConcatOperator)
            return Joined(part.operator.axis % x.ndim, [*map(self.view, part.inputs)])

        outputs, count = self._outputs(node, target), len(node.inputs)
        for dims, views in boxes(outputs[0].dims, [*map(operand, node.inputs), *outputs]):
            self.compute(FormulaOperator(op.roots, dims), views[:count], views[count:])

    def compute(self, op: Operator, inputs: list[View], outputs: list[View]) -> None:
        launched, failure = len(self._launches), None
        try:
            if self.backend.lower(op, inputs, outputs, self):
                return
        except LinkError as error:
            failure = str(error)
            _log.warning("%s runs as slower NumPy code: %s", printable(op._operator_kind), failure)
        del self._launches[launched:]
        if category_of(op) is not Category.CALL and is_pure(op):
            self.missed("native kernel", failure or "the device has none for these types")
        self._call_forward(op, inputs, outputs, failure)

    def _call_forward(
        self, op: Operator, inputs: list[View], outputs: list[View], failure: str | None = None
    ) -> PythonLaunch:
        self._launches.append(launch := python_launch(op, inputs, outputs, failure))
        return launch
