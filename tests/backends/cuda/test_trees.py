"""Trees have no CUDA kernel, and so take their NumPy form between the kernels around them."""

import numpy as np

import serrano_py as sr
from tests.onnx_io.families.test_trees import file_of, forest, older, rows, specified


def test_a_forest_takes_rows_from_the_device(gpu):
    trees, x = forest(0, 2, 2), rows(20)
    model = sr.load(file_of("TreeEnsembleRegressor", **older(trees, "target"), n_targets=2))
    np.testing.assert_array_equal(model(x=gpu.put(x))["y"].get(), specified(trees, x, 2, "SUM"))
