import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import ConvOperator2D
from serrano_py.operators.convolution import ConvOperator, ConvTransposeOperator
from serrano_py.operators.windows import Window
from tests.compiler.checking import assert_close, model_of, normal, run
from tests.operators.oracles import (
    assert_as_onnxruntime,
    assert_gradients,
    forbid_numpy_forms,
    one_node,
)


def random_case(seed):
    """Odd sizes, from a single channel to more than one block of the kernel holds."""
    rng = np.random.default_rng(seed)
    rank = [1, 2, 2, 2, 3][seed % 5]
    groups, channels, filters = [
        (1, 3, 17),
        (1, 131, 5),
        (3, 2, 19),
        (43, 1, 1),
        (4, 1, 2),
        (1, 9, 277),
    ][seed % 6]
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (4, 4, 3))
    pads = rng.integers(0, 4, 2 * rank).tolist()
    lengths = rng.integers(5, [300, 24, 8][rank - 1], rank).tolist()
    x = rng.standard_normal((rng.integers(1, 4), groups * channels, *lengths), np.float32)
    w = rng.standard_normal((groups * filters, channels, *kernel), np.float32) / channels
    bias = rng.standard_normal(groups * filters, np.float32)
    return x, w, bias, {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize("seed", range(30))
def test_kernels_agree_with_onnxruntime(seed, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x, w, bias, attributes = random_case(seed)
    feeds, fixed = ({"x": x}, [w, bias]) if seed % 4 else ({"x": x, "w": w}, [bias])
    model = one_node("Conv", feeds, fixed, open_axes=seed % 7 == 0, **attributes)
    assert_as_onnxruntime(model, feeds)


@pytest.mark.parametrize("seed", range(12))
def test_transposed_kernels_agree_with_onnxruntime(seed, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    x, w, _, attributes = random_case(seed)
    w = np.ascontiguousarray(w.reshape(x.shape[1], -1, *w.shape[2:]))
    attributes["pads"] = [min(pad, 2) for pad in attributes["pads"]]
    extra = [stride - 1 for stride in attributes["strides"]]
    model = one_node("ConvTranspose", {"x": x}, [w], output_padding=extra, **attributes)
    assert_as_onnxruntime(model, {"x": x})


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_pads_follow_the_lengths_of_each_run(op_type, auto_pad):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((2, 2, 4, 3), np.float32)
    for lengths in [(7, 8), (8, 7)]:
        feeds = {"x": rng.standard_normal((1, 2, *lengths), np.float32)}
        model = one_node(op_type, feeds, [w], open_axes=True, auto_pad=auto_pad, strides=[3, 2])
        assert_as_onnxruntime(model, feeds)


@pytest.mark.parametrize("shape", [[9], [10], [11], [12]])
def test_a_transposed_convolution_takes_the_shape_that_it_is_given(shape):
    x, w = np.float32([[[1, 2, 3, 4, 5]]]), np.float32([[[1, 10, 100]]])
    model = one_node("ConvTranspose", {"x": x}, [w], strides=[2], output_shape=shape)
    assert_as_onnxruntime(model, {"x": x})


@pytest.mark.parametrize("seed", range(12))
def test_the_numpy_form_equals_the_kernels(seed):
    x, w, bias, given = random_case(seed)
    window = Window.of(w.shape[2:], given["strides"], given["dilations"], given["pads"])
    op = ConvOperator(window, given["group"])
    np.testing.assert_allclose(op.forward(x, w, bias)[0], op(x, w, bias), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_conv2d_is_a_correlation(dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(3, 9, 7), (2, 3, 2, 4)])
    wanted = np.stack([signal.correlate(x.astype(int), f.astype(int), "valid")[0] for f in w])
    np.testing.assert_array_equal(F.conv2d(x, w), wanted.astype(dtype), strict=True)
    transposed = F.conv2d(x.transpose(1, 2, 0), w, channels_last=True)
    np.testing.assert_array_equal(transposed, wanted.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("padding", "margins"),
    [
        ("same", ((0, 1), (1, 2))),
        (2, ((2, 2), (2, 2))),
        ((1, 0), ((1, 1), (0, 0))),
        (((0, 3), (2, 1)),) * 2,
    ],
)
def test_the_spellings_of_padding(padding, margins):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 5, 6)), rng.standard_normal((1, 1, 2, 4))
    wanted = signal.correlate(np.pad(x[0], margins), w[0, 0], "valid")
    np.testing.assert_allclose(F.conv2d(x, w, padding=padding), wanted[None])


@pytest.mark.parametrize("groups", [1, 2])
def test_a_nan_reaches_only_the_windows_that_hold_it(groups):
    x = np.ones((2, 6, 6), np.float32)
    x[:, 2, 5] = np.nan
    y = F.conv2d(x, np.ones((2, 2 // groups, 3, 3), np.float32), padding=1, groups=groups)
    wanted = np.zeros((2, 6, 6), bool)
    wanted[:, 1:4, 4:] = True
    np.testing.assert_array_equal(np.isnan(y), wanted)


def test_empty_batches_and_channels():
    w, bias = np.ones((2, 3, 2, 2), np.float32), np.float32([5, 7])
    assert F.conv2d(np.ones((0, 3, 4, 4), np.float32), w).shape == (0, 2, 3, 3)
    y = F.conv2d(np.ones((1, 0, 2, 2), np.float32), w[:, :0], bias)
    np.testing.assert_array_equal(y, bias.reshape(1, 2, 1, 1))


@pytest.mark.parametrize("kind", [ConvOperator, ConvTransposeOperator])
@pytest.mark.parametrize(("groups", "each"), [(1, 4), (2, 2), (4, 1)])
def test_gradients_to_second_order_run_on_kernels(kind, groups, each, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    rng, window = np.random.default_rng(0), Window.of((3, 2), (2, 1), (1, 2), (1, 0, 2, 1))
    x, w, bias = (rng.standard_normal(s) / 2 for s in [(2, 4, 6, 5), (4, each, 3, 2), (4,)])
    assert_gradients(kind(window, groups), x, w, bias, open_axes=(0, 2) if groups == 1 else ())


@pytest.mark.parametrize("padding", ["valid", "same", ((0, 2), (1, 0)), 4])
@pytest.mark.parametrize("groups", [2, 4])
def test_gradients_without_strides(padding, groups):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 4, 6, 5)), rng.standard_normal((4, 4 // groups, 2, 2)) / 2
    op = ConvOperator2D(4, 2, padding=padding, dilation=(3, 1), groups=groups)
    assert_gradients(op, x, w, open_axes=[2])


def test_the_filters_gradient_over_many_tiles_and_over_none():
    rng = np.random.default_rng(0)
    for batch in (3, 0):
        x, w = rng.standard_normal((batch, 25, 31, 33)), np.zeros((103, 25, 3, 3))
        g = rng.standard_normal((batch, 103, 29, 31))
        wanted = np.einsum(
            "nchwij,nfhw->fcij", sliding_window_view(x, (3, 3), (2, 3)), g, optimize=True
        )
        grads = ConvOperator2D(103, 3, input_tensors=[x, w]).grad_compute(upstream=[g])
        np.testing.assert_allclose(grads["input_1"], wanted, atol=1e-9)


def test_a_layer_makes_its_weights_and_sees_their_updates():
    graph = sr.Graph(seed=0)
    layer = ConvOperator2D(4, 3, groups=2, operator_label="conv")
    graph.output("y", layer(graph.input("x", ("n", 6, 3, 3))))
    model, x = sr.Model(graph), np.ones((1, 6, 3, 3), np.float32)
    first = model.run({"x": x})["y"]
    weight = model.parameters["conv.weight"]
    np.testing.assert_array_equal(weight, graph.parameters["conv.weight"].array, strict=True)
    np.testing.assert_allclose(first.ravel(), weight.sum((1, 2, 3)), atol=1e-5)
    model.update(
        {"conv.weight": np.ones((4, 3, 3, 3), np.float32), "conv.bias": np.float32([0, 1, 2, 3])}
    )
    np.testing.assert_array_equal(model.run({"x": x})["y"].ravel(), [27, 28, 29, 30])


@pytest.mark.parametrize(
    ("x", "w", "settings", "message"),
    [
        ((3, 5, 5), (2, 4, 3, 3), {}, r"the weight must be \(2, 3, 3, 3\)"),
        ((3, 2, 5), (2, 3, 3, 3), {}, r"spans \(3, 3\) does not fit in \(2, 5\)"),
        ((5, 5), (2, 3, 3, 3), {}, r"takes \(channels, height, width\)"),
        ((3, 5, 5), (2, 3, 3), {}, r"the weight must be \(filters"),
        ((3, 5, 5), (2, 1, 3, 3), {"groups": 2}, "3 channels do not divide into 2 groups"),
        ((3, 5, 5), (2, 3, 3, 3), {"stride": 0}, "stride must be 2 integers from 1"),
        ((3, 5, 5), (2, 3, 3, 3), {"dilation": 2**40}, "dilation must be"),
        ((3, 5, 5), (2, 3, 3, 3), {"padding": "full"}, 'padding must be "valid"'),
        ((3, 5, 5), (2, 3, 3, 3), {"padding": -1}, "padding must be 2 integers from 0"),
        ((3, 5, 5), (2, 3, 3, 3), {"bias": np.ones(3)}, r"the bias must be \(2,\)"),
    ],
)
def test_what_does_not_fit_is_refused(x, w, settings, message):
    with pytest.raises(sr.InputError, match=f"Conv2D: .*{message}"):
        F.conv2d(np.ones(x), np.ones(w), **settings)


@pytest.mark.parametrize(
    ("lengths", "kernel", "stride", "dilation"),
    [
        ((9, 300), (3, 3), 1, 1),
        ((9, 21), (2, 7), 2, 1),
        ((2, 70), (1, 33), 1, 1),
        ((5, 19), (2, 3), 4, 3),
        ((50, 1), (5, 1), 2, 1),
    ],
)
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_depthwise_lines_with_special_values(op_type, lengths, kernel, stride, dilation):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(s, np.float32) for s in [(2, 37, *lengths), (37, 1, *kernel)])
    x.flat[rng.choice(x.size, 12)] = [np.nan, np.inf, -np.inf] * 4
    model = one_node(
        op_type, {"x": x}, [w], group=37, strides=[stride] * 2, dilations=[dilation] * 2,
        pads=[k // 2 for k in kernel] * 2,
    )  # fmt: skip
    assert_as_onnxruntime(model, {"x": x})


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_image_with_one_channel_and_its_epilogue(transposed):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 5, 70, 45)), rng.standard_normal((5, 1, 2, 2))
    if transposed:
        sums = np.einsum("ncyx,cij->nyixj", x, w[:, 0]).reshape(2, 1, 140, 90)
    else:
        sums = np.einsum("ncyxij,cfij->nfyx", sliding_window_view(x, (2, 2), (2, 3)), w)
    by_line = rng.standard_normal((sums.shape[2], 1))
    graph = sr.Graph()
    image = graph.input("x", x.shape, x.dtype)
    y = F.conv_transpose2d(image, w, stride=2) if transposed else F.conv2d(image, w.swapaxes(0, 1))
    graph.output("y", np.tanh(y + by_line))
    got = sr.Model(graph).run({"x": x})["y"]
    np.testing.assert_allclose(got, np.tanh(sums + by_line), atol=1e-12)


@pytest.fixture
def by_phases(monkeypatch):
    """The transposed convolutions that were computed by phases."""
    found, original = [], ConvTransposeOperator._by_phases

    def noted(op, *given):
        found.append(op)
        return original(op, *given)

    monkeypatch.setattr(ConvTransposeOperator, "_by_phases", noted)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_phases_agree_with_onnxruntime(seed, by_phases):
    rng, rank = np.random.default_rng(seed), [1, 2, 2, 3][seed % 4]
    strides, pads = rng.integers(1, 4, rank), rng.integers(0, 6, 2 * rank)
    kernel = strides * rng.integers(1, 4, rank)
    extra = np.minimum(rng.integers(0, strides), pads[rank:])
    channels, filters = [(1, 1), (3, 17), (18, 2)][seed % 3]
    x = rng.standard_normal((2, channels, *rng.integers(11, 14, rank)), np.float32)
    w = rng.standard_normal((channels, filters, *kernel), np.float32) / channels
    settings = {"strides": strides, "pads": pads, "output_padding": extra}
    settings = {name: values.tolist() for name, values in settings.items()}
    model = one_node("ConvTranspose", {"x": x}, [w], open_axes=seed > 7, **settings)
    assert_as_onnxruntime(model, {"x": x})
    assert by_phases


@pytest.mark.parametrize("open_axes", [(), (0, 2)])
def test_gradients_of_phases(open_axes, by_phases):
    rng, window = np.random.default_rng(0), Window.of((4, 3), (2, 1), None, (3, 1, 1, 0))
    x, w, bias = (rng.standard_normal(s) / 2 for s in [(2, 2, 5, 6), (2, 3, 4, 3), (3,)])
    assert_gradients(ConvTransposeOperator(window, 1, (1, 0)), x, w, bias, open_axes=open_axes)
    assert by_phases


def test_a_single_pixel_is_not_padded_for_phases(by_phases):
    """A generator's first layer would multiply 16 times as much."""
    x, w = normal(2, 5, 1, 1), normal(5, 3, 4, 4)
    assert_close(F.conv_transpose2d(x, w), np.tensordot(x[..., 0, 0], w, 1))
    assert not by_phases


@pytest.mark.parametrize(("taps", "padding"), [(2, 0), (2, 3), (4, 1), (4, 5), (6, 4)])
def test_a_transposed_convolution_of_each_short_length(taps, padding):
    w = normal(1, 1, taps)
    model = model_of(lambda x: F.conv_transpose1d(x, w, stride=2, padding=padding), (1, 1, None))
    for length in range(12):
        x, whole = normal(1, 1, length), np.zeros(2 * length + taps - 2)
        for index, value in enumerate(x.ravel()):
            whole[2 * index :][:taps] += value * w.ravel()
        if len(whole) < 2 * padding:
            with pytest.raises(sr.InputError, match="negative length"):
                run(model, x)
        else:
            assert_close(run(model, x)[0, 0], whole[padding : len(whole) - padding])
