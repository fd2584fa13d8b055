"""Train a small convolutional network, on scikit-learn's digits or on your own images.

A checkpoint is written after every epoch. Run the same command again, or with more --epochs, and
it goes on from there to the very weights that an unbroken run would have reached.
"""

import argparse
import hashlib
import os
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import console
import numpy as np

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.delegates import Progress
from serrano_py.training import AdamW

BATCH_SIZE = 32
HELD_OUT = 5  # one image in so many


class Data(NamedTuple):
    images: np.ndarray  # float32 (count, height, width, channels)
    labels: np.ndarray  # indices into `classes`
    classes: np.ndarray

    def feeds(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        return {"images": self.images[batch], "labels": self.labels[batch]}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.images.shape).encode())
        for array in self:
            digest.update(np.ascontiguousarray(array).view(np.uint8))
        return digest.hexdigest()


def network(data: Data, training_set: np.ndarray) -> sr.Model:
    graph = sr.Graph(seed=0)
    images = graph.input("images", ("batch", *data.images.shape[1:]))
    # The scaling is part of the model, so that the saved file takes pixels as they come.
    pixels = data.images[training_set]
    mean, spread = float(pixels.mean(dtype=np.float64)), float(pixels.std(dtype=np.float64))
    x = F.transpose((images - mean) / (spread or 1.0), (0, 3, 1, 2))
    x = block(x, 16)
    while max(x.shape[2:]) > 4:
        x = O.MaxPool2DOperator([min(length, 2) for length in x.shape[2:]])(x)
        x = block(x, min(2 * x.shape[1], 64))
    features, _ = F.dropout(x.reshape((-1, int(np.prod(x.shape[1:])))), 0.25)
    head = O.FullyConnectedOperator(len(data.classes), operator_label="head")
    logits = graph.output("logits", head(features))
    labels = graph.input("labels", ("batch",), "int64")
    graph.output("loss", F.softmax_cross_entropy(logits, labels).mean())
    return sr.Model(graph)


def block(x: sr.Symbol, filters: int) -> sr.Symbol:
    return F.relu(O.BatchNormOperator()(O.ConvOperator2D(filters, 3, padding="same")(x)))


