"""The type of a `delegate=` argument: any object that has at least one of the callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias


class _WillBegin(Protocol):
    def operator_will_begin_computation(self, op: Any, /) -> object: ...


class _DidEnd(Protocol):
    def operator_did_end_computation(self, op: Any, output_tensors: Any, /) -> object: ...


class _WillBeginGrads(Protocol):
    def operator_will_begin_grads_computation(self, op: Any, /) -> object: ...


class _DidEndGrads(Protocol):
    def operator_did_end_grads_computation(self, op: Any, grads: Any, /) -> object: ...


class _DidFail(Protocol):
    def operator_did_fail(self, op: Any, error: Any, /) -> object: ...


class _RunWillBegin(Protocol):
    def run_will_begin(self, run: Any, /) -> object: ...


class _RunDidProgress(Protocol):
    def run_did_progress(self, run: Any, /) -> object: ...


class _RunDidEnd(Protocol):
    def run_did_end(self, run: Any, /) -> object: ...


class _LoadDidProgress(Protocol):
    def load_did_progress(self, fraction: float, /) -> object: ...


Delegate: TypeAlias = (
    _WillBegin | _DidEnd | _WillBeginGrads | _DidEndGrads | _DidFail
    | _RunWillBegin | _RunDidProgress | _RunDidEnd | _LoadDidProgress
)  # fmt: skip
Delegates: TypeAlias = Delegate | Sequence[Delegate | None] | None
