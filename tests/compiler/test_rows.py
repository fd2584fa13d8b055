"""Rows of a product that nobody reads are not computed."""

import numpy as np

import serrano_py as sr
from tests.compiler.checking import assert_close, normal

W, B, X = normal(8, 5), normal(5), normal(2, 7, 8)


class Shapes:
    def __init__(self):
        self.seen = []

    def operator_did_end_computation(self, op, outputs):
        self.seen += [y.shape for y in outputs]


def run(keeps_all):
    graph, shapes = sr.Graph(), Shapes()
    y = np.tanh(graph.input("x", ("batch", "length", 8)) @ graph.parameter("w", W) + B)
    graph.output("last", y[:, -1])
    if keeps_all:
        graph.output("all", y)
    last = sr.Model(graph).run({"x": X}, delegate=shapes)["last"]
    assert_close(last, np.tanh(X @ W + B)[:, -1])
    return [np.prod(shape) for shape in shapes.seen]


def test_only_the_rows_that_are_read_are_computed():
    assert run(keeps_all=False) == [2 * 8, 2 * 5]


def test_rows_that_are_computed_anyway_are_not_computed_twice():
    assert run(keeps_all=True) == [2 * 7 * 5, 2 * 5]
