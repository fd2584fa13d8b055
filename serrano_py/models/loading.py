"""Models from ONNX files."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import anyio
import anyio.to_thread

from serrano_py.backends.devices import backend_at, check_mode, place_for
from serrano_py.core.cancellation import Stopped, current_run
from serrano_py.core.delegation import Delegates
from serrano_py.core.modes import ComputationMode
from serrano_py.models.model import Model, adopting
from serrano_py.onnx_io.custom import OperatorFactory
from serrano_py.onnx_io.files import Source
from serrano_py.onnx_io.reader import read
from serrano_py.serving.scheduler import Scheduler


def load(
    source: Source,
    *,
    operators: Mapping[str, OperatorFactory] | None = None,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Delegates = None,
) -> Model:
    """Read and compile an ONNX model from a path, bytes or a `ModelProto`.

    `operators` reads the nodes of a kind, such as "my.domain::Blur" or "Erf", with a function of
    yours. It takes a node's attributes as keywords, and returns an operator, or any function
    of symbols.
    """
    check_mode(mode)
    backend_at(place_for(mode))  # a missing device is reported before a long read
    return adopting(read(source, operators), scheduler, mode, optimize, fast_math, delegate)


async def load_async(
    source: Source,
    *,
    operators: Mapping[str, OperatorFactory] | None = None,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Delegates = None,
) -> Model:
    """Like `load`, on another thread. Cancelling the call stops the work."""
    loading = _Loading()

    def work() -> Model | None:
        with loading.busy:
            current_run.set(loading)
            try:
                if not loading.stopped:
                    return load(
                        source, operators=operators, scheduler=scheduler, mode=mode,
                        optimize=optimize, fast_math=fast_math, delegate=delegate,
                    )  # fmt: skip
            except Stopped:
                pass
            return None

    try:
        model = await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    except anyio.get_cancelled_exc_class():
        loading.stopped = True
        await loading.ended()
        raise
    assert model is not None
    return model


class _Loading:
    def __init__(self) -> None:
        self.stopped = False
        self.busy = threading.Lock()

    async def ended(self) -> None:
        while self.busy.locked():  # until the next weight or kernel, so a few milliseconds
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.002)
            except anyio.get_cancelled_exc_class():
                continue
