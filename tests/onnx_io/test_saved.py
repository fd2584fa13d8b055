"""Files that earlier releases wrote must go on working. Never write them again to pass a test."""

from pathlib import Path

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.onnx_io.notes import FORMAT_VERSION
from tests.onnx_io.saved.write import optimizers, train

FOLDERS = [Path(__file__).parent / "saved" / f"v{n}" for n in range(1, FORMAT_VERSION + 1)]

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def arrays(path):
    with np.load(path) as file:
        return dict(file)


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 1e-4, 1e-5, err_msg=name, strict=True)


def test_the_model_gives_what_onnx_runtime_gave(folder):
    outputs = sr.load(folder / "model.onnx").run(arrays(folder / "feeds.npz"))
    assert_close(outputs, arrays(folder / "outputs.npz"))


def test_training_goes_on_as_it_did_in_the_release_that_saved_it(folder):
    model, both = sr.load(folder / "model.onnx"), optimizers()
    for name, (optimizer, _) in both.items():
        optimizer.load_state_dict(arrays(folder / f"{name}.npz"))
    train(model, both, arrays(folder / "feeds.npz"), steps=2)
    assert_close(model.parameters, arrays(folder / "trained.npz"))
    assert model.parameters["calls"] == 5
    fixed = {name for name, w in model.graph.parameters.items() if not w.trainable}
    assert fixed == {"norm.running_mean", "norm.running_var", "gain", "calls"}
