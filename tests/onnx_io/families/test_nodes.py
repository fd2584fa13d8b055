"""ONNX's operators against ONNX Runtime, and against their specification where that differs."""

import numpy as np
import onnx
import pytest

import serrano_py as sr
from tests.compiler.checking import normal, softmax
from tests.onnx_io.families import nodes
from tests.onnx_io.families.nodes import IMAGES, Case, X, einsum, fixed, floats, ints, recurrent
from tests.onnx_io.families.reference import numpy_forms
from tests.onnx_io.small_models import onnx_runtime_results


def results(case):
    return list(sr.load(case.model).run(case.feeds).values())


def assert_agree(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("case", nodes.CASES, ids=str)
def test_a_node_and_its_saved_file_agree_with_onnx_runtime(case, tmp_path):
    expected, model = onnx_runtime_results(case.model, case.feeds), sr.load(case.model)
    assert_agree(model.run(case.feeds).values(), expected)
    model.save(path := tmp_path / "saved.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_agree(sr.load(path).run(case.feeds).values(), expected)
    assert_agree(onnx_runtime_results(onnx.load(path), case.feeds), expected)


@pytest.mark.parametrize("case", nodes.COMPOSED, ids=str)
def test_a_composed_operator_runs_on_kernels(case):
    assert numpy_forms(sr.load(case.model), case.feeds) == []


@pytest.mark.parametrize("case", [*nodes.COMPOSED, *nodes.DIFFERENTIABLE], ids=str)
def test_gradients_are_the_slopes_of_onnx_runtimes_results(case):
    names = [name for name, x in case.feeds.items() if x.dtype.kind == "f"]
    moves = {name: normal(*case.feeds[name].shape, seed=7) for name in names}

    def moved(step):
        feeds = {n: np.asarray(case.feeds[n] + step * move) for n, move in moves.items()}
        return onnx_runtime_results(case.model, case.feeds | feeds)[0].astype(float)

    slopes = (moved(1e-4) - moved(-1e-4)) / 2e-4
    upstream = normal(*slopes.shape, seed=8)
    _, grads = sr.load(case.model).grad(case.feeds, {"y0": upstream}, names)
    slope = sum((grads[name] * moves[name]).sum() for name in names)
    assert slope == pytest.approx(
        (slopes * upstream).sum(), abs=0.02 * (1 + np.linalg.norm(slopes))
    )


@pytest.mark.parametrize(
    ("case", "slopes"),
    [
        (Case("Clip", 7, floats(-4, -3, 0, 3, 4), min=-3.0, max=3.0), [0, 1, 1, 1, 0]),
        (Case("Clip", 13, floats(-4, -3, 0, 3, 4), *floats(-3, 3)), [0, 1, 1, 1, 0]),
        (Case("HardSigmoid", 13, floats(-4, -2, 0, 2, 4), alpha=0.25), [0, 0, 0.25, 0, 0]),
    ],
    ids=["Clip-7", "Clip-13", "HardSigmoid"],
)
def test_the_gradient_at_a_bound_is_pytorchs(case, slopes):
    assert sr.load(case.model).grad(case.feeds, "y0", ["x0"])[1]["x0"].tolist() == slopes


def test_a_negative_index_is_off_in_the_first_one_hot():
    (y,) = results(Case("OneHot", 9, ints(-1, 1), fixed(2), floats(0, 1)))
    np.testing.assert_array_equal(y, [[0, 0], [0, 1]])


def test_einsum_sorts_capitals_first():
    np.testing.assert_array_equal(results(einsum("aB", (2, 3)))[0], normal(2, 3).T)


def test_the_first_group_normalization_scales_whole_groups():
    scale, bias = floats(2, 3), floats(-1, 1)
    each = Case("GroupNormalization", 21, IMAGES, scale.repeat(2), bias.repeat(2), num_groups=2)
    got = results(Case("GroupNormalization", 18, IMAGES, scale, bias, num_groups=2))
    assert_agree(got, onnx_runtime_results(each.model, each.feeds))


def test_roi_align_takes_the_maximum_of_interpolated_samples():
    ramp = np.arange(4, dtype="float32") * np.ones((1, 1, 4, 1), "float32")
    case = Case("RoiAlign", 16, ramp, floats([1, 1, 3, 3]), ints(0), mode="max", sampling_ratio=4)
    assert results(case)[0].item() == 2.25  # the last of the samples at 0.75, 1.25, 1.75 and 2.25


def test_a_sample_outside_the_image_is_zero_whatever_the_border_holds():
    image, grid = np.full((1, 1, 2, 2), np.inf, "float32"), floats([[[5, 0], [-np.inf, 1e30]]])
    np.testing.assert_array_equal(results(Case("GridSample", 20, image, grid))[0], [[[[0, 0]]]])


def test_the_mean_of_a_scatter_does_not_overflow():
    big = ints(2**62, -5)
    case = Case("ScatterElements", 29, big, ints(0, 1), ints(2**62 + 3, 0), reduction="mean")
    np.testing.assert_array_equal(results(case)[0], [2**62 + 1, -3])


def test_multinomial_draws_each_class_as_often_as_its_chance():
    logits = floats([0, 1, -np.inf, 2], [-np.inf, 500, 500, -np.inf])
    (draws,) = results(Case("Multinomial", 7, logits, sample_size=20_000, seed=1.0))
    shares = np.array([np.bincount(row, minlength=4) for row in draws]) / 20_000
    assert draws.dtype == np.int32
    assert not shares[np.isinf(logits)].any()
    np.testing.assert_allclose(shares, softmax(logits), atol=0.015)


REFUSED = [
    (Case("Einsum", 12, X, equation="a-b"), "not an equation"),
    (einsum("ij,jk", (2, 3)), "takes 2 inputs"),
    (einsum("ij->ik", (2, 3)), "must name axes"),
    (einsum("ij", (2, 3, 4)), "does not fit"),
    (Case("ScatterND", 18, X, ints([0]), X[:1], reduction="xor"), "not 'xor'"),
    (Case("ScatterND", 11, X, ints([0]), X[:1], reduction="add"), "'reduction' is not supported"),
    (Case("BitShift", 11, ints(1), ints(1), direction="UP"), "not 'UP'"),
    (Case("GridSample", 20, IMAGES, nodes.GRID, mode="area"), "not 'area'"),
    (Case("LpNormalization", 7, X, p=3), "p=3"),
    (Case("LRN", 13, IMAGES, size=0), "size"),
    (Case("DepthToSpace", 13, IMAGES, blocksize=0), "blocksize"),
    (Case("GroupNormalization", 21, IMAGES, X[0, 0], X[0, 0], num_groups=0), "0 groups"),
    (Case("Trilu", 14, X[0, 0]), "matrices"),
    (Case("Attention", 23, X, X, X), "q_num_heads"),
    (Case("DFT", 17, normal(2, 4, 2), axis=2), "last axis"),
    (recurrent("GRU", 14, activations=["Sigmoid", "Gelu"]), "not 'gelu'"),
    (recurrent("GRU", 14, activations=["Sigmoid"]), "takes 2 activations"),
    (recurrent("RNN", 14, activations=["Relu", "Tanh", "Tanh"]), "takes 1 activations"),
    (recurrent("RNN", 14, activations=["ScaledTanh"]), "needs an alpha"),
    (Case("RegexFullMatch", 20, X, pattern="a"), "RegexFullMatch"),
]


@pytest.mark.parametrize(("case", "message"), REFUSED, ids=str)
def test_what_is_not_implemented_is_refused_at_load(case, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(case.model)


BAD_FEEDS = [
    einsum("ijk,jkl->il", (2, 3, 4), (4, 3, 2)),
    einsum("ii", (2, 3)),
    Case("Clip", 13, X, floats(0, 1)),
    Case("PRelu", 16, X[:1], X),
    Case("ScatterND", 18, X, ints([2]), X[:1]),
    Case("ScatterND", 18, X, ints([0]), X),
    Case("ScatterND", 18, X, ints([0, 0, 0, 0]), floats(1)),
    Case("ScatterElements", 18, X, ints([[-3]]), floats([[1]])),
    Case("TensorScatter", 24, X, X[:, :2], ints(0, 2)),
    Case("TensorScatter", 24, X, X[:, :2], ints(0, -1)),
    Case("Compress", 11, X, np.ones(4, bool), axis=1),
    Case("ReverseSequence", 10, X, ints(1, 3, 1)),
    Case("TopK", 11, X, ints(5), outputs=2),
    Case("CumProd", 26, X, np.int64(3)),
    Case("Det", 11, X),
    Case("DFT", 20, X),
    Case("DFT", 20, X[..., :1], np.int64(0)),
    Case("STFT", 17, X[..., :1], np.int64(1), normal(4)),
    Case("STFT", 17, X[..., :1], np.int64(0), normal(2)),
    Case("STFT", 17, X[..., :1], np.int64(1), normal(2), np.int64(3)),
    Case("MelWeightMatrix", 17, *ints(10, 256, 16000), *floats(20, 9000)),
    Case("DepthToSpace", 13, IMAGES[:, :3], blocksize=2),
    Case("GroupNormalization", 21, IMAGES, X[0, 0], X[0, 0], num_groups=3),
    Case("GridSample", 20, IMAGES, nodes.GRID[:1]),
    Case("Col2Im", 18, normal(2, 8, 12), fixed([5, 5]), fixed([2, 2])),
    Case("RoiAlign", 16, IMAGES, nodes.REGIONS, ints(0, 2, 0)),
    Case("RoiAlign", 16, IMAGES, floats([0, 0, np.nan, 1]), ints(0)),
    Case("RoiAlign", 16, IMAGES, floats([0, 0, 6e4, 6e4]), ints(0)),
    Case("NonMaxSuppression", 11, nodes.BOXES, nodes.SCORES[..., 1:]),
    Case("NonMaxSuppression", 11, nodes.BOXES, nodes.SCORES, ints(1), floats(2)),
    Case("RotaryEmbedding", 23, nodes.Q, X[0], X[0], ints([0, 1, 3], [0, 1, 2])),
    recurrent("LSTM", 14, ints(6, 1, 1, dtype="int32")),
    recurrent("LSTM", 14, None, nodes.STATE),
]


@pytest.mark.parametrize("case", BAD_FEEDS, ids=str)
def test_values_that_do_not_fit_are_an_input_error(case):
    model = sr.load(case.model)
    with pytest.raises(sr.InputError):
        model.run(case.feeds)


def test_an_operator_without_a_gradient_says_so():
    image, regions = np.float32([[[[1, 2]]]]), np.float32([[0, 0, 0, 1, 0]])
    case = Case("MaxRoiPool", 7, image, regions, pooled_shape=[1, 1])
    with pytest.raises(sr.ModelError, match=r"MaxRoiPool.* has no gradient"):
        sr.load(case.model).grad(case.feeds, "y0", list(case.feeds))


@pytest.mark.parametrize(
    "case",
    [
        Case("CumProd", 26, X, np.int64(0)),
        Case("ScatterND", 29, ints(1, 2), ints([0]), ints(3), reduction="mean"),
    ],
    ids=str,
)
def test_what_the_saved_opset_lacks_is_refused_and_leaves_no_file(case, tmp_path):
    with pytest.raises(sr.ModelError, match="opset 21"):
        sr.load(case.model).save(tmp_path / "saved.onnx")
    assert not list(tmp_path.iterdir())
