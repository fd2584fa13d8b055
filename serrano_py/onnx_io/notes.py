"""What a file says of itself: its author's words, and in its metadata our own notes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx

from serrano_py.core.errors import InputError, ModelError

#: Raise it when a file can hold something that an older release would misread.
FORMAT_VERSION = 1
_OUR_KEYS = _VERSION_KEY, _NOTES_KEY = "serrano_py.format_version", "serrano_py.model"


@dataclass
class Notes:
    #: Whether each parameter is trainable. All other initializers are constants.
    parameters: dict[str, bool] = field(default_factory=dict)
    #: The value that each run leaves in a parameter.
    assignments: dict[str, str] = field(default_factory=dict)
    #: Outputs that are only a second name for a value, which ONNX needs an Identity for.
    aliases: list[str] = field(default_factory=list)
    seed: int | None = None
    entropy: int = 0
    draws: int = 0
    streams: list[tuple[int, int]] = field(default_factory=list)
    strict_axes: bool = True
    draw_offset: int = 0

    def write_into(self, model: onnx.ModelProto) -> None:
        notes = json.dumps(asdict(self), separators=(",", ":"))
        model.metadata_props.add(key=_VERSION_KEY, value=str(FORMAT_VERSION))
        model.metadata_props.add(key=_NOTES_KEY, value=notes)

    @property
    def stream_counts(self) -> Counter[int]:
        return Counter(dict(self.streams))


def header_of(model: onnx.ModelProto) -> bytes:
    """The author's part, serialized, which a save merges into the file that it writes."""
    header = _copied(model, "doc_string", "domain", "model_version")
    header.graph.CopyFrom(_copied(model.graph, "name", "doc_string", "metadata_props"))
    header.metadata_props.extend(e for e in model.metadata_props if e.key not in _OUR_KEYS)
    content: bytes = header.SerializeToString()
    return content


def metadata_in(header: bytes) -> dict[str, str]:
    entries = onnx.ModelProto.FromString(header).metadata_props
    return {_text(entry.key): _text(entry.value) for entry in entries}


def with_metadata(header: bytes, metadata: Mapping[str, str]) -> bytes:
    if metadata == metadata_in(header):  # which keeps even what is not UTF-8
        return header
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)) or key in _OUR_KEYS:
            raise InputError(
                f"The metadata is text of your own, and cannot map {key!r} to {value!r}."
            )
    model = onnx.ModelProto.FromString(header)
    onnx.helper.set_model_props(model, dict(metadata))
    content: bytes = model.SerializeToString()
    return content


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _copied(message: Any, *names: str) -> Any:
    """A message with only these fields. Text that is not UTF-8 cannot be set, and is mended."""
    fields = {each.name: value for each, value in message.ListFields() if each.name in names}
    return type(message)(**{name: _text(value) for name, value in fields.items()})


def notes_of(model: onnx.ModelProto) -> Notes | None:
    """None for a file from another exporter."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if _VERSION_KEY not in metadata:
        return None
    if metadata[_VERSION_KEY] != str(FORMAT_VERSION):
        raise ModelError(
            f"it was saved in format version {metadata[_VERSION_KEY]!r}, and this release reads"
            f" version {FORMAT_VERSION}: upgrade serrano_py."
        )
    try:
        given = json.loads(metadata[_NOTES_KEY])
        return Notes(
            {str(name): bool(flag) for name, flag in given["parameters"].items()},
            {str(name): str(value) for name, value in given["assignments"].items()},
            [str(name) for name in given["aliases"]],
            None if given["seed"] is None else abs(int(given["seed"])),
            abs(int(given["entropy"])),
            int(given["draws"]) % 2**63,
            [(int(seed), int(count)) for seed, count in given["streams"]],
            bool(given["strict_axes"]),
            int(given.get("draw_offset", 0)) % 2**62,
        )
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ModelError(f"its metadata {_NOTES_KEY!r} is damaged.") from None
