"""ONNX Runtime's `InferenceSession`, as a thin layer over a `Model`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from serrano_py.backends.devices import device_for
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode
from serrano_py.models.loading import Load
from serrano_py.models.model import Model, runner_of
from serrano_py.models.options import ModelOptions
from serrano_py.onnx.declarations import Declarations, ModelMetadata, NodeArg
from serrano_py.onnx.options import FixedAxes, SessionOptions, refuse_other_data_folder, unsupported
from serrano_py.onnx.probes import refuse_adapters, refuse_added_weights
from serrano_py.onnx.providers import CPU, CUDA, ProviderOptions, Providers, chosen_provider
from serrano_py.onnx_io.files import Source

#: Keywords of ONNX Runtime's constructor that only steer its own optimizer and providers.
_IGNORED_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_LOAD_KEYWORDS = {"operators", *(field.name for field in dataclasses.fields(ModelOptions))}


class InferenceSession:
    """A model with the interface of ONNX Runtime's class of this name, which it does not need.

    `options` are those of `sr.load`, and `model` is the `sr.Model` that it returned.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **options: Any,
    ) -> None:
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._sess_options, "get_session_config_entry"):
            raise InputError(f"`sess_options` is a SessionOptions or None, not {sess_options!r}.")
        options = {key: value for key, value in options.items() if key not in _IGNORED_KEYWORDS}
        if unknown := options.keys() - _LOAD_KEYWORDS:
            raise TypeError(
                f"InferenceSession() got an unexpected keyword argument {unknown.pop()!r}"
            )
        self._mode = options.get("mode", ComputationMode.AUTO)
        self._provider = chosen_provider(
            providers, provider_options, self._sess_options, self._mode
        )
        if self._provider == CUDA:
            options["mode"] = ComputationMode.GPU

        fixed = getattr(sess_options, "fixed_axes", FixedAxes())
        # Optimum reads this attribute of ONNX Runtime's, to find the files beside the model.
        self._model_path = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )

        def declare(proto: onnx.ModelProto) -> None:
            refuse_other_data_folder(self._sess_options, proto, self._model_path)
            refuse_added_weights(sess_options, proto)
            self._declared = Declarations(proto, fixed)

        operators = options.pop("operators", None)
        load = Load(path_or_bytes, operators, ModelOptions(**options), declare)
        self.model: Model = load.blocking()
        declared = self._declared
        declared.complete_outputs(self.model)

        self._output_names = [y.name for y in declared.outputs]
        self._output_set = set(self._output_names)
        self._absent = {x.name: None for x in declared.inputs if x.type.startswith("optional")}
        self._fixed_inputs = declared.inputs if fixed != FixedAxes() else []
        # A model is compiled at load for a run that names no outputs, so a call for all of them is
        # made that way. But such a run also assigns parameters, which a session must not do.
        self._all = self._output_names if runner_of(self.model).graph.assignments else None

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The values that `output_names` names, in its order, or all the outputs for None or []."""
        names = _listed(output_names)
        results = self.model.run(*self._request(names, input_feed, run_options))
        return [results[name] for name in names or self._output_names]

    async def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Like `run`, to be awaited: it takes no callback. Cancelling the call stops the work."""
        names = _listed(output_names)
        results = await self.model.run_async(*self._request(names, input_feed, run_options))
        return [results[name] for name in names or self._output_names]

    def _request(
        self, names: list[str], feeds: Mapping[str, Any], run_options: Any
    ) -> tuple[Mapping[str, Any], Sequence[str] | None]:
        """The arguments of `Model.run` for those of `run`."""
        if run_options is not None:
            _check_run_options(run_options)
        if self._absent or type(feeds) is not dict:
            feeds = self._completed(feeds)
        else:
            for value in feeds.values():
                if value is None:
                    feeds = self._completed(feeds)
                    break
        for x in self._fixed_inputs:
            _check_lengths(x, feeds)
        return feeds, self._all if not names or set(names) == self._output_set else names

    def _completed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """In ONNX Runtime a feed of None counts as left out, and an optional input may be."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"`input_feed` is a dictionary by name, not a {type(feeds).__name__}.")
        return self._absent | {name: value for name, value in feeds.items() if value is not None}

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default, each with a `name`, a `type` and a `shape`."""
        return _copies(self._declared.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order of `run`'s results."""
        return _copies(self._declared.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return _copies(self._declared.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's `custom_metadata_map`, `producer_name`, `description` and so on."""
        return self._declared.metadata

    def get_providers(self) -> list[str]:
        """The provider that runs the model, and then the CPU's if that is another."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """By provider, the options that are in effect."""
        if self._provider == CPU:
            return {CPU: {}}
        return {CUDA: {"device_id": str(device_for(ComputationMode.GPU))}, CPU: {}}

    def get_session_options(self) -> Any:
        """The `sess_options` that it was given, or default ones."""
        return self._sess_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        """Accept a list that leads to the same provider. Another one takes a new session."""
        chosen = chosen_provider(providers, provider_options, self._sess_options, self._mode)
        if chosen != self._provider:
            raise InputError(f"The session runs on {self._provider}: make a new one for {chosen}.")

    def disable_fallback(self) -> None:
        """Nothing: a run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    io_binding = run_with_iobinding = unsupported(
        "I/O binding", "call `run`, which reads arrays where they lie, on a GPU too"
    )
    run_with_ort_values = run_with_ortvaluevector = unsupported(
        "OrtValues", "call `run` with arrays"
    )
    end_profiling = unsupported("ONNX Runtime's profiles", "give the session `delegate=Profiler()`")


def _copies(listing: list[NodeArg]) -> list[NodeArg]:
    """Callers fill in the open axes of a shape that they were given, to make a feed."""
    return [NodeArg(x.name, x.type, [*x.shape]) for x in listing]


def _listed(names: Any) -> list[str]:
    if names is None:
        return []
    if type(names) is not list and (
        isinstance(names, str | Mapping) or not isinstance(names, Iterable)
    ):
        raise InputError(
            f"`output_names` is a list or None, not a {type(names).__name__}:"
            " write `session.run([name], feeds)`, or `session.run(None, feeds)` for all."
        )
    for name in (listed := list(names)):
        if not isinstance(name, str):
            raise InputError(f"`output_names` holds strings, not a {type(name).__name__}.")
    return listed


def _check_run_options(run_options: Any) -> None:
    if not hasattr(run_options, "terminate"):
        raise InputError(
            f"`run_options` is a RunOptions or None, not a {type(run_options).__name__}."
        )
    if run_options.terminate:
        raise InputError("The run was not started, because `run_options.terminate` is set.")
    refuse_adapters(run_options)


def _check_lengths(x: NodeArg, feeds: Mapping[str, Any]) -> None:
    """The model leaves an overridden axis open, so its length is checked here."""
    shape = np.shape(feeds[x.name]) if x.shape and x.name in feeds else ()
    if any(isinstance(axis, int) and axis != n for axis, n in zip(x.shape, shape, strict=False)):
        raise InputError(f"Input {x.name!r}: the shape must be {tuple(x.shape)}, not {shape}.")
