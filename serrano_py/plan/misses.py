"""The speed paths that a plan could not take, for `serrano inspect` to show.

Whichever pass declines an optimization says so with `missed(path, reason)`, on the trace or on the
step that is being lowered. Only a *near miss* is reported: a node of the kind that the path is for,
which one condition keeps from it. A reason is a fixed sentence, so reporting costs next to nothing,
and the layers of a model that miss alike are counted together.
"""

from typing import NamedTuple


class Miss(NamedTuple):
    """The graph's `node` does not take the speed `path`, for this `reason`."""

    path: str
    reason: str
    node: str
