import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.operators import MaxPool2DOperator
from serrano_py.operators.pooling import AveragePoolOperator, MaxPoolOperator, SumPoolOperator
from serrano_py.operators.windows import Window
from tests.operators.oracles import (
    assert_as_onnxruntime,
    assert_gradients,
    by_onnxruntime,
    forbid_numpy_forms,
    one_node,
)


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel, strides, dilations = (
        rng.integers(*span, rank).tolist() for span in [(2, 4), (1, 4), (1, 3)]
    )
    x = rng.standard_normal((2, [1, 3, 8, 45][seed % 4], *rng.integers(5, 12, rank)), np.float32)
    pads = rng.integers(0, 2, 2 * rank).tolist()
    return x, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "ceil_mode": seed % 2,
    }


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("op_type", "extra"),
    [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_kernels_agree_with_onnxruntime(op_type, extra, seed, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x, attributes = random_case(seed)
    model = one_node(op_type, {"x": x}, open_axes=seed > 8, **attributes, **extra)
    assert_as_onnxruntime(model, {"x": x})


@pytest.mark.parametrize("seed", range(6))
def test_indices_name_the_first_of_equal_maxima(seed):
    x, attributes = random_case(seed)
    feeds = {"x": x.round().astype(np.int8 if seed < 2 else np.float32)}
    model = one_node("MaxPool", feeds, outputs=2, storage_order=seed // 3, **attributes)
    assert_as_onnxruntime(model, feeds, tolerance=0)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op_type):
    feeds = {"x": random_case(1)[0]}
    assert_as_onnxruntime(one_node(op_type, feeds), feeds)


def test_unpooling_puts_the_maxima_back():
    feeds, window = (
        {"x": random_case(1)[0][..., :4, :4].copy()},
        {"kernel_shape": [2, 2], "strides": [2, 2]},
    )
    y, indices = by_onnxruntime(one_node("MaxPool", feeds, outputs=2, **window), feeds)
    assert_as_onnxruntime(one_node("MaxUnpool", {"x": y}, [indices], **window), {"x": y})
    with pytest.raises(sr.InputError, match="MaxUnpool"):
        sr.load(one_node("MaxUnpool", {"x": y, "i": indices}, **window)).run(
            {"x": y, "i": indices + 999}
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("pool", "reduce"), [(F.max_pool2d, np.max), (F.avg_pool2d, np.mean), (F.sum_pool2d, np.sum)]
)
def test_the_functions_reduce_each_window_and_keep_nan(pool, reduce, dtype):
    x = np.random.default_rng(0).integers(-9, 0, (11, 7, 8)).astype(dtype)
    x[3, 0, 1], x[4, 2, 2] = np.nan, -np.inf
    wanted = reduce(sliding_window_view(x, (2, 4), (1, 2))[:, ::2, ::4], (3, 4))
    np.testing.assert_array_equal(pool(x, (2, 4)), wanted, strict=True)
    transposed = pool(x.transpose(1, 2, 0), (2, 4), channels_last=True)
    np.testing.assert_array_equal(transposed, wanted.transpose(1, 2, 0))


def test_padding_counts_in_neither_a_maximum_nor_a_mean():
    x = np.full((1, 3, 3), -2.0)
    np.testing.assert_array_equal(F.max_pool2d(x, 2, 1, "same"), x)
    np.testing.assert_array_equal(F.avg_pool2d(x, 2, 1, "same"), x)
    np.testing.assert_array_equal(F.sum_pool2d(x, 2, padding="same"), [[[-8, -4], [-4, -2]]])


@pytest.mark.parametrize("kind", [MaxPoolOperator, AveragePoolOperator, SumPoolOperator])
def test_gradients_to_second_order_run_on_kernels(kind, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    op = kind(Window.of((3, 2), (2, 1), (1, 2), (1, 0, 1, 1), ceil=True))
    x = np.random.default_rng(0).standard_normal((2, 3, 6, 5))
    np.testing.assert_allclose(op.forward(x)[0], op(x))
    assert_gradients(op, x, open_axes=(0, 2))


def test_the_first_of_equal_maxima_gets_the_gradient():
    op = MaxPool2DOperator(
        2, padding=((1, 1), (0, 0)), input_tensors=[np.array([[[-np.inf] * 2, [3, 3]]])]
    )
    np.testing.assert_array_equal(op.grad_compute()["input_0"], [[[1, 0], [1, 0]]])


def test_a_mean_of_integers_is_refused():
    with pytest.raises(sr.InputError, match="AvgPool2D: takes floats, not int64"):
        F.avg_pool2d(np.ones((1, 2, 2), np.int64), 2)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("open_axes", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "ceil_mode": 1},
        {"kernel_shape": [30, 11], "strides": [3, 2], "pads": [25, 10, 4, 9]},
    ],
)
def test_a_window_is_clipped_to_its_image(op_type, open_axes, attributes, monkeypatch):
    slides, launch = [], Emitter.launch

    def noted(self, call, **sizes):
        slides.extend(call.arguments.get("slides", ()))
        launch(self, call, **sizes)

    monkeypatch.setattr(Emitter, "launch", noted)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 20, 7, 5), np.float32)}
    assert_as_onnxruntime(one_node(op_type, feeds, open_axes=open_axes, **attributes), feeds)
    assert open_axes or max(slide.taps for slide in slides) <= 13
