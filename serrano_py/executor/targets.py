"""Letting kernels write a result straight into an array of the caller's, which saves a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.plan.plan import Plan
from serrano_py.plan.steps import Home


def substitute_targets(
    plan: Plan, arrays: list[Any], targets: Sequence[Any], originals: Sequence[Array] = ()
) -> None:
    """Put the `targets`, one for each output, in place of the new results among a run's `arrays`.

    It is all of them or none. A call that fails must leave its targets as they were, so a plan that
    could fail keeps its own results. So does one whose targets overlap each other or its feeds, or
    the `originals` that its feeds were copied from, if the call may have to read those again.
    """
    outputs = plan.segment.outputs
    if plan.can_fail or plan.rest is not None or len(targets) != len(outputs):
        return
    buffers = {plan.results[y].buffer: target for y, target in zip(outputs, targets, strict=True)}
    in_use = [*arrays[1 : 1 + len(plan.feeds)], *originals]
    for buffer, target in buffers.items():
        if buffer.home is not Home.RESULT or not _can_replace(target, arrays[buffer.base]):
            return
        if any(np.may_share_memory(target, other) for other in in_use):
            return
        in_use.append(target)
    if len(buffers) == len(targets):
        for buffer, target in buffers.items():
            arrays[buffer.base] = target


def _can_replace(target: Any, result: Array) -> bool:
    if type(target) is not np.ndarray:
        return False
    return target.shape == result.shape and target.dtype == result.dtype and target.flags.carray
