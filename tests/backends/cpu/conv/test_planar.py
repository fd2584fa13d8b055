"""Windows on planes, over several blocks in each direction."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu.conv import planar
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run
from tests.operators.oracles import assert_as_onnxruntime, one_node


@pytest.fixture
def launches(monkeypatch):
    found, launch = [], planar.launch
    monkeypatch.setattr(planar, "launch", lambda *given: found.append(launch(*given)))
    return found


def random_case(seed, channels):
    rng, rank = np.random.default_rng(seed), 1 + (seed % 3 > 0)
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (6, 4, 3))
    lengths = [9001] if rank == 1 else [[70, 45], [20, 1300]][seed % 2]
    x = rng.standard_normal((2, channels, *lengths), np.float32)
    pads = [int(rng.integers(0, length)) for length in kernel * 2]
    return x, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize("seed", range(15))
def test_convolutions_agree_with_onnxruntime(seed, launches):
    groups, channels, filters = [(1, 1, 1), (5, 1, 1), (2, 3, 2), (1, 3, 11), (1, 20, 17)][seed % 5]
    x, attributes = random_case(seed, groups * channels)
    x.flat[:: x.size // 3 + 1] = [np.nan, np.inf, -np.inf]
    w = normal(groups * filters, channels, *attributes["kernel_shape"]) / channels
    fixed = [w, normal(len(w))]
    model = one_node("Conv", {"x": x}, fixed, open_axes=seed > 11, group=groups, **attributes)
    assert_as_onnxruntime(model, {"x": x})
    assert launches


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools_agree_with_onnxruntime(op_type, seed, launches):
    x, attributes = random_case(seed, [1, 7][seed // 3])
    model = one_node(op_type, {"x": x}, ceil_mode=seed % 2, **attributes)
    assert_as_onnxruntime(model, {"x": x})
    assert launches


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "bool", "float64"])
@pytest.mark.parametrize("size", [2, 16])
def test_pools_of_other_types(dtype, size):
    x = (normal(3, 64, 160) * 2).astype(int).astype(dtype)
    squares = x.reshape(3, 64 // size, size, 160 // size, size)
    np.testing.assert_array_equal(F.max_pool2d(x, size), squares.max((2, 4)), strict=True)
    summed = F.sum_pool2d(x, size)
    np.testing.assert_array_equal(summed, squares.sum((2, 4)).astype(summed.dtype))


READERS = {
    "residual": lambda y, x: np.maximum(y + x, 0),
    "by row and by channel": lambda y, x: y * normal(16, 1) + normal(6, 1, 1),
    "broadcast further": lambda y, x: y + normal(2, 1, 1, 1, 1),
    "transposed": lambda y, x: y.transpose(0, 3, 1, 2) * 2,
    "reduced": lambda y, x: y - y.max(1, keepdims=True),
}


@pytest.mark.parametrize("name", READERS)
def test_any_reader_gets_what_numpy_would(name):
    x = normal(2, 6, 16, 16)
    model = model_of(lambda x: READERS[name](F.max_pool2d(x, (1, 2), 1, "same"), x), x)
    pooled = np.maximum(x, x[..., [*range(1, 16), 15]])
    assert_close(run(model, x), READERS[name](pooled, x))


def test_a_result_depends_on_neither_threads_nor_batch():
    x, w = normal(3, 8, 40, 50), normal(8, 8, 3, 3)
    with sr.Scheduler(workers=1) as scheduler:
        alone = run(model_of(lambda x: F.conv2d(x, w), x[1:2], scheduler=scheduler), x[1:2])
    assert_same(F.conv2d(x, w)[1:2], alone)
