"""Writes the files of the current format version: `python -m tests.onnx_io.saved.write`.

Run it once, when the version is raised. A folder that exists stands for users' files, and is
never written again. An operator, a setting or a primitive that is new within a version gets a file
of its own there, from `pin`.
"""

import os
from pathlib import Path

import numpy as np

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.onnx_io.notes import FORMAT_VERSION
from serrano_py.training import SGD, AdamW

FOLDER = Path(__file__).parent / f"v{FORMAT_VERSION}"
RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((6, 2, 6, 6), np.float32), "labels": RNG.integers(0, 3, 6)}


class Mish(sr.ElementwiseOperator):
    def formula(self, x):
        return x * F.tanh(F.softplus(x))


def optimizers():
    """Each with the parameters that it trains."""
    return {
        "adamw": (AdamW(lambda step: 0.1 / (1 + step)), ["head.weight", "head.bias"]),
        "sgd": (SGD(0.1, momentum=0.9), ["conv.weight", "norm.weight", "norm.bias"]),
    }


def train(model, optimizers, feeds, steps):
    for _ in range(steps):
        _, grads = model.grad(feeds, of="loss")
        for optimizer, names in optimizers.values():
            optimizer.step(model, {name: grads[name] for name in names})


def network():
    """It has one of each thing that the format records."""
    graph = sr.Graph(seed=7)
    x = O.ConvOperator2D(3, 3, operator_label="conv")(graph.input("x", ("n", 2, 6, 6)))
    x = O.MaxPool2DOperator(2)(Mish()(O.BatchNormOperator(operator_label="norm")(x)))
    x = F.dropout(x.reshape(("n", 12)), 0.25)[0] * graph.parameter("gain", np.float32(2), False)
    logits = O.FullyConnectedOperator(3, operator_label="head")(x)
    labels = graph.input("labels", ("n",), "int64")
    graph.output("loss", F.softmax_cross_entropy(logits, labels).mean())
    chosen = F.cond(x.max() > 0, lambda: F.log1p(abs(logits[:, ::-1])), lambda: logits)
    graph.output("chosen", chosen)
    graph.output("slope", sr.gradients(F.tanh(logits), [logits])[0])
    calls = graph.output("count", graph.parameter("calls", np.int64(0), trainable=False))
    graph.assign(calls, calls + 1)
    return sr.Model(graph)


def pin(name, op, *arrays):
    """Save one call of `op`, and its results. With an `input_type` it is never a standard node."""
    graph = sr.Graph(seed=0)
    for index, y in enumerate(graph.apply(op, arrays)):
        graph.output(f"y{index}", y)
    model, path = sr.Model(graph), FOLDER / f"{name}.onnx"
    path.touch(exist_ok=False)
    model.save(path)
    np.savez(path.with_suffix(".npz"), **model.run({}))


def write(folder):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # noqa: PLC0415

    folder.mkdir()
    model, both = network(), optimizers()
    train(model, both, FEEDS, 3)
    model.save(folder / "model.onnx")
    for name, (optimizer, _) in both.items():
        np.savez(folder / f"{name}.npz", **optimizer.state_dict())
    np.savez(folder / "feeds.npz", **FEEDS)
    outputs = onnxruntime.InferenceSession(folder / "model.onnx").run(list(model.outputs), FEEDS)
    np.savez(folder / "outputs.npz", **dict(zip(model.outputs, outputs, strict=True)))
    train(model, both, FEEDS, 2)
    np.savez(folder / "trained.npz", **model.parameters)


if __name__ == "__main__":
    write(FOLDER)
