import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.operators.oracles import (
    assert_as_onnxruntime,
    assert_gradients,
    forbid_numpy_forms,
    one_node,
)

MODES = ["constant", "reflect", "edge", "wrap"]
X = np.random.default_rng(0).standard_normal((2, 1, 5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_pads_longer_than_the_axis_are_as_in_numpy(mode, dtype):
    x = (X * 9).astype(dtype)
    wanted = np.pad(x, [(0, 1), (2, 3), (11, 4)], mode)
    np.testing.assert_array_equal(F.pad(x, [0, 2, 11, 1, 3, 4], mode), wanted, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_negative_pads_crop_first(mode):
    wanted = np.pad(X[..., 2:], [(0, 0), (0, 0), (0, 4)], mode)
    np.testing.assert_array_equal(F.pad(X, [-2, 4], mode, axes=[-1]), wanted)


def test_a_negative_pad_may_take_off_what_the_other_adds():
    np.testing.assert_array_equal(F.pad(np.ones(2), [-3, 4], constant_value=7), [7, 7, 7])


@pytest.mark.parametrize("mode", MODES)
def test_pads_may_be_shape_arithmetic(mode, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    graph = sr.Graph()
    x = graph.input("x", ["n"])
    graph.output("y", F.pad(x, [1, -x.lengths[0] % 4], mode))
    model = sr.Model(graph)
    for length in (5, 8, 3):
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(model.run({"x": x})["y"], np.pad(x, (1, -length % 4), mode))


def test_pads_value_and_axes_may_be_fed():
    feeds = {
        "x": X,
        "pads": np.array([1, -1, 0, 2]),
        "value": np.array(2.5),
        "axes": np.array([0, 2]),
    }
    assert_as_onnxruntime(one_node("Pad", feeds), feeds)


def test_old_opsets_have_attributes():
    assert_as_onnxruntime(
        one_node("Pad", {"x": X}, opset=9, pads=[1, 0, 0, 0, 0, 2], value=3.0), {"x": X}
    )


@pytest.mark.parametrize("mode", MODES)
def test_gradients_to_second_order(mode):
    assert_gradients(lambda x: F.pad(x, [1, -1, 2, 6], mode, 0.5, axes=[0, 2]), X, open_axes=[2])
    assert_gradients(lambda x: F.pad(x, [x.lengths[2] - 3, -1], mode, axes=[2]), X, open_axes=[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1],), "3 axes need 6 pads, not 2"),
        (([0] * 6, "mirror"), "mode must be one of"),
        (([0, 0, -4, 0, 0, -2],), "take too much off"),
        (([0, -1, 0, 0, 2, 0], "edge"), "axis 1"),
    ],
)
def test_what_does_not_fit_is_refused(arguments, message):
    with pytest.raises(sr.InputError, match=f"Pad: .*{message}"):
        F.pad(X, *arguments)
