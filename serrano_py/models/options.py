"""The keywords that every way of making a model takes, as one record."""

from __future__ import annotations

import dataclasses
from typing import get_args

from serrano_py.backends.devices import check_mode
from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode, Precision
from serrano_py.runs.listeners import listeners_of
from serrano_py.serving.scheduler import Scheduler


@dataclasses.dataclass(frozen=True, slots=True)
class ModelOptions:
    """`Model` explains each. A bad one is an error here, and not in a long load or in every run."""

    scheduler: Scheduler | None = None
    mode: ComputationMode = ComputationMode.AUTO
    optimize: bool = True
    fast_math: bool = False
    delegate: Delegates = None
    unpad: str | None = None
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, Scheduler):
            raise InputError(f"scheduler must be a Scheduler, not {self.scheduler!r}.")
        listeners_of(self.delegate)
        check_mode(self.mode)
        if not isinstance(self.precision, str) or self.precision not in get_args(Precision):
            raise InputError(
                f"precision must be one of {get_args(Precision)}, not {self.precision!r}."
            )

    @property
    def portable(self) -> ModelOptions:
        """Those of a copy in another process, which has its own threads and no watchers."""
        return dataclasses.replace(self, scheduler=None, delegate=None)
