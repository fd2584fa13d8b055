"""A tensor-operator runtime that you can await, cancel, watch and differentiate."""

from typing import TYPE_CHECKING

from serrano_py.core.garbage import collector_paused as _collector_paused

# Collections would find nothing among the new modules, and take a tenth of the time.
with _collector_paused():
    from serrano_py.core.cancellation import check_cancelled
    from serrano_py.core.delegation import Delegate
    from serrano_py.core.engine import bind as _bind
    from serrano_py.core.errors import (
        DeviceError,
        InputError,
        ModelError,
        NumericsError,
        OverloadedError,
        SerranoError,
    )
    from serrano_py.core.lazy import lazy_imports
    from serrano_py.core.modes import ComputationMode
    from serrano_py.core.operator import Operator
    from serrano_py.core.protocols import ComputableOperator, OperatorCalculationDelegate
    from serrano_py.core.specs import TensorSpec
    from serrano_py.core.tensor import Tensor
    from serrano_py.core.version import __version__ as __version__
    from serrano_py.engine import Runtime as _Runtime
    from serrano_py.graph.autodiff import gradients
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol
    from serrano_py.models.loading import load, load_async
    from serrano_py.models.model import Model
    from serrano_py.models.state import State
    from serrano_py.operators.elementwise import ElementwiseOperator
    from serrano_py.runs.records import StepRecord
    from serrano_py.runs.run import Run
    from serrano_py.scalar.expression import Scalar
    from serrano_py.serving.scheduler import Scheduler, default_scheduler, set_default_scheduler

if TYPE_CHECKING:
    from serrano_py import functions as functions
    from serrano_py.staging.function import Function, jit
    from serrano_py.staging.transforms import grad, jacobian, value_and_grad, vmap
else:
    __getattr__, __dir__ = lazy_imports()

__all__ = [
    "ComputableOperator",
    "ComputationMode",
    "Delegate",
    "DeviceError",
    "ElementwiseOperator",
    "Function",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "NumericsError",
    "Operation",
    "Operator",
    "OperatorCalculationDelegate",
    "OverloadedError",
    "Run",
    "Scalar",
    "Scheduler",
    "SerranoError",
    "State",
    "StepRecord",
    "Symbol",
    "Tensor",
    "TensorSpec",
    "check_cancelled",
    "default_scheduler",
    "grad",
    "gradients",
    "jacobian",
    "jit",
    "load",
    "load_async",
    "set_default_scheduler",
    "value_and_grad",
    "vmap",
]

_bind(_Runtime())
