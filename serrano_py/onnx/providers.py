"""Choosing among the execution providers that a caller lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from serrano_py.backends.devices import backend_for, device_for
from serrano_py.core.errors import DeviceError, InputError
from serrano_py.core.modes import ComputationMode
from serrano_py.onnx.options import config_entry

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None


def chosen_provider(
    providers: Providers, options: ProviderOptions, sess_options: Any, mode: ComputationMode
) -> str:
    """The first of `providers` that can run here. An explicit `mode=GPU` overrules the list."""
    if getattr(sess_options, "has_providers", bool)():  # older releases lack it
        raise InputError(
            "The providers in a SessionOptions cannot be read: give the session `providers`."
        )
    listed = _with_options(providers, options) or [(CPU, {})]
    if mode is ComputationMode.GPU:
        return CUDA
    reasons = []
    for name, settings in listed:
        if (reason := _obstacle(name, settings, sess_options, mode)) is None:
            return name
        reasons.append(f"{name}: {reason}")
    if CPU not in dict(listed):
        reasons.append(f"Add {CPU!r} to the end of `providers`.")
    raise DeviceError(f"No provider can run the model. {' '.join(reasons)}")


def _obstacle(
    name: str, settings: Mapping[Any, Any], sess_options: Any, mode: ComputationMode
) -> str | None:
    if name == CPU:
        key = "session.disable_cpu_ep_fallback"
        return f"the entry {key!r} forbids it." if config_entry(sess_options, key) == "1" else None
    if name != CUDA:
        return "serrano_py has no such provider."
    if mode is ComputationMode.CPU:
        return "the mode is CPU."
    try:
        backend_for(device := device_for(ComputationMode.GPU))
    except DeviceError as error:
        return str(error)
    if (wanted := str(settings.get("device_id", device))) != str(device):
        return f"it runs on GPU {device}, and on GPU {wanted} only if the feeds are there."
    return None


def _with_options(
    providers: Providers, options: ProviderOptions
) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputError(f"`providers` is a list, such as [{CPU!r}], not {providers!r}.")
    entries: Sequence[Any] = providers
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise InputError("`provider_options` is a list with a dict for each of `providers`.")
        entries = list(zip(providers, options, strict=True))
    listed: list[tuple[str, Mapping[Any, Any]]] = []
    for entry in entries:
        match entry:
            case str(name):
                listed.append((name, {}))
            case (str(name), Mapping() as settings):
                listed.append((name, settings))
            case _:
                raise InputError(
                    "A provider is a name, with a dict of options either in a pair or in"
                    f" `provider_options`, not {entry!r}."
                )
    return listed
