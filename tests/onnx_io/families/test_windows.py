import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import pooling
from serrano_py.operators.convolution import ConvTransposeOperator
from serrano_py.operators.resizing import ResampleOperator, Sampling
from serrano_py.operators.windows import Window
from tests.compiler.checking import model_of, normal, run
from tests.operators.oracles import by_onnxruntime

X, W = normal(2, 4, 7, 6), normal(4, 2, 3, 2)
CEILING = Window.of((3, 2), (2, 2), pads=(1, 0, 0, 1), ceil=True)
FUNCTIONS = {
    "conv": lambda x: F.conv2d(x, W, normal(4), stride=2, padding="same", groups=2),
    "dilated": lambda x: F.conv2d(x, W, padding="same", dilation=2, groups=2),
    "one image": lambda x: F.conv2d(x[0].transpose(1, 2, 0), W, groups=2, channels_last=True),
    "its own filters": lambda x: F.conv2d(x, x[:2, :2, :2, :2].reshape(2, 2, 2, 2), groups=2),
    "transposed": lambda x: ConvTransposeOperator(Window.of((3, 2), (2, 3)), 2, (1, 0))(x, W),
    "max": lambda x: F.max_pool2d(x, 3, 2, "same"),
    "mean": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "sum": lambda x: F.sum_pool2d(x, 2, padding="same"),
    "wide pads": lambda x: F.sum_pool2d(x, 2, padding=3),
    "ceiling": pooling.SumPoolOperator(CEILING),
    "indices": lambda x: pooling.MaxUnpoolOperator(x.lengths)(
        np.ones((2, 4, 4, 3), np.float32), pooling.MaxPoolIndicesOperator(CEILING)(x)
    ) * x,
    "pad": lambda x: F.pad(x, [1, -1, 2, 3], constant_value=2.5, axes=[2, 3]),
    "reflect": lambda x: F.pad(x, [0, 0, 1, 2, 0, 0, 3, 0], "reflect"),
    "resize": ResampleOperator(Sampling("linear"), [1.0, 1.0, 1.0, 1.5]),
    "old resize": ResampleOperator(Sampling("nearest", "asymmetric", "inward"), [0.6], axes=[3]),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_value_and_its_gradient_survive_a_file(name, tmp_path):
    def with_gradient(x):
        y = FUNCTIONS[name](x)
        return y, *sr.gradients(np.sin(y), [x])

    model, path = model_of(with_gradient, ("n", 4, "h", 6)), tmp_path / "model.onnx"
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    results = run(model, X), run(sr.load(path), X), by_onnxruntime(str(path), {"x0": X})
    for wanted, read_back, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(read_back, wanted, strict=True)
        np.testing.assert_allclose(theirs, wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_the_gradient_of_resizing_an_open_axis_is_refused(tmp_path):
    resize = ResampleOperator(Sampling(), [2.0])
    model = model_of(lambda x: sr.gradients(resize(x), [x])[0], ("n",))
    with pytest.raises(sr.ModelError, match="fixed lengths"):
        model.save(tmp_path / "model.onnx")
