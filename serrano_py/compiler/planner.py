"""The compiler from end to end: a segment goes in, and a plan comes out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from serrano_py.compiler import memory
from serrano_py.compiler.backend import Backend
from serrano_py.compiler.growth import grow_in_place
from serrano_py.compiler.lowering import Lowering
from serrano_py.compiler.trace import Trace
from serrano_py.core.assumptions import Assumptions, fits
from serrano_py.core.errors import InputError
from serrano_py.core.garbage import collector_paused
from serrano_py.core.sizes import Size, variable
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.plan.plan import Plan
from serrano_py.plan.segment import DRAW, CompileOptions, Segment
from serrano_py.plan.steps import Home, View, is_late
from serrano_py.plan.strides import layout_of


@collector_paused()
def make_plan(
    segment: Segment, options: CompileOptions, backend: Backend, sizes: Sequence[int] | None
) -> Plan:
    """A plan that accepts `sizes`. Without them, one for the sizes that are most likely."""
    narrow_factors, is_for_cpu = frozenset(backend.narrow_factors), backend.device is None
    rounding = backend.rounding_for(options.rounding.precision)
    options = replace(
        options, rounding=rounding, narrow_factors=narrow_factors, is_for_cpu=is_for_cpu
    )
    if sizes is None:
        trace = _likely_trace(segment, options)
    else:
        trace = _trace(segment, options, sizes, real=True)
    try:
        return _plan_of(segment, trace, backend)
    finally:
        trace.dismantle()


def _plan_of(segment: Segment, trace: Trace, backend: Backend) -> Plan:
    assumptions = trace.assumptions
    rest = _remainder(segment, trace)
    handed_on = [x for x in (rest.inputs if rest else ()) if x not in segment.inputs]
    growths = grow_in_place(segment, handed_on, trace)  # first, since it may narrow an output
    wanted = {x: y for x in (*segment.outputs, *handed_on) if (y := trace.value_of(x)) is not None}

    feeds = {
        x: View.whole(Home.LATE if is_late(y.dtype) else Home.FEED, y.spec.dims, y.dtype)
        for x, y in trace.feeds.items()
    }
    for x in segment.patterns.keys() & feeds.keys():
        feeds[x] = feeds[x].laid_out(
            layout_of(segment.patterns[x], feeds[x].dims, segment.variables)
        )
    needed = list(wanted.values())
    if backend.queue:
        growths = [growth for growth in growths if backend.supports(growth.past.dtype)]
    for growth in growths:
        feeds |= {growth.input: growth.past, growth.output: growth.present}
    views = {
        trace.feeds[x] if x in trace.feeds else wanted.pop(x): view for x, view in feeds.items()
    }
    lowering = Lowering(trace, backend, views)
    lowering.add_trace(needed)
    gradient_for: dict[Symbol, list[str]] = defaultdict(list)
    for name, x in trace.options.gradients.items():
        gradient_for[x].append(name)
    results = {x: lowering.result(y, x.name, gradient_for[x]) for x, y in wanted.items()}
    # A feed that only a later segment reads is left alone, so that it can grow in place there.
    read = {buffer for step in lowering.steps for buffer in step.buffers}
    read |= {view.buffer for view in results.values()}
    feeds = {x: view for x, view in feeds.items() if view.buffer in read or not rest}
    arena = memory.arrange(lowering.steps, lambda dim: assumptions.example(dim) or 0)
    guards = list(assumptions.guards)
    carried = {*trace.options.carried, *trace.options.carried.values()}
    plan = Plan(
        segment, backend, guards, lowering.steps, feeds, results, arena, rest, growths, carried
    )
    plan.misses = list(trace.misses)
    return plan


def _likely_trace(segment: Segment, options: CompileOptions) -> Trace:
    """For the lengths of an image or a text; if the strides leave nothing of those, of a sound."""
    spread = [32 * (i % 3) for i in range(len(segment.variables))]
    try:
        return _trace(segment, options, [224 + n for n in spread], real=False)
    except InputError:
        return _trace(segment, options, [16000 + n for n in spread], real=False)


def _trace(
    segment: Segment, options: CompileOptions, examples: Sequence[int], *, real: bool
) -> Trace:
    atoms = [size.atom for size in segment.variables if size.atom is not None]
    assumptions = Assumptions(dict(zip(atoms, examples, strict=True)), real=real)
    with assumptions.active():
        for a, b in segment.namesakes:
            fits(a, b)
        return Trace.settled(segment, options, assumptions)


def _remainder(segment: Segment, trace: Trace) -> Segment | None:
    """The segment that `trace` had to leave for later, if any."""
    if not trace.deferred and not trace.unrounded:
        return None
    # What is fixed is traced again there, where its readers can pack it.
    done = {
        x: y
        for x, y in trace.values.items()
        if x.role in (Role.INPUT, Role.RESULT)
        and (y.known is not None or y not in trace.constant_exprs)
    }
    left = [*(y for operation in trace.deferred for y in operation.outputs), *trace.unrounded]
    operations = ancestors(left, done)
    operands = (x for operation in operations for x in operation.inputs)
    read = {x: done[x] for x in (*operands, *trace.unrounded) if x in done}
    inputs = {DRAW: DRAW.spec} if DRAW in segment.inputs else {}
    axes: dict[Size, tuple[Symbol, int]] = {}
    for x, y in read.items():
        if y.known is None:
            dims = [variable() if trace.assumptions.example(d) is None else d for d in y.spec.dims]
            axes |= {
                d: (x, i) for i, d in enumerate(dims) if isinstance(d, Size) and d != y.spec.dims[i]
            }
            inputs[x] = y.spec.with_dims(dims)
    return Segment(
        operations,
        inputs,
        [x for x in segment.outputs if trace.value_of(x) is None or x in trace.unrounded],
        [*segment.variables, *axes],
        list(axes.values()),
        {x: y.known for x, y in read.items() if y.known is not None},
        fixed={x: expr for x, expr in segment.fixed.items() if x not in read},
        patterns={x: pattern for x, pattern in segment.patterns.items() if x in inputs},
    )
