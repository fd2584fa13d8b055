"""Tracing a function from start to end, as often as that takes."""

from __future__ import annotations

import linecache
import sysconfig
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any, TypeVar

from serrano_py.core import trees
from serrano_py.core.errors import InputError
from serrano_py.core.garbage import collector_paused
from serrano_py.graph.graph import Graph
from serrano_py.operators.random import drawing_in
from serrano_py.tracing.constants import Copies
from serrano_py.tracing.handles import owning
from serrano_py.tracing.shadowing import shadowing
from serrano_py.tracing.tracer import Opening, Retrace, Shadows, Tracer, current, is_users, making

Result = TypeVar("Result")

#: Where libraries such as SciPy are, whose lines are of less use in a message.
_INSTALLED = sysconfig.get_path("purelib")


@dataclass
class Memory:
    """What the traces of one function share."""

    copies: Copies = field(default_factory=Copies)
    shadowed: Shadows = field(default_factory=dict)


def traced(
    work: Callable[[Tracer], Result], graph: Graph, memory: Memory, opening: Opening
) -> Result:
    """`work(tracer)`, which calls a function on handles, and so adds its nodes to `graph`.

    It is done twice. A draw from NumPy's generator would become a constant and never be drawn
    again. Whatever made it, the second trace then has other constants than the first. A draw of
    few values may well repeat, so the generators that the code names are compared too.

    If the function needs open values in another form, this raises a `Retrace` that names them.
    """
    while True:
        first, second = (Tracer(graph, opening, memory.copies, memory.shadowed) for _ in range(2))
        try:
            with collector_paused(), graph.tentatively():
                result = _attempt(work, first, memory)
                before = first.surroundings.generator_states()
                with graph.tentatively(keep=False):
                    _attempt(work, second, memory)
                after = second.surroundings.generator_states()
                has_drawn = any(before[x] != after[x] for x in before.keys() & after.keys())
                if has_drawn or not first.constants.are_those_of(second.constants):
                    raise InputError(
                        "The function reads a value that changes from call to call, such as a draw"
                        " from NumPy's generator or the time, and a trace would freeze it. Draw"
                        " with F.random_normal or its family, or pass the value as an argument."
                    )
                return result
        except Retrace as retrace:
            if retrace.needed or retrace.shaping:
                raise


def _attempt(work: Callable[[Tracer], Result], tracer: Tracer, memory: Memory) -> Result:
    def as_handle(draw: Any) -> Any:
        return owning(tracer, draw, is_c_ordered=True) if current() is tracer else draw

    try:
        drawing = drawing_in(tracer.graph, pure_seeds=True, wrap=as_handle)
        with shadowing({**tracer.shadowed}), making(tracer), drawing:
            result = work(tracer)
        if tracer.refusal is not None:
            tracer.refusal.add_note("The function caught this, but NumPy might not have raised it.")
            raise tracer.refusal
    except (Exception, Retrace) as error:
        if tracer.retrace is None:
            if isinstance(error, InputError):
                _point_at_users_line(error)
            raise
    memory.shadowed |= tracer.shadowed
    tracer.surroundings.check()
    if tracer.retrace is not None:  # even if NumPy or a bare `except` has swallowed it
        raise tracer.retrace
    return result


def _point_at_users_line(error: InputError) -> None:
    """Add the innermost of the user's lines to the message, unless an inner trace has done so."""
    steps = [step for step in traceback.walk_tb(error.__traceback__) if is_users(step[0])]
    if steps and not vars(error).get("has_line"):
        own = [step for step in steps if not step[0].f_code.co_filename.startswith(_INSTALLED)]
        frame, number = (own or steps)[-1]
        path = frame.f_code.co_filename
        place, line = f'In "{path}", line {number}', linecache.getline(path, number).strip()
        error.args = (f"{error} {place}: {line}" if line else f"{error} {place}",)
        vars(error)["has_line"] = True


def invoke(
    tracer: Tracer, function: Callable[..., Any], structure: trees.Structure, leaves: Sequence[Any]
) -> Any:
    """Call a user's function. The `structure` is that of the pair of its arguments and keywords."""
    tracer.surroundings.watch(function)
    tracer.shadow(["type"], tracer.surroundings.modules_naming("type"))  # no handle sees it called
    for leaf in leaves:
        tracer.surroundings.watch_if_generator(leaf)
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    arguments, keywords = given = trees.unflatten(structure, leaves)
    result = function(*arguments, **keywords)
    now, shape = trees.flatten(given)
    if shape != structure or not all(map(is_, now, leaves)):
        raise InputError(
            "The function has changed a list, a dict or a dataclass among its arguments, which"
            " would not reach the caller's. Write into the array, as in state['x'][...] = new,"
            " or return it."
        )
    return result
