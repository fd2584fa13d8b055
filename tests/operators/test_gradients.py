"""First and second derivatives against finite differences in float64, along random directions."""

import numpy as np

import serrano_py as sr
from tests.operators.catalogue import DETERMINISTIC, build, each_case, feeds_of

STEP = 1e-6


def like(arrays, seed):
    """Normal noise for each floating array, and None for the others."""
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(x.shape) if x.dtype == np.float64 else None for x in arrays]


def difference(function, arrays, directions):
    """The derivative of each result of `function` along the directions."""

    def moved(step):
        pairs = zip(arrays, directions, strict=True)
        return function([x if d is None else np.asarray(x + step * d) for x, d in pairs])

    return [(a - b) / (2 * STEP) for a, b in zip(moved(STEP), moved(-STEP), strict=True)]


def objective(results, weights):
    """Not linear, so that an operator's gradient is differentiated by its upstream too."""
    terms = [
        (y * (w + y / 8)).sum() for y, w in zip(results, weights, strict=True) if w is not None
    ]
    return sum(terms[1:], terms[0])


@each_case(DETERMINISTIC)
def test_derivatives(record, case):
    arrays = case.arrays("float64")
    directions, weights = like(arrays, 1), like(record.expected(case, arrays), 2)
    op = record.operator(**case.settings)
    if record.stops_gradient or all(w is None for w in weights):
        op.input_tensors = arrays
        grads = {name: np.asarray(g) for name, g in op.grad_compute().items()}
        floats = {f"input_{i}": x for i, x in enumerate(arrays) if x.dtype == np.float64}
        np.testing.assert_equal(grads, {name: np.zeros_like(x) for name, x in floats.items()})
        return

    graph, inputs, outputs = build(op, arrays)
    wrt = [x for x in inputs if x.dtype == np.float64]
    along = [d for d in directions if d is not None]
    first = sr.gradients(objective(outputs, weights), wrt)
    slope = sum((g * d).sum() for g, d in zip(first, along, strict=True))
    names = [f"g{index}" for index in range(2 * len(wrt) + 1)]
    for name, symbol in zip(names, [slope, *first, *sr.gradients(slope, wrt)], strict=True):
        graph.output(name, symbol)
    model = sr.Model(graph)

    def derivatives(arrays):
        results = model.run(feeds_of(arrays))
        return [results[name] for name in names]

    found = derivatives(arrays)
    (wanted,) = difference(
        lambda arrays: [objective(record.expected(case, arrays), weights)], arrays, directions
    )
    np.testing.assert_allclose(found[0], wanted, rtol=1e-6, atol=1e-6)
    changes = difference(derivatives, arrays, directions)[1 : len(wrt) + 1]
    for second, change in zip(found[len(wrt) + 1 :], changes, strict=True):
        np.testing.assert_allclose(second, change, rtol=1e-5, atol=1e-5, strict=True)
