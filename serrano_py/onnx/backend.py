"""`onnx.backend.base.Backend`, for tools that drive any runtime, such as ONNX's test suite.

The module itself can stand for the class, as those tools expect.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import DeviceError, InputError
from serrano_py.core.tensor import as_array
from serrano_py.executor.feeds import as_strings
from serrano_py.models.loading import load
from serrano_py.models.model import Model
from serrano_py.onnx_io.writer import type_code

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A loaded model."""

    def __init__(self, model: Model, outputs: list[str]) -> None:
        self.model, self._outputs = model, outputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, for inputs in order or by name. They can be indexed either way."""
        if not isinstance(inputs, Mapping):
            given, names = (
                inputs if isinstance(inputs, list | tuple) else [inputs],
                self.model.inputs,
            )
            if len(given) != len(names):
                raise InputError(f"The model takes the inputs {list(names)}, and got {len(given)}.")
            inputs = dict(zip(names, given, strict=True))
        results = self.model.run(inputs, **kwargs)
        outputs = base.namedtupledict("Outputs", self._outputs)
        return outputs(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords that `load` takes go to it. Tools pass others too, which mean nothing here."""
        if not cls.supports_device(device):
            raise DeviceError(f"The device {device!r} is not supported: use 'CPU'.")
        known = ("scheduler", "optimize", "fast_math", "delegate", "precision")
        loaded = load(model, **{name: kwargs[name] for name in known if name in kwargs})
        is_proto = isinstance(model, onnx.ModelProto)
        return BackendRep(
            loaded, [y.name for y in model.graph.output] if is_proto else [*loaded.outputs]
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """One node, in the newest opset unless `opset_version` is given."""
        names = [name for name in node.input if name]
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: _as_tensor(value) for name, value in feeds.items()}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [
                onnx.helper.make_tensor_value_info(n, type_code(a.dtype), a.shape)
                for n, a in arrays.items()
            ],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid(
            "", kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        return cls.prepare(
            onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs
        ).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


def _as_tensor(value: Any) -> Array:
    return as_strings(value) if np.asarray(value).dtype.kind in "OSU" else as_array(value)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