def batches(order: np.ndarray) -> list[np.ndarray]:
    """Of nearly one size, since a last batch of one image would upset BatchNorm."""
    return np.array_split(order, -(-len(order) // BATCH_SIZE))


def learning_rate(step: int) -> float:
    """It does not depend on the number of epochs, so that a finished run can be extended."""
    return 0.005 / (1 + step / 100)


async def train_epoch(model: sr.Model, optimizer: AdamW, data: Data, order: np.ndarray) -> float:
    progress, losses = Progress("training", runs=len(batches(order)), leave=False), []
    for batch in batches(order):
        outputs, grads = await model.grad_async(data.feeds(batch), of="loss", delegate=progress)
        await optimizer.step_async(model, grads)
        losses.append(outputs["loss"])
    return float(np.mean(losses))


async def accuracy(model: sr.Model, data: Data, held_out: np.ndarray) -> float:
    right = 0
    for batch in batches(held_out):
        outputs = await model.run_async({"images": data.images[batch]}, outputs=["logits"])
        right += int((outputs["logits"].argmax(axis=1) == data.labels[batch]).sum())
    return right / len(held_out)


def save(folder: Path, model: sr.Model, optimizer: AdamW, data: Data, epochs: int) -> None:
    """The checkpoint has its own copy of the model: two files cannot be replaced in one move."""
    model.save(folder / "model.onnx")
    draft = folder / "checkpoint.partial"
    try:
        with draft.open("wb") as file:
            np.savez(
                file,
                model=np.fromfile(folder / "model.onnx", np.uint8),
                epochs=epochs,
                classes=data.classes,
                fingerprint=data.fingerprint(),
                **{f"optimizer.{key}": array for key, array in optimizer.state_dict().items()},
            )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / "checkpoint.npz")
    finally:
        draft.unlink(missing_ok=True)


def resume(path: Path, optimizer: AdamW, data: Data) -> tuple[sr.Model, int]:
    """The model in a checkpoint, and the number of epochs that it has had."""
    saved = read_arrays(path, "model", "epochs", "fingerprint")
    if str(saved["fingerprint"]) != data.fingerprint():
        raise sr.InputError(f"{path} was trained on other data: choose another --output.")
    optimizer.load_state_dict(
        {k.removeprefix("optimizer."): v for k, v in saved.items() if k.startswith("optimizer.")}
    )
    return sr.load(saved["model"].tobytes()), int(saved["epochs"])


def read_arrays(path: Path, *needed: str) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise sr.InputError(f"{path} is not an .npz file of plain arrays: {error}") from None
    if missing := [name for name in needed if not isinstance(arrays.get(name), np.ndarray)]:
        raise sr.InputError(f"{path} has no array {missing[0]!r}. It has {list(arrays)}.")
    return arrays


def load_data(path: Path | None) -> Data:
    if path is None:
        from sklearn.datasets import load_digits  # noqa: PLC0415

        digits = load_digits()
        return checked(digits.images, digits.target)
    arrays = read_arrays(path, "images", "labels")
    return checked(arrays["images"], arrays["labels"])


def checked(images: np.ndarray, labels: np.ndarray) -> Data:
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf" or not images.size:
        raise sr.InputError(
            "The images must be numbers of the shape (count, height, width) or"
            f" (count, height, width, channels), not {images.dtype} {images.shape}."
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "biuUS":
        raise sr.InputError(
            f"The labels must be {len(images)} whole numbers or strings, one for each image,"
            f" not {labels.dtype} {labels.shape}."
        )
    with np.errstate(over="ignore"):
        images = images.astype(np.float32).reshape(*images.shape[:3], -1)
    if not np.isfinite(images).all():
        raise sr.InputError("The images have a NaN, an infinity or a number beyond float32.")
    classes, indices = np.unique(labels, return_inverse=True)
    if len(classes) < 2 or len(images) < HELD_OUT:
        raise sr.InputError(
            f"Training needs at least {HELD_OUT} images of 2 classes, not {len(images)}"
            f" of {len(classes)}."
        )
    return Data(images, indices.astype(np.int64), classes)


async def main(arguments: argparse.Namespace) -> None:
    data, optimizer = load_data(arguments.data), AdamW(learning_rate)
    shuffled = np.random.default_rng(0).permutation(len(data.images))
    held_out, training_set = np.split(shuffled, [len(shuffled) // HELD_OUT])
    folder = arguments.output or Path(
        "trained", arguments.data.stem if arguments.data else "digits"
    )
    if (folder / "checkpoint.npz").exists():
        model, done = resume(folder / "checkpoint.npz", optimizer, data)
        print(f"Resuming after epoch {done}.")
    else:
        model, done = network(data, training_set), 0
        folder.mkdir(parents=True, exist_ok=True)

    epochs = range(done + 1, arguments.epochs + 1)
    for epoch in epochs:
        order = np.random.default_rng(epoch).permutation(training_set)
        loss = await train_epoch(model, optimizer, data, order)
        save(folder, model, optimizer, data, epoch)
        score = await accuracy(model, data, held_out)
        print(f"epoch {epoch}: loss {loss:.4f}, held out {score:.1%}", flush=True)
    if not epochs:
        model.save(folder / "model.onnx")  # it may be missing, or an interrupted epoch ahead
        print(f"To train further, pass --epochs with more than {done}.")

    score = await accuracy(model, data, held_out)
    print(f"Accuracy on {len(held_out)} held-out images: {score:.1%}")
    print(f"The model is {console.one_line(str(folder / 'model.onnx'))}.")
    print(f"Its logits stand for: {console.one_line(', '.join(map(str, data.classes.tolist())))}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        type=Path,
        help="an .npz file with `images`, (count, height, width) or (count, height, width,"
        " channels), and `labels`, a whole number or a string for each (default: the digits)",
    )
    add("--epochs", type=console.positive, default=10, help="the total to reach (default: 10)")
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: trained/ and the data's name")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
