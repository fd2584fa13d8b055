"""Building a model from a function, and holding it to the same function of NumPy arrays."""

import numpy as np

import serrano_py as sr


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(function, *specs, **options):
    """`function` of inputs x0, x1, ..., each given as an array or as a shape of float32."""
    graph = sr.Graph()
    inputs = [
        graph.input(f"x{i}", getattr(spec, "shape", spec), getattr(spec, "dtype", "float32"))
        for i, spec in enumerate(specs)
    ]
    results = function(*inputs)
    for index, y in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{index}", y)
    return sr.Model(graph, **options)


def open_model_of(function, *arrays):
    """Like `model_of`, for any arrays with the ranks and dtypes of these."""
    return model_of(function, *(sr.TensorSpec([None] * x.ndim, x.dtype) for x in arrays))


def run(model, *arrays, **options):
    results = tuple(model.run({f"x{i}": x for i, x in enumerate(arrays)}, **options).values())
    return results[0] if len(results) == 1 else results


def kinds_of_steps(model, *arrays):
    class Watcher:
        def run_did_end(self, run):
            kinds.extend(record.kind for record in run.records)

    kinds = []
    run(model, *arrays, delegate=Watcher())
    return sorted(kinds)


def assert_close(got, expected, tolerance=2e-5):
    if isinstance(got, tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def assert_same(got, expected):
    """Equal in shape, dtype and value, down to the sign of a zero."""
    np.testing.assert_array_equal(got, expected, strict=True)
    if got.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def softmax(x, axis=-1):
    """Of an array or a symbol, spelt out."""
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x, axis=-1, epsilon=1e-5):
    """Of an array or a symbol, spelt out."""
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis, keepdims=True) + epsilon)
