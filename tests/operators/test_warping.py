"""Grid sampling, on both sides of the number of channels that decides its layout."""

import numpy as np
import pytest

from serrano_py import functions as F
from tests.compiler.checking import normal
from tests.operators.oracles import (
    assert_as_onnxruntime,
    assert_gradients,
    forbid_numpy_forms,
    one_node,
)


@pytest.mark.parametrize("channels", [1, 4, 5])
@pytest.mark.parametrize(
    ("rank", "mode", "padding_mode", "align_corners"),
    [
        (2, "linear", "zeros", 0),
        (2, "nearest", "reflection", 1),
        (2, "cubic", "zeros", 1),
        (3, "linear", "border", 0),
    ],
)
def test_samples_agree_with_onnxruntime(
    channels, rank, mode, padding_mode, align_corners, monkeypatch
):
    forbid_numpy_forms(monkeypatch)
    x = normal(2, channels, *[6, 4, 5][:rank])
    feeds = {"x": x, "grid": normal(2, *[3, 19, 2][:rank], rank)}
    settings = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_as_onnxruntime(one_node("GridSample", feeds, opset=20, **settings), feeds)


@pytest.mark.parametrize("channels", [3, 5])
def test_gradients_for_the_image_and_the_grid(channels):
    rng = np.random.default_rng(0)
    x, grid = rng.standard_normal((2, channels, 4, 5)), rng.uniform(-1.3, 1.3, (2, 3, 2, 2))
    assert_gradients(F.grid_sample, x, grid, open_axes=(0, 2))
