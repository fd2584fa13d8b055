"""What a saved model says of itself beyond ONNX, in its metadata."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

import onnx

from serrano_py.core.errors import ModelError

#: Raise it when a file can hold something that an older release would misread.
FORMAT_VERSION = 1
_VERSION_KEY, _NOTES_KEY = "serrano_py.format_version", "serrano_py.model"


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

    def write_into(self, model: onnx.ModelProto) -> None:
        notes = json.dumps(asdict(self), separators=(",", ":"))
        onnx.helper.set_model_props(model, {_VERSION_KEY: str(FORMAT_VERSION), _NOTES_KEY: notes})

    @property
    def stream_counts(self) -> Counter[int]:
        return Counter(dict(self.streams))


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
        )
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ModelError(f"its metadata {_NOTES_KEY!r} is damaged.") from None
