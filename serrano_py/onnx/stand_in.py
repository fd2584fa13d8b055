"""A module that takes the name `onnxruntime`, for libraries that import it."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any, NoReturn

import onnx

from serrano_py.core.errors import InputError, ModelError, SerranoError
from serrano_py.onnx import options
from serrano_py.onnx.declarations import ModelMetadata, NodeArg
from serrano_py.onnx.providers import CPU
from serrano_py.onnx.session import InferenceSession

#: The release whose interface this follows. Libraries compare it before they use a feature.
_VERSION = "1.32.0"


def replace_onnxruntime() -> None:
    """Make `import onnxruntime` give this package's `InferenceSession`, installed or not.

    Call it before importing the libraries that use ONNX Runtime. It holds for the whole process.
    """
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present, "InferenceSession", None) is InferenceSession:
            return
        raise InputError(
            "onnxruntime is imported already, and its users would keep it: call"
            " replace_onnxruntime() before you import it, or a library that does."
        )
    for name, contents in _MODULES.items():
        sys.modules[name] = module = _module(name, contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    def missing(attribute: str) -> NoReturn:
        raise AttributeError(f"serrano_py stands in for {name}, and has no {attribute!r}.")

    # A package with an empty path, so that no part of an installed onnxruntime is found under it.
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(contents, __getattr__=missing)
    return module


def _ignore(*args: Any, **kwargs: Any) -> None:
    """For the logs, the telemetry and the CUDA libraries of a runtime that is not there."""


class IOBinding:
    """Optimum makes one for every session, and uses it only on a GPU."""

    def __init__(self, session: InferenceSession) -> None:
        pass

    bind_input = bind_cpu_input = bind_output = InferenceSession.io_binding


class TypeHelper:
    """The dtypes for a type such as "tensor(float)", which Optimum converts its feeds to."""

    @staticmethod
    def ort_type_to_numpy_type(name: str) -> Any:
        element = name.removeprefix("tensor(").removesuffix(")").upper()
        code = onnx.TensorProto.DataType.Value(element)  # a ValueError for what is no tensor
        return onnx.helper.tensor_dtype_to_np_dtype(code).type

    @staticmethod
    def ort_type_to_torch_type(name: str) -> Any:
        dtype = TypeHelper.ort_type_to_numpy_type(name)
        return getattr(importlib.import_module("torch"), dtype.__name__)


#: Each module comes after its parent.
_MODULES: dict[str, dict[str, Any]] = {
    "onnxruntime": {
        "__version__": _VERSION,
        "ExecutionMode": options.ExecutionMode,
        "ExecutionOrder": options.ExecutionOrder,
        "GraphOptimizationLevel": options.GraphOptimizationLevel,
        "IOBinding": IOBinding,
        "InferenceSession": InferenceSession,
        "ModelMetadata": ModelMetadata,
        "NodeArg": NodeArg,
        "RunOptions": options.RunOptions,
        "SessionOptions": options.SessionOptions,
        "disable_telemetry_events": _ignore,
        # Libraries take the first provider on offer, and with CUDA they go on to bind its memory.
        "get_available_providers": lambda: [CPU],
        "get_device": lambda: "CPU",
        "preload_dlls": _ignore,
        "set_default_logger_severity": _ignore,
        "set_default_logger_verbosity": _ignore,
    },
    "onnxruntime.capi": {},
    "onnxruntime.capi.onnxruntime_pybind11_state": {
        "Fail": SerranoError,
        "InvalidArgument": InputError,
        "InvalidGraph": ModelError,
        "InvalidProtobuf": ModelError,
        "NoSuchFile": ModelError,
    },
    "onnxruntime.transformers": {},
    "onnxruntime.transformers.io_binding_helper": {"TypeHelper": TypeHelper},
}
