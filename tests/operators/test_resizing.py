import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators.resizing import ResampleOperator, Sampling
from tests.operators.oracles import (
    assert_as_onnxruntime,
    assert_gradients,
    forbid_numpy_forms,
    one_node,
)

FEEDS = {"x": np.random.default_rng(0).standard_normal((2, 3, 10, 7), np.float32)}
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
TARGETS = [
    [None, np.float32([1, 1, 0.7, 2.5])],
    [None, np.float32([1, 1, 2, 0.6])],
    [None, None, np.array([2, 3, 1, 12])],
]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_modes_agree_with_onnxruntime_on_kernels(mode, coordinates, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    for index, target in enumerate(TARGETS):
        settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
        assert_as_onnxruntime(
            one_node("Resize", FEEDS, target, open_axes=index == 1, **settings), FEEDS
        )


@pytest.mark.parametrize(
    "attributes",
    [
        *({"nearest_mode": mode} for mode in ("round_prefer_ceil", "floor", "ceil")),
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"keep_aspect_ratio_policy": "not_smaller"},
        {
            "mode": "linear",
            "coordinate_transformation_mode": "tf_crop_and_resize",
            "extrapolation_value": 9.0,
        },
    ],
)
def test_further_attributes(attributes):
    fixed = [np.float32([0.1, -0.2, 1.3, 0.8]), None, np.array([4, 14])]
    assert_as_onnxruntime(one_node("Resize", FEEDS, fixed, axes=[2, 3], **attributes), FEEDS)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    scales, empty = np.float32([1, 1, 1.5, 2]), np.float32([])
    for model in [
        one_node("Upsample", FEEDS, opset=7, mode=mode, scales=scales.tolist()),
        one_node("Upsample", FEEDS, [scales], opset=9, mode=mode),
        one_node("Resize", FEEDS, [np.float32([1, 1, 0.6, 1.5])], opset=10, mode=mode),
        one_node("Resize", FEEDS, [empty, empty, np.array([2, 3, 4, 9])], opset=11, mode=mode),
    ]:
        assert_as_onnxruntime(model, FEEDS)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling("cubic", antialias=True),
        Sampling("linear", "tf_crop_and_resize", extrapolation_value=2.0),
    ],
)
def test_gradients_to_second_order(sampling):
    op = ResampleOperator(sampling, [0.5, 1.5], roi=[0.1, -0.2, 1.3, 0.8], axes=[2, 3])
    assert_gradients(op, FEEDS["x"].astype(float), open_axes=[2])


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ([None, np.float32([1, 1, 0, 1])], "a scale must be above 0"),
        ([None, np.float32([1, 1, np.nan, 1])], "a scale must be above 0"),
        ([None, np.float32([2, 2])], "either 4 scales or 4 sizes"),
        ([None, np.float32([1] * 4), np.array([1] * 4)], "either 4 scales or 4 sizes"),
        ([None, None, np.array([2, 3, -1, 4])], "negative length"),
    ],
)
def test_what_does_not_fit_is_refused(fixed, message):
    with pytest.raises(sr.ModelError, match=f"Resize: .*{message}"):
        sr.load(one_node("Resize", FEEDS, fixed))


@pytest.mark.parametrize(
    ("mode", "antialias", "by_pytorch"),
    [
        ("cubic", False, [-0.2963, 1.0, 8.35185]),
        ("linear", True, [1.5, 0.64706, 3.5]),
        ("cubic", True, [1.68952, 0.35165, 3.52823]),
    ],
)
def test_resize_filters_as_pytorchs_interpolate_does(mode, antialias, by_pytorch):
    y = F.resize(np.float32([3, -1, 4, 1, -5, 9, 2]), 3, mode=mode, antialias=antialias, axes=0)
    np.testing.assert_allclose(y, by_pytorch, atol=1e-4)


def test_resize_to_lengths_that_a_run_decides():
    graph = sr.Graph()
    x = graph.input("x", (1, 1, "rows", "columns"))
    graph.output("own", F.resize(x, (x.shape[2] * 2, "columns")))
    graph.output("fed", F.resize(x, graph.input("side", (), "int64")))
    image = np.float32([[[[1, 2], [3, 4]]]])
    outputs, grads = sr.Model(graph).grad({"x": image, "side": 6}, "fed", ["x"])
    np.testing.assert_array_equal(outputs["own"], image.repeat(2, 2))
    np.testing.assert_array_equal(outputs["fed"], image.repeat(3, 2).repeat(3, 3))
    np.testing.assert_array_equal(grads["x"], np.full_like(image, 9))
