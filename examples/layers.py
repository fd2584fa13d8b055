"""The parts that transformers share, written with the graph API.

Nothing here asks for a fused kernel. The compiler finds them in the plain arithmetic, as it does
in an ONNX file.
"""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

import serrano_py as sr
from serrano_py import functions as F

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Weights:
    """The arrays of a safetensors file, each of which becomes a parameter when it is first used.

    Some files begin their names with the network's, and some do not. That `prefix` is dropped.
    A parameter keeps the file's dtype, such as bfloat16: products and lookups read that as it is.
    """

    def __init__(self, graph: sr.Graph, path: Path, prefix: str) -> None:
        self.graph, self.path = graph, path
        try:
            self.unused = {name.removeprefix(prefix): a for name, a in load_file(path).items()}
        except (SafetensorError, TypeError) as error:
            raise sr.ModelError(f"Cannot read the weights in {path}: {error}") from error

    def __getitem__(self, name: str) -> sr.Symbol:
        return self._stored(name).astype("float32")

    def rows(self, name: str, ids: sr.Symbol) -> sr.Symbol:
        return F.gather(self._stored(name), ids).astype("float32")

    def _stored(self, name: str) -> sr.Symbol:
        if name in self.unused:
            self.graph.parameter(name, self.unused.pop(name))
        if name not in self.graph:
            raise sr.ModelError(f"{self.path} has no weight named {name!r}.")
        return self.graph[name]


def read_config(path: Path, **required: Any) -> dict[str, Any]:
    """The settings in `path`. Those that the network is written for must be as `required`."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise sr.ModelError(f"{path} is not JSON: {error}") from error
    for name, value in required.items():
        if config.get(name, value) != value:
            raise sr.ModelError(f"{path} has {name} = {config[name]!r}, and must have {value!r}.")
    return config


def layer_norm(x: sr.Symbol, weights: Weights, name: str, epsilon: float) -> sr.Symbol:
    return F.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon=epsilon)


def split_heads(x: sr.Symbol, heads: int) -> sr.Symbol:
    """From (batch, length, width) to (batch, heads, length, width / heads)."""
    return x.reshape("batch", "length", heads, x.shape[-1] // heads).transpose(0, 2, 1, 3)


def attention(
    queries: sr.Symbol, keys: sr.Symbol, values: sr.Symbol, visible: sr.Symbol
) -> sr.Symbol:
    """Each query's mean of the values, weighted by the `visible` keys, with the heads rejoined."""
    _, heads, _, size = queries.shape
    scores = queries @ keys.transpose(0, 1, 3, 2) * (1 / math.sqrt(size))
    mixed = F.softmax(F.where(visible, scores, -math.inf)) @ values
    return mixed.transpose(0, 2, 1, 3).reshape("batch", "length", heads * size)


def causal_inputs(
    graph: sr.Graph, layers: int, heads: int, size: int
) -> tuple[sr.Symbol, sr.Symbol, sr.Symbol]:
    """Add a decoder's inputs. Returns the new tokens, their positions, and the keys they see."""
    ids = graph.input("input_ids", ("batch", "length"), "int64")
    for layer, part in itertools.product(range(layers), ("key", "value")):
        past = graph.input(f"past_key_values.{layer}.{part}", ("batch", heads, "past", size))
    first = F.shape(past)[2]
    end = first + F.shape(ids)[1]
    positions = F.range(first, end)
    return ids, positions, F.range(end) <= positions[:, None]


def remember(graph: sr.Graph, layer: int, keys: sr.Symbol, values: sr.Symbol) -> list[sr.Symbol]:
    """A layer's keys and values after the cached ones. They are outputs: the next run's cache."""
    return [
        graph.output(f"present.{name}", F.concat([graph[f"past_key_values.{name}"], new], axis=2))
        for name, new in ((f"{layer}.key", keys), (f"{layer}.value", values))
    ]
