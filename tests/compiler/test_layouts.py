"""What follows a convolution works on its layout and joins its kernel, and means what it did."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import assert_close, kinds_of_steps, model_of, normal, run, softmax

# Every axis has one length, so that mistaking one for another changes values, and fails no check.
X, W = normal(5, 5, 5, 5), normal(5, 5, 3, 3) / 4


def conv(x, w=W):
    if isinstance(x, sr.Symbol):
        return F.conv2d(x, w, padding=1)
    patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", patches, w)


def joined(parts, axis):
    return (F.concat if isinstance(parts[0], sr.Symbol) else np.concatenate)(parts, axis)


def taken(y, axis):
    return (F.gather if isinstance(y, sr.Symbol) else np.take)(y, np.array([4, 0, 0]), axis)


READERS = {
    **{f"times {shape}": lambda y, x, shape=shape: np.tanh(y * normal(*shape)) for shape in
       [(5,), (5, 1), (5, 1, 1), (5, 1, 1, 1), (5, 1, 5), (2, 1, 1, 1, 1)]},
    **{f"softmax {axis}": lambda y, x, axis=axis: softmax(y, axis) for axis in (1, 2, -1)},
    **{f"sum {axes}": lambda y, x, axes=axes: y.sum(axes) for axes in [1, (0, 2), (2, 3), None]},
    **{f"joined {axis}": lambda y, x, axis=axis: joined([x, y], axis) for axis in (0, 1, -1)},
    **{f"taken {axis}": lambda y, x, axis=axis: taken(y, axis) for axis in (1, -2)},
    "residual": lambda y, x: np.maximum(y + x, 0),
    "its own transpose": lambda y, x: y - y.transpose(0, 2, 1, 3),
    "sliced": lambda y, x: conv(y[1:, :, ::-2, 1:] * 2),
    "flattened": lambda y, x: y.reshape(5, -1) + 1,
    "also an output": lambda y, x: (y, y * 2),
    "two readers": lambda y, x: conv(np.tanh(y)) + y,
    "as weights": lambda y, x: conv(x, y[:, :, 1:4, :3] / 4),
    "as scores": lambda y, x: softmax(y.transpose(0, 2, 3, 1)) @ x,
    "compared": lambda y, x: (y > 99) | (x > 0),
    "gated by its mean": lambda y, x: y * np.tanh(y.mean((2, 3), keepdims=True)),
}  # fmt: skip


@pytest.mark.parametrize("name", READERS)
def test_any_reader_gets_what_numpy_would(name):
    def function(x):
        return READERS[name](conv(x), x)

    for optimize in (True, False):
        assert_close(run(model_of(function, X, optimize=optimize), X), function(X), 2e-4)


def test_a_residual_block_is_one_step_for_each_window():
    scale, shift = normal(5, 1, 1), normal(5, 1, 1, seed=1)

    def block(x):
        stem = F.max_pool2d(F.relu(conv(x)), 2, 1)
        return F.relu(conv(F.relu(conv(stem) * scale + shift)) + stem).mean((2, 3))

    kinds = kinds_of_steps(model_of(block, ("n", 5, "h", "w")), X)
    assert kinds == ["Conv2D", "Conv2D", "Conv2D", "MaxPool2D", "ReduceMean"]


def test_results_do_not_depend_on_the_number_of_threads():
    x, w = normal(1, 70, 13, 13), normal(300, 70, 3, 3)
    results = []
    for workers in (1, 3):
        with sr.Scheduler(workers=workers) as scheduler:
            results.append(run(model_of(lambda x: conv(x, w), x, scheduler=scheduler), x))
    np.testing.assert_array_equal(*results)
    assert_close(results[0], conv(x, w), 2e-4)


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize("axis", range(4))
def test_a_convolution_of_a_padded_image(axis, fill):
    widths = [(2 * (i == axis), i == axis) for i in range(4)]
    widths, w = np.int64(widths), normal(20, 8 if axis == 1 else 5, 3, 3) / 4

    def function(x):
        return tuple(conv(np.pad(y, widths, constant_values=fill), w) for y in (x, conv(x)))

    assert_close(run(model_of(function, X), X), function(X), 2e-4)
