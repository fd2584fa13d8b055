import os
import re
import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import train
from sklearn.datasets import load_digits

import serrano_py as sr

RNG = np.random.default_rng(0)
COLOURS = RNG.integers(0, 3, 80)
IMAGES = (RNG.integers(0, 99, (80, 3, 5, 3)) + 150 * np.eye(3)[COLOURS, None, None]).astype("uint8")
NAMES = np.array(["red", "green", "blue\x1b[2J"])[COLOURS]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("colours.npz", images=IMAGES, labels=NAMES)

    async def run(*arguments):
        await train.main(train.parser().parse_args(list(map(str, arguments))))
        return capsys.readouterr()

    return run


def predicted(path, images):
    session = onnxruntime.InferenceSession(path)
    feeds = {"images": images.astype(np.float32), "labels": np.zeros(len(images), np.int64)}
    return session.run(["logits"], feeds)[0].argmax(1)


async def test_the_digits_are_learnt_to_97_percent(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    printed, digits = await run(), load_digits()
    held_out = np.random.default_rng(0).permutation(1797)[:359]
    guesses = predicted("trained/digits/model.onnx", digits.images[held_out, ..., None])
    score = (guesses == digits.target[held_out]).mean()
    assert score >= 0.97 and f"Accuracy on 359 held-out images: {score:.1%}" in printed.out
    assert re.search(r"training: +\d+%\|", printed.err)


async def test_own_images_with_named_classes(run):
    printed = await run("colours.npz", "--epochs", 12)
    assert printed.out.endswith("Its logits stand for: blue\\x1b[2J, green, red\n")
    np.testing.assert_array_equal(predicted("trained/colours/model.onnx", IMAGES), 2 - COLOURS)


async def test_training_that_is_interrupted_in_a_save_resumes_to_the_same_weights(run, monkeypatch):
    await run("colours.npz", "--epochs", 3, "-o", "unbroken")
    syncs = []

    def fsync(_):  # the fourth is the second checkpoint's, whose model.onnx is already in place
        syncs.append(None)
        if len(syncs) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        await run("colours.npz", "--epochs", 3, "-o", "broken")
    assert sorted(os.listdir("broken")) == ["checkpoint.npz", "model.onnx"]
    assert (
        "Resuming after epoch 1." in (await run("colours.npz", "--epochs", 3, "-o", "broken")).out
    )
    expected = sr.load("unbroken/model.onnx").parameters
    np.testing.assert_equal(sr.load("broken/model.onnx").parameters, expected)

    assert "To train further" in (await run("colours.npz", "--epochs", 2, "-o", "broken")).out
    np.savez("other.npz", images=IMAGES[::-1], labels=NAMES)
    with pytest.raises(sr.InputError, match="trained on other data"):
        await run("other.npz", "-o", "broken")
    np.testing.assert_equal(sr.load("broken/model.onnx").parameters, expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": COLOURS}, r"no array 'images'. It has \['x', 'y'\]"),
        ({"images": IMAGES.reshape(80, -1), "labels": COLOURS}, r"not uint8 \(80, 45\)"),
        ({"images": IMAGES[:0], "labels": COLOURS[:0]}, "images must be"),
        ({"images": IMAGES, "labels": COLOURS[1:]}, "labels must be 80"),
        ({"images": IMAGES, "labels": COLOURS / 2}, "whole numbers or strings"),
        ({"images": IMAGES, "labels": NAMES.astype(object)}, "plain arrays"),
        ({"images": IMAGES * 1e300, "labels": COLOURS}, "beyond float32"),
        ({"images": IMAGES, "labels": COLOURS * 0}, "not 80 of 1"),
        ({"images": IMAGES[:4], "labels": [0, 1, 0, 1]}, "at least 5 images"),
    ],
)
async def test_bad_data_is_refused_before_anything_is_written(run, arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(sr.InputError, match=message):
        await run("bad.npz")
    assert not os.path.exists("trained")


async def test_a_damaged_checkpoint_is_left_alone(run, tmp_path):
    (tmp_path / "checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(sr.InputError, match=r"checkpoint\.npz is not an \.npz"):
        await run("colours.npz", "-o", tmp_path)
    assert (tmp_path / "checkpoint.npz").read_bytes() == b"PK"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
async def test_ctrl_c_ends_the_script_and_leaves_a_checkpoint(run):
    command = [sys.executable, train.__file__, "colours.npz", "--epochs", "100000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as script:
        next(line for line in script.stdout if "epoch 1:" in line)
        script.send_signal(signal.SIGINT)
        assert "Traceback" not in script.stdout.read()
    assert script.returncode == 130
    assert "Resuming after" in (await run("colours.npz", "--epochs", 1)).out
