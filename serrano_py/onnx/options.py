"""ONNX Runtime's `SessionOptions` and `RunOptions`, for programs that run without it.

Nearly all of their settings tune that runtime's threads, memory, logs and optimizer. Those are
kept, since libraries read them back, and have no effect. The ones that would change a result raise.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import onnx

from serrano_py.core.errors import InputError
from serrano_py.onnx_io.files import data_locations

INSTEAD_OF_INITIALIZERS = (
    "replace the tensor in the model's file,"
    " or call `session.model.update({name: array})` if it is in `session.model.parameters`"
)
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def unsupported(what: str, instead: str) -> Callable[..., NoReturn]:
    """A method of ONNX Runtime's that has no counterpart, and says what to write in its place."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"serrano_py does not support {what}: {instead}.")

    return refuse


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class FixedAxes:
    """The free dimension overrides: lengths for the axes of a name, or of a denotation."""

    by_name: dict[str, int] = field(default_factory=dict)
    by_denotation: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    fixed_axes: FixedAxes = field(default_factory=FixedAxes)
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        _fix(self.fixed_axes.by_name, name, length)

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        _fix(self.fixed_axes.by_denotation, denotation.lower(), length)

    def has_providers(self) -> bool:
        return False

    add_provider = add_provider_for_devices = unsupported(
        "providers in SessionOptions", "give the session `providers`"
    )
    add_initializer = add_external_initializers = unsupported(
        "added initializers", INSTEAD_OF_INITIALIZERS
    )
    add_external_initializers_from_files_in_memory = unsupported(
        "data files in memory", "load the model by its path"
    )
    register_custom_ops_library = unsupported(
        "libraries of custom operators", "give the session `operators`, as for `sr.load`"
    )


@dataclass(eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = unsupported("LoRA adapters", "feed the adapter's arrays by name")


def config_entry(options: Any, key: str) -> str | None:
    """An entry of ours or of ONNX Runtime's `SessionOptions`, if it is set."""
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def refuse_other_data_folder(options: Any, model: onnx.ModelProto, path: str | None) -> None:
    """An `InputError` if the options send for the weights to another folder than the model's."""
    if not (folder := config_entry(options, _DATA_FOLDER)) or not data_locations(model):
        return
    if path is None or Path(folder).resolve() != Path(path).parent.resolve():
        raise InputError(
            f"serrano_py does not support the entry {_DATA_FOLDER!r}:"
            f" put the model file in {folder!r}, and load it by its path."
        )


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"The options have no entry {key!r}.")  # the class that callers catch
    return entries[key]


def _fix(lengths: dict[str, int], axis: str, length: int) -> None:
    if not axis or length < 0:
        raise InputError(f"An override takes a name and a length, not {axis!r} and {length}.")
    if lengths.setdefault(axis, length) != length:
        raise InputError(
            f"The free dimension overrides conflict: {axis!r} has the length {lengths[axis]}"
            f" already, and cannot have {length} too."
        )
