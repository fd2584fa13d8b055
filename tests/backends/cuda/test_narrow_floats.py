"""Within a step, narrow floats are computed in float32 and rounded once, as they are stored.

Each case has an intermediate value beyond float16's range, or finer than bfloat16's steps.
"""

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import layer_norm, model_of, normal, run, softmax
from tests.operators.oracles import forbid_numpy_forms


class Difference(sr.ElementwiseOperator):
    def formula(self, x, y):
        return (x * x + y) - x * x


def spelt_out(function):
    """`function` on symbols, with no rounding between its operators, and on arrays."""

    def widely(*inputs):
        return function(*(x.astype("float32") for x in inputs)).astype(inputs[0].dtype)

    return widely, function


def attend(q, k, v):
    return softmax(q @ k.mT / 4) @ v


def pooled(x):
    return x.reshape(1, 2, 2, 2, 2, 2).mean((3, 5))


ROWS = 400 * normal(5, 300)
LARGE = 4e4 + 1e3 * normal(1, 2, 4, 4)
#: Each score is 256 * 256 and a little, and the little decides the weights.
Q, K = (np.concatenate([np.full((1, 2, n, 1), 256), normal(1, 2, n, 15)], -1) for n in (5, 7))

CASES = {
    "formula": (Difference(), lambda x, y: y, np.full(9, 256), np.arange(9)),
    "layer norm": (F.layer_norm, layer_norm, ROWS),
    "rms norm": (*spelt_out(lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True))), ROWS),
    "softmax of a long row": (F.softmax, softmax, np.zeros((1, 1 << 17))),
    "mean of rows": (*[lambda x: x.mean(-1)] * 2, 1000 + ROWS),
    "mean of columns": (*[lambda x: x.mean(0)] * 2, 1000 + ROWS.T),
    "product": (*[np.matmul] * 2, np.array([[256, 1, -256]]), np.array([[256], [3], [256]])),
    "epilogue": (*spelt_out(lambda a, b: a @ b - 65536), Q, K.mT),
    "attention": (F.attention, attend, Q, K, normal(1, 2, 7, 3)),
    "spelt-out attention": (*spelt_out(attend), Q, K, normal(1, 2, 7, 3)),
    "pooling": (lambda x: F.avg_pool2d(x, 2), pooled, LARGE),
    "convolution": (
        F.conv2d,
        lambda x, w: np.einsum("ncij,ocij->no", x, w)[..., None, None],
        LARGE[:, :, :1, :1],
        np.array([4, -4]).reshape(1, 2, 1, 1),
    ),
}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_a_step_rounds_only_what_it_stores(gpu, monkeypatch, name, dtype):
    if dtype is np.float16:  # bfloat16 is converted on the CPU
        forbid_numpy_forms(monkeypatch)
    function, exact, *arrays = CASES[name]
    arrays = [x.astype(dtype) for x in arrays]
    got = run(model_of(function, *arrays, mode=sr.ComputationMode.GPU), *arrays)
    wanted = exact(*(x.astype(np.float64) for x in arrays))
    assert got.dtype == dtype
    # Near 65536, float32's own steps are 2**-7.
    slack = 2**-5 if arrays[0].shape == Q.shape else 1e-6
    np.testing.assert_allclose(
        got.astype(np.float64), wanted, float(ml_dtypes.finfo(dtype).eps), slack
    )
