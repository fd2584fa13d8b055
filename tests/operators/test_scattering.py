"""Gradients where finite differences say nothing: at ties and at zeros."""

import numpy as np
import pytest

from serrano_py.operators import ScatterNDOperator


def gradients(reduction, data, indices, updates):
    inputs = [np.float32(data), np.asarray(indices), np.float32(updates)]
    grads = ScatterNDOperator(reduction, input_tensors=inputs).grad_compute()
    return [grads[f"input_{index}"].numpy().tolist() for index in (0, 2)]


@pytest.mark.parametrize(
    ("reduction", "data", "updates", "expected"),
    [
        ("none", [1, 1], [5, 6, 7], [[0, 0], [0, 1, 1]]),
        ("max", [2, 1], [2, 1, 3], [[0.5, 0], [0.5, 0, 1]]),
        ("min", [2, 1], [1, 1, 3], [[0, 1], [0.5, 0.5, 0]]),
        ("mul", [2, 0], [0, 3, 0], [[0, 0], [6, 0, 0]]),
    ],
)
def test_updates_that_meet(reduction, data, updates, expected):
    assert gradients(reduction, data, [[0], [0], [1]], updates) == expected


def test_a_tuple_of_no_coordinates_names_the_whole():
    whole = np.zeros((2, 0), np.int64)
    assert gradients("none", [1, 2], whole, [[3, 4], [5, 6]]) == [[0, 0], [[0, 0], [1, 1]]]
