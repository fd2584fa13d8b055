"""The base class of every operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, overload

import numpy as np

from serrano_py.core import chains, inference, settings
from serrano_py.core.annotations import T, TensorLike
from serrano_py.core.delegation import Delegates
from serrano_py.core.dtypes import FLOAT32, INT64, Array, DType, as_dtype
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.protocols import Check
from serrano_py.core.settings import Traced
from serrano_py.core.specs import Shape, ShapeLike, TensorSpec, unknown
from serrano_py.core.tensor import Tensor, as_data
from serrano_py.core.weights import NewWeight

if TYPE_CHECKING:
    import onnx

    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

Symbols = list["Symbol"]
Gradients = Sequence["Symbol | None"]


class Options(TypedDict, total=False):
    """The keywords that every operator's constructor takes."""

    operator_label: str | None
    computation_delegate: Delegates
    input_tensors: Iterable[Any] | None
    output_tensors: Iterable[Any] | None
    input_type: Any
    output_type: Any


class Operator:
    """A function of tensors that runs alone, on a scheduler or as a node of a graph.

    A subclass defines `infer` and `forward`, and for a gradient either `backward` or `gradient`.
    """

    #: The settings that may be given as symbols, in the order of the inputs that they become.
    _symbolic_settings: ClassVar[tuple[str, ...]] = ()
    #: The inputs that hold indices, which `output_shape` therefore takes to be integers.
    _index_inputs: ClassVar[tuple[int, ...]] = ()
    #: Whether `forward` only moves elements about, and so can move symbolic sizes too.
    _moves_elements: ClassVar[bool] = False
    #: Whether an input may hold strings, as it may for any operator that only moves elements.
    _takes_strings: ClassVar[bool] = False
    #: Whether `forward`, on strings or maps, is one pass over them, whose time their shapes tell.
    _is_quick: ClassVar[bool] = False
    #: Whether its results have no more bits than its inputs, even if they have more elements.
    _narrows: ClassVar[bool] = False
    #: Whether the ONNX reader makes it again from the standard nodes that it is saved as.
    _is_read_from_its_parts: ClassVar[bool] = False
    #: Whether it holds graphs of its own, which were built for the shapes that it was given.
    _holds_graphs: ClassVar[bool] = False
    #: Whether running the operator matters beyond its outputs, so that it runs every time.
    _has_effects: bool = False
    #: Whether the operator reads the run's draw, and so gives other results on each run.
    _is_random: bool = False
    #: Whether it stands for one of ONNX's nodes, and so has ONNX's rules where NumPy's differ.
    _follows_onnx: bool = False

    # Defaults on the class, so that a subclass whose constructor forgets this one still works.
    computation_delegate: Any = None
    _operator_label: str | None = None
    _input_tensors: list[Any] | None = None
    _output_tensors: list[Tensor] | None = None
    _result_tensors: Sequence[Tensor] = ()
    _input_type: DType | None = None
    _output_type: DType | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith("serrano_py."):
            settings.register(cls)

    def __init__(
        self,
        *,
        operator_label: str | None = None,
        computation_delegate: Delegates = None,
        input_tensors: Iterable[Any] | None = None,
        output_tensors: Iterable[Any] | None = None,
        input_type: Any = None,
        output_type: Any = None,
    ) -> None:
        state = self.__dict__  # and not through `__setattr__`, which is slow
        state["_operator_label"] = operator_label
        state["computation_delegate"] = computation_delegate
        if input_tensors is not None:
            self.input_tensors = input_tensors
        if output_tensors is not None:
            self.output_tensors = output_tensors
        if input_type is not None or output_type is not None:
            self.input_type, self.output_type = input_type, output_type

    # What a subclass defines.

    def infer(self, *inputs: Any, **_: Any) -> list[TensorSpec]:
        """The outputs' specs from the inputs' specs. Raise `InputError` for what does not fit."""
        raise ModelError(f"{inference.title(self)} defines no infer method.")

    def forward(self, *inputs: Any, **_: Any) -> Any:
        """A list of the outputs from the inputs, which are read-only arrays. It may be async."""
        raise ModelError(f"{inference.title(self)} defines no forward method.")

    def backward(self, inputs: list[Array], outputs: list[Array], upstream: list[Array]) -> Any:
        """A gradient or None for each input, on arrays: first derivatives only. It may be async."""
        raise ModelError(f"{inference.title(self)} has no gradient.")

    def gradient(
        self, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol]
    ) -> Gradients:
        """A gradient, or None, for each input, on symbols. Broadcasting is undone afterwards."""
        raise ModelError(f"{inference.title(self)} has no gradient.")

    def _infer_open(self, *inputs: Any, **_: Any) -> list[TensorSpec]:
        """Like `infer`, while a symbolic setting depends on data and so holds only its spec."""
        return [unknown(inputs[0].ndim, inputs[0].dtype)]

    def _infer_values(
        self, specs: Sequence[TensorSpec], values: Sequence[Array | None]
    ) -> list[Array] | None:
        """The outputs as arrays of sizes, where shape arithmetic decides them."""
        if self._moves_elements and all(value is not None for value in values):
            return [np.asarray(result, object) for result in self.forward(*values)]
        return None

    def _missing_weights(self, *inputs: Any, **_: Any) -> list[NewWeight]:
        """The parameters that a graph should make and append to inputs of these specs."""
        return []

    def _running_updates(self) -> dict[int, Operator]:
        """For inputs that are running statistics, the next value from input 0 and the last one."""
        return {}

    def _for_call(self, training: bool) -> Operator:
        """The operator in a call that does or does not train: itself, if it does not care."""
        return self

    # Its attributes.

    @property
    def _operator_kind(self) -> str:
        """The operator's name in messages and profiles: `MatMul` for a `MatMulOperator`."""
        return type(self).__name__.replace("Operator", "") or "Operator"

    @property
    def operator_label(self) -> str:
        """A name of the caller's choice; by default the operator's kind."""
        return self._operator_label or self._operator_kind

    @operator_label.setter
    def operator_label(self, label: str | None) -> None:
        self._operator_label = label

    @property
    def input_type(self) -> DType | None:
        """If set, inputs of any other dtype fail the check."""
        return self._input_type

    @input_type.setter
    def input_type(self, dtype: Any) -> None:
        self._input_type = None if dtype is None else as_dtype(dtype)

    @property
    def output_type(self) -> DType | None:
        """If set, the results are cast to it."""
        return self._output_type

    @output_type.setter
    def output_type(self, dtype: Any) -> None:
        self._output_type = None if dtype is None else as_dtype(dtype)

    @property
    def input_tensors(self) -> list[Any]:
        """What `compute` and `grad_compute` read: tensors, and operators to compute first."""
        if self._input_tensors is None:
            self._input_tensors = []
        return self._input_tensors

    @input_tensors.setter
    def input_tensors(self, tensors: Iterable[Any] | None) -> None:
        self._input_tensors = self._as_tensors(tensors, chains.source_of)

    @property
    def output_tensors(self) -> list[Tensor]:
        """The latest results. Tensors that the caller puts here are filled in place."""
        if self._output_tensors is None:
            self._output_tensors = []
        return self._output_tensors

    @output_tensors.setter
    def output_tensors(self, tensors: Iterable[Any] | None) -> None:
        self._output_tensors, self._result_tensors = self._as_tensors(tensors), ()

    def _as_tensors(
        self, values: Iterable[Any] | None, keep: Callable[[Any], object] = lambda _: False
    ) -> list[Any]:
        with inference.blaming(self):
            if isinstance(values, np.ndarray | Tensor | Operator | chains.OperatorOutput):
                raise InputError("input_tensors and output_tensors are lists: write [tensor].")
            return [v if isinstance(v, Tensor) or keep(v) else Tensor(v) for v in values or ()]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ and name in settings.setting_names(type(self)):
            raise AttributeError(f"{name} is a setting and cannot change: make another operator.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = settings.settings_of(self) | (
            {"operator_label": self._operator_label} if self._operator_label else {}
        )
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    # What it does.

    def output(self, index: int) -> chains.OperatorOutput:
        """One of its results, to give to another operator as an input."""
        if not isinstance(index, int | np.integer):
            raise InputError(f"{inference.title(self)}: an output has a number, not {index!r}.")
        return chains.OperatorOutput(self, int(index))

    def output_shape(self, shapes: Sequence[ShapeLike]) -> list[Shape] | None:
        """The shapes of the outputs for inputs of these shapes, or None if they do not fit."""
        try:
            specs = [
                TensorSpec(shape, INT64 if index in self._index_inputs else FLOAT32)
                for index, shape in enumerate(shapes)
            ]
            untyped = settings.replace(self, _input_type=None)
            return [spec.shape for spec in inference.infer(untyped, specs, [None] * len(specs))]
        except ValueError:
            return None

    def input_output_tensors_check(self) -> Check:
        """`(True, "")` if `compute` accepts the operator's tensors, else `(False, why)`."""
        try:
            specs = inference.infer(self, *chains.input_specs(self))
            if supplied := supplied_outputs(self):
                inference.check_outputs(self, [as_data(tensor) for tensor in supplied], specs)
        except ValueError as error:
            return Check(False, str(error))
        return Check(True, "")

    def compute(self, mode: ComputationMode = ComputationMode.AUTO) -> list[Tensor]:
        """The results for `input_tensors`, which are also left in `output_tensors`."""
        results: list[Tensor] = engine().compute(self, mode, False, None)
        return results

    async def compute_async(self, mode: ComputationMode = ComputationMode.AUTO) -> list[Tensor]:
        """Like `compute`, with the work on the scheduler's pool."""
        results: list[Tensor] = await engine().compute_async(self, mode, False, None)
        return results

    def grad_compute(
        self, mode: ComputationMode = ComputationMode.AUTO, upstream: Sequence[Any] | None = None
    ) -> dict[str, Tensor]:
        """The gradient for each floating input, given one for each output (by default, ones).

        The keys are the inputs' labels, or `input_0`, `input_1`, ... for those that have none.

        Such a key gets a `_` added if a label is spelt the same.
        """
        grads: dict[str, Tensor] = engine().compute(self, mode, True, upstream)
        return grads

    async def grad_compute_async(
        self, mode: ComputationMode = ComputationMode.AUTO, upstream: Sequence[Any] | None = None
    ) -> dict[str, Tensor]:
        """Like `grad_compute`, with the work on the scheduler's pool."""
        grads: dict[str, Tensor] = await engine().compute_async(self, mode, True, upstream)
        return grads

    @overload
    def __call__(self) -> Any: ...  # its settings say whether that is an array or a symbol
    @overload
    def __call__(self, *inputs: TensorLike[T]) -> T: ...
    def __call__(self, *inputs: Any) -> Any:
        """On arrays, the result; on symbols, a new node's. Several results come as a tuple."""
        for value in self._operands(inputs):
            if isinstance(value, Traced):
                results = value.record(self, inputs)
                break
        else:
            results = engine().call(self, inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def export_proto(self) -> onnx.NodeProto:
        """The operator as an ONNX node: a standard one where there is one that means the same."""
        return engine().export_proto(self)

    @staticmethod
    def from_proto(node: onnx.NodeProto) -> Operator:
        """The operator that `node` describes."""
        return engine().from_proto(node)

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """`inputs`, with a dtype given to any plain Python number that should not keep its own."""
        return inputs

    def _behind_checks(self, inputs: list[Symbol]) -> list[Symbol]:
        """`inputs`, behind checks for the values that NumPy refuses and ONNX has a result for."""
        return inputs

    def _node_inputs(self, inputs: list[Symbol]) -> list[Symbol]:
        """What a node of this operator reads in place of `inputs`."""
        return inputs if self._follows_onnx else self._behind_checks(inputs)

    def _add_to(self, graph: Graph, inputs: Sequence[Symbol], name: str | None) -> Sequence[Symbol]:
        """Add what stands for this operator in `graph`: by default, one node."""
        return graph.add(self, inputs, name)

    def _operands(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Everything in a call that may be a symbol: its inputs, and some of the settings."""
        for name in self._symbolic_settings:
            value = getattr(self, name)
            inputs += value if isinstance(value, tuple) else (value,)
        return inputs


settings.register(Operator)


def follows_call(op: Operator) -> bool:
    """Whether what `op` does depends on whether the call trains."""
    return op._for_call(True) is not op


def label_of(op: Operator) -> str | None:
    """The label that the caller chose, if any."""
    return op._operator_label


def supplied_outputs(op: Operator) -> list[Any]:
    """The output tensors that the caller put on `op`, as opposed to earlier results."""
    outputs, results = op._output_tensors or [], op._result_tensors
    if len(outputs) != len(results):
        return outputs
    are_results = outputs[0] is results[0] if len(results) == 1 else all(map(is_, outputs, results))
    return [] if are_results else outputs


def leave_results(op: Operator, results: list[Tensor]) -> None:
    """Put new tensors in `op.output_tensors`, where no later call will overwrite them."""
    state = op.__dict__  # and not through `__setattr__`, which is slow
    state["_output_tensors"], state["_result_tensors"] = [*results], [*results]


def detached(op: settings.AnyOperator) -> settings.AnyOperator:
    """A copy of `op` that holds no tensors and no delegate, for a cache to keep."""
    inner = {k: detached(v) for k, v in settings.settings_of(op).items() if isinstance(v, Operator)}
    return settings.replace(
        op,
        computation_delegate=None,
        _input_tensors=None,
        _output_tensors=None,
        _result_tensors=(),
        **inner,
    )
