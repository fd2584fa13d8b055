"""The record of one call to a model, whichever method, map or stream it comes from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from serrano_py.core.errors import InputError
from serrano_py.executor.feeds import claim_named


@dataclass(slots=True)
class Call:
    """The caller's arguments, as they were given.

    The run checks them and puts them in their plain forms, so that its delegates hear of an error.
    """

    feeds: Any
    outputs: Any = None
    training: bool = False
    #: What to differentiate, and with respect to what. `of` is None in a call without gradients.
    of: Any = None
    wrt: Any = None
    #: These two go into the call's `Request`, which explains them.
    carry: tuple[tuple[str, str], ...] = ()
    last_position: bool = False
    #: The GPUs that the caller's own arrays are on, which decide where the call runs.
    gpus: tuple[int, ...] = ()
    #: Whether any feed is on a GPU, be it the caller's or a state's.
    reads_gpu: bool = False

    def feed_carried(self, values: Mapping[str, Any], may_be_on_gpu: bool = True) -> None:
        """Add what an earlier call has left. It moves to this call's device, wherever it is."""
        if may_be_on_gpu and claim_named(values, "Input"):
            self.reads_gpu = True
        self.feeds = {**self.feeds, **values}

    @property
    def is_plain(self) -> bool:
        """Whether it asks for values alone, as `Model.run` without a state does."""
        return self.of is None and not (self.carry or self.last_position)


def names_in(names: Any) -> tuple[str, ...]:
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"Expected names of values, not {names!r}.")
    return listed


def upstream_in(of: Any) -> Mapping[str, Any]:
    upstream = {of: None} if isinstance(of, str) else of
    if not isinstance(upstream, Mapping) or not upstream:
        raise InputError("`of` is the name of an output, or a dictionary of gradients by name.")
    return upstream
