"""Taking a request out of its source's memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from serrano_py.core import inference
from serrano_py.core.containers import ContainerSpec, unboxed
from serrano_py.core.device_arrays import Data, exported
from serrano_py.core.dtypes import is_string
from serrano_py.core.errors import InputError
from serrano_py.executor.feeds import as_dictionary, claim_named, fitted
from serrano_py.models.maps.sources import Copy
from serrano_py.models.runner import Runner


def copier(runner: Runner, outputs: tuple[str, ...] | None, read: Callable[[Any], Data]) -> Copy:
    """What copies the feeds that a run for `outputs` needs, as `read` gives each of them."""
    inputs, needed = runner.graph.inputs | runner.graph.defaults, runner.inputs_for(outputs)

    def copy(request: Any) -> dict[str, Any]:
        if not isinstance(request, Mapping):
            raise InputError(f"Expected a dictionary of feeds, not a {type(request).__name__}.")
        feeds = as_dictionary(request, inputs, needed)
        claim_named(feeds, "Input")
        for name in filter(needed.__contains__, request):
            if isinstance(inputs[name].spec, ContainerSpec) or is_string(inputs[name].dtype):
                feeds[name] = unboxed(fitted(feeds[name], inputs[name], "Input"))
            else:
                with inference.blaming(f"Input {name!r}"):
                    feeds[name] = exported(read(feeds[name]).copy())
        return feeds

    return copy
