"""Finding the weights that were added to ONNX Runtime's own `SessionOptions` and `RunOptions`.

Those objects have no getter for their initializers, data files and LoRA adapters. But one can exist
only if ONNX Runtime is loaded, so that is asked, by way of a model of one constant:

- Options refuse a name that they hold already. So each name in the file is added to a copy of them.
- An adapter's arrays join the feeds of a run. So a model without inputs is run, and refuses any.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from serrano_py.core.errors import InputError
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.onnx.options import INSTEAD_OF_INITIALIZERS
from serrano_py.onnx_io.files import data_locations

#: ONNX Runtime's extension module. Its sessions are made in two steps, and only the second one
#: optimizes the model, writes it to `optimized_model_filepath` and uses up the added initializers.
_BINDINGS = "onnxruntime.capi.onnxruntime_pybind11_state"
_VERBOSE, _INFO, _WARNING = range(3)

_muting = lock_held_across_forks()


def refuse_added_weights(options: Any, model: onnx.ModelProto) -> None:
    """An `InputError` if these are ONNX Runtime's options, and replace a weight of `model`."""
    if not _is_onnx_runtimes(options, "SessionOptions"):
        return
    session, byte = _unfinished_session(options), np.zeros(1, np.uint8)
    value = sys.modules["onnxruntime"].OrtValue.ortvalue_from_numpy(byte)
    copy = session.session_options
    for name in dict.fromkeys(_replaceable_names(model.graph)):
        if _is_refused(copy.add_initializer, name, value) or _is_refused(
            copy.add_external_initializers, [name], [value]
        ):
            raise InputError(
                f"serrano_py cannot read the initializer {name!r} that was added to `sess_options`:"
                f" leave it out, and {INSTEAD_OF_INITIALIZERS}."
            )
    if not hasattr(copy, "add_external_initializers_from_files_in_memory"):  # an older release
        return
    for file in data_locations(model):
        copy = session.session_options  # a fresh one, since "./a" would clash with an earlier "a"
        if _is_refused(copy.add_external_initializers_from_files_in_memory, [file], [byte], [1]):
            raise InputError(
                f"serrano_py cannot read the data file {file!r} that was added to `sess_options`:"
                " write it beside the model, and load that by its path."
            )


def refuse_adapters(options: Any) -> None:
    """An `InputError` if these are ONNX Runtime's run options, and have an active LoRA adapter."""
    if not _is_onnx_runtimes(options, "RunOptions"):
        return
    session = _plain_session()
    try:
        session.run(["y"], {}, options)
    except Exception as error:  # their exceptions have no base class of their own
        # Feeds are checked first. A later error is about a setting, such as a GPU's arena.
        if "input name" in str(error).lower():
            raise InputError(
                "serrano_py cannot read the LoRA adapter that is active in `run_options`:"
                " leave it out, and feed the adapter's arrays by name."
            ) from None


def _is_onnx_runtimes(options: Any, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get(_BINDINGS), kind, ()))


def _is_refused(add: Callable[..., None], *arguments: Any) -> bool:
    try:
        add(*arguments)
    except RuntimeError:
        return True
    return False


def _replaceable_names(graph: onnx.GraphProto) -> Iterator[str]:
    """All that ONNX Runtime may count as initializers, in branches and loops too.

    The result of any node may be one, since it folds constants before it looks for replacements.
    """
    yield from (x.name for x in graph.initializer)
    yield from (x.values.name for x in graph.sparse_initializer)
    for node in graph.node:
        yield from filter(None, node.output)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _replaceable_names(attribute.g)


@functools.cache
def _constant_model() -> bytes:
    text = '<ir_version: 8, opset_import: ["": 17]> probe () => (float y) <float y = {0}> {}'
    data: bytes = onnx.parser.parse_model(text).SerializeToString()
    return data


@functools.cache
def _plain_session() -> Any:
    """A session of that model, which has no threads of its own."""
    runtime = sys.modules["onnxruntime"]

    def session_with(setting: str, value: int) -> Any:
        options, providers = runtime.SessionOptions(), ["CPUExecutionProvider"]
        setattr(options, setting, value)
        return runtime.InferenceSession(_constant_model(), options, providers, enable_fallback=0)

    try:
        return session_with("intra_op_num_threads", 1)
    except RuntimeError:  # a process that has a global thread pool must use it
        return session_with("use_per_session_threads", False)


def _unfinished_session(options: Any) -> Any:
    """A session after its first step, whose `session_options` gives copies of `options`."""
    # With the entry "session.set_denormal_as_zero", the first session of a process would make this
    # thread flush denormals from then on, in our kernels and NumPy's too. So a plain one is first.
    _plain_session()
    try:
        with _muted(options):
            return sys.modules[_BINDINGS].InferenceSession(options, _constant_model(), False, False)
    except Exception as error:
        raise InputError(f"ONNX Runtime itself refuses these `sess_options`: {error}") from error


@contextlib.contextmanager
def _muted(options: Any) -> Iterator[None]:
    """Even the first step opens a profile and logs. Options that ask for neither are only read."""
    with _muting, contextlib.ExitStack() as restoring:
        if options.enable_profiling:
            restoring.callback(setattr, options, "enable_profiling", True)
            options.enable_profiling = False
        if (level := options.log_severity_level) in (_VERBOSE, _INFO):
            restoring.callback(setattr, options, "log_severity_level", level)
            options.log_severity_level = _WARNING
        yield
